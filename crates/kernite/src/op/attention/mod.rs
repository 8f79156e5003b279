//! Fused attention.

mod check;
pub(crate) mod dropout;
mod problem;

pub use problem::Diagonal;
pub(crate) use problem::*;

use super::Problem;
use super::spec::{Parameters, Role, Spec, operation};
use crate::TensorDesc;
use crate::error::Result;

/// The settings of `softmax(scale * q kᵀ + bias) v`, which never stores the scores.
///
/// `q`, `k` and `v` are `[batch, heads, length, width]`, with any strides. `k` and `v` may each have fewer heads, which
/// neighbouring query heads share, and `v` may have a width of its own. A row with nothing kept gives zeros. No output
/// takes a blend. A run takes its operands and numbers as [`AttentionInputs`](crate::AttentionInputs).
///
/// ```
/// use kernite::op::{Attention, Diagonal};
/// use kernite::{AttentionInputs, DType, Device, Tensor, TensorDesc};
///
/// let (device, desc) = (Device::open("auto")?, TensorDesc::new(DType::F32, &[1, 1, 2, 1])?);
/// let (zeros, v) = (Tensor::zeros(&device, &desc)?, Tensor::from_slice(&device, &desc, &[2.0f32, 4.0])?);
/// let attention = Attention::new().causal(Diagonal::TopLeft).forward(&desc, &desc, &desc)?;
/// let mut out = Tensor::zeros(&device, attention.output())?;
/// let inputs = AttentionInputs::new(zeros.view(), zeros.view(), v.view(), 1.0);
/// device.plan(&attention)?.run(&inputs, out.view_mut(), None)?;
/// assert_eq!(out.to_vec::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Attention {
    mask: Mask,
    bias: Option<TensorDesc>,
    /// Of the queries, and of the keys.
    lengths: [Option<TensorDesc>; 2],
    offsets: [Option<Offsets>; 2],
    /// Of the keys, and of the values.
    pages: [Option<TensorDesc>; 2],
    paged_keys: usize,
    /// The seed and the offset.
    dropout: Option<[TensorDesc; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Offsets {
    table: TensorDesc,
    per_row: usize,
    longest: usize,
}

impl Attention {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the keys that come after each query's place on the diagonal.
    pub fn causal(self, diagonal: Diagonal) -> Self {
        Self { mask: Mask::Causal(diagonal), ..self }
    }

    /// In place of `causal`, keeps a band around the diagonal, whose bounds are given with each run.
    pub fn window(self, diagonal: Diagonal) -> Self {
        Self { mask: Mask::Window(diagonal), ..self }
    }

    /// Adds `bias`, of any floating-point type, to the scaled scores. It broadcasts to `[batch, heads, queries, keys]`.
    pub fn bias(self, bias: &TensorDesc) -> Self {
        Self { bias: Some(*bias), ..self }
    }

    /// Takes each example's number of queries, or of keys, from a table of i32 or i64.
    ///
    /// A table holds `batch` lengths, or `batch + 1` running totals.
    pub fn lengths(self, queries: Option<&TensorDesc>, keys: Option<&TensorDesc>) -> Self {
        Self { lengths: [queries.copied(), keys.copied()], ..self }
    }

    /// Lays the examples' queries end to end: `q`, the output and their gradients are `[heads, rows, width]`.
    ///
    /// `offsets` has `batch + 1` entries, and example `b` starts at row `offsets[b] / per_row`. It ends where the next
    /// starts, or sooner if it has a [length](Self::lengths), and has at most `longest` rows.
    pub fn ragged_queries(mut self, offsets: &TensorDesc, per_row: usize, longest: usize) -> Self {
        self.offsets[0] = Some(Offsets { table: *offsets, per_row, longest });
        self
    }

    /// The same for `k`, `v` and their gradients.
    pub fn ragged_keys(mut self, offsets: &TensorDesc, per_row: usize, longest: usize) -> Self {
        self.offsets[1] = Some(Offsets { table: *offsets, per_row, longest });
        self
    }

    /// Makes `k`, `v` or both a pool of pages, `[pages, heads, rows, width]`, for the forward pass.
    ///
    /// A table is `[batch, entries]`, in i32 or i64, and lists each example's pages, which hold at most `longest` keys.
    pub fn paged(self, keys: Option<&TensorDesc>, values: Option<&TensorDesc>, longest: usize) -> Self {
        Self { pages: [keys.copied(), values.copied()], paged_keys: longest, ..self }
    }

    /// Drops probabilities after the softmax. `seed` and `offset` are each one i32 or i64, which runs only read.
    pub fn dropout(self, seed: &TensorDesc, offset: &TensorDesc) -> Self {
        Self { dropout: Some([*seed, *offset]), ..self }
    }

    /// The output has the sizes of `q` and the width of `v`, with its axes in the same order in memory as those of `q`.
    pub fn forward(&self, q: &TensorDesc, k: &TensorDesc, v: &TensorDesc) -> Result<AttentionForward> {
        let spec = self.spec("attention forward", [q, k, v])?;
        let out = gapless(q, check::width(v))?;
        let spec = spec.operand(slot::OUT, "out", &out, Role::PlainOutput).with_main_output(slot::OUT);
        spec.checked().map(AttentionForward)
    }

    /// The gradients of `q`, `k` and `v`, from the forward pass's output and statistics, and the output's gradient.
    pub fn backward(
        &self,
        q: &TensorDesc,
        k: &TensorDesc,
        v: &TensorDesc,
        out: &TensorDesc,
        dout: &TensorDesc,
        statistics: &TensorDesc,
    ) -> Result<AttentionBackward> {
        let spec = self.spec("attention backward", [q, k, v])?.input(slot::OUT, "out", out);
        let mut spec = spec.input(slot::DOUT, "dout", dout).input(slot::STATISTICS, "statistics", statistics);
        for (slot, name, of) in [(slot::DQ, "dq", q), (slot::DK, "dk", k), (slot::DV, "dv", v)] {
            spec = spec.operand(slot, name, &gapless(of, check::width(of))?, Role::PlainOutput);
        }
        spec.with_main_output(slot::DQ).checked().map(AttentionBackward)
    }

    fn spec(&self, op: &'static str, [q, k, v]: [&TensorDesc; 3]) -> Result<Spec> {
        check::ranks(self, [q, k, v])?;
        let [query_offsets, key_offsets] = self.offsets.map(|offsets| offsets.map(|offsets| offsets.table));
        let inputs = [
            (slot::Q, "q", Some(*q)),
            (slot::K, "k", Some(*k)),
            (slot::V, "v", Some(*v)),
            (slot::BIAS, "bias", self.bias),
            (slot::QUERY_LENGTHS, "query lengths", self.lengths[0]),
            (slot::KEY_LENGTHS, "key lengths", self.lengths[1]),
            (slot::QUERY_OFFSETS, "query offsets", query_offsets),
            (slot::KEY_OFFSETS, "key offsets", key_offsets),
            (slot::KEY_PAGES, "key pages", self.pages[0]),
            (slot::VALUE_PAGES, "value pages", self.pages[1]),
            (slot::SEED, "seed", self.dropout.map(|[seed, _]| seed)),
            (slot::OFFSET, "offset", self.dropout.map(|[_, offset]| offset)),
        ];
        let given = inputs.into_iter().filter_map(|(slot, name, desc)| Some((slot, name, desc?)));
        let spec = given.fold(Spec::new(op, self.clone()), |spec, (slot, name, desc)| spec.input(slot, name, &desc));
        let has_window = matches!(self.mask, Mask::Window(_));
        Ok(spec
            .scalar(slot::SCALE, "scale")
            .when(has_window, |spec| spec.scalar(slot::BEFORE, "before").scalar(slot::AFTER, "after"))
            .when(self.dropout.is_some(), |spec| spec.scalar(slot::KEEP, "keep")))
    }
}

/// `like` with rows of `width` and no gaps. The other axes keep their order in memory.
fn gapless(like: &TensorDesc, width: usize) -> Result<TensorDesc> {
    let last = like.rank() - 1;
    let mut order = Vec::from_iter(0..last);
    // A stride of 0 wraps, so that a broadcast axis goes outermost.
    order.sort_by_key(|&axis| std::cmp::Reverse(like.strides()[axis].wrapping_sub(1)));
    let sizes = Vec::from_iter(order.iter().map(|&axis| like.sizes()[axis]).chain([width]));
    let mut places = vec![last; last + 1];
    order.iter().enumerate().for_each(|(place, &axis)| places[axis] = place);
    TensorDesc::new(like.dtype(), &sizes)?.permute(&places)
}

operation! {
    /// The forward pass: see [`Attention::forward`].
    AttentionForward
}

impl AttentionForward {
    /// Also saves the logarithm of each row's sum of exponentials, which the backward pass needs.
    ///
    /// `statistics` is `[batch, heads, queries]` in f32, or in f64 for f64. With ragged queries it may be
    /// `[heads, rows]`. A row with nothing kept has minus infinity.
    pub fn with_statistics(self, statistics: &TensorDesc) -> Result<Self> {
        self.0.operand(slot::STATISTICS, "statistics", statistics, Role::PlainOutput).checked().map(Self)
    }
}

operation! {
    /// The gradients: see [`Attention::backward`]. That of `q` is the main output.
    AttentionBackward
}

impl AttentionBackward {
    /// The shapes and layouts of the gradients of `q`, `k` and `v`.
    pub fn gradients(&self) -> [&TensorDesc; 3] {
        [slot::DQ, slot::DK, slot::DV].map(|slot| self.0.desc(slot))
    }

    /// Gives those gradients other strides.
    pub fn with_gradients(self, dq: &TensorDesc, dk: &TensorDesc, dv: &TensorDesc) -> Result<Self> {
        self.0.with_layout(slot::DQ, dq)?.with_layout(slot::DK, dk)?.with_layout(slot::DV, dv).map(Self)
    }

    /// Also gives the gradient of the bias, in any floating-point type, summed over the axes where `dbias` broadcasts.
    pub fn with_bias_gradient(self, dbias: &TensorDesc) -> Result<Self> {
        self.0.operand(slot::DBIAS, "dbias", dbias, Role::PlainOutput).checked().map(Self)
    }
}

impl Parameters for Attention {
    fn problem(&self, spec: &Spec) -> Problem {
        Problem::Attention(check::problem(self, spec).expect("it was checked when it was made"))
    }

    fn check_layouts(&self, spec: &Spec) -> Result<()> {
        check::problem(self, spec).map(drop)
    }

    fn value_of_nothing(&self, slot: usize) -> Option<f64> {
        Some(if slot == slot::STATISTICS { f64::NEG_INFINITY } else { 0.0 })
    }
}
