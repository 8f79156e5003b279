//! Matrix products.

use super::Problem;
use super::conv::{self, ConvProblem, ConvStrides, Pass};
use super::pointwise::Program;
use super::spec::{Parameters, Repeat, Spec, is_float, operation, same_type};
use super::window::Geometry;
use crate::error::{Result, ensure, error};
use crate::{DType, TensorDesc};

/// Operand slots, which are those of the equivalent convolution.
pub(crate) mod slot {
    pub const A: usize = super::conv::slot::X;
    pub const B: usize = super::conv::slot::W;
    pub const C: usize = super::conv::slot::Y;
}

operation! {
    /// `c = a b`, for one pair of matrices or a batch of them.
    ///
    /// To transpose an operand, [`permute`](TensorDesc::permute) it: nothing is copied.
    ///
    /// ```
    /// use kernite::{DType, Device, TensorDesc, View, ViewMut, op::MatMul};
    ///
    /// let square = TensorDesc::new(DType::F32, &[2, 2])?;
    /// let (a, mut c) = ([1.0f32, 2.0, 3.0, 4.0], [0.0f32; 4]);
    /// let a = View::from_slice(&square, &a)?;
    /// let transposed = a.permute(&[1, 0])?;
    /// let plan = Device::open("cpu")?.plan(&MatMul::new(a.desc(), transposed.desc())?)?;
    /// plan.run(a, transposed, ViewMut::from_slice(&square, &mut c)?)?;
    /// assert_eq!(c, [5.0, 11.0, 11.0, 25.0]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    MatMul
}

impl MatMul {
    /// `a` is `[.., m, k]` and `b` is `[.., k, n]`. The batch axes before those broadcast, as in NumPy.
    pub fn new(a: &TensorDesc, b: &TensorDesc) -> Result<Self> {
        let split = |name: &str, desc: &TensorDesc| -> Result<(Vec<usize>, [usize; 2])> {
            let (batch, matrix) = desc.sizes().split_last_chunk().ok_or_else(|| {
                error!(InvalidArgument, "{name} has {} axes; expected 2, or more with a batch", desc.rank())
            })?;
            Ok((batch.to_vec(), *matrix))
        };
        let ((a_batch, [m, k]), (b_batch, [b_rows, n])) = (split("a", a)?, split("b", b)?);
        ensure!(k == b_rows, "a has {k} columns, but b has {b_rows} rows");
        let mut sizes = vec![m, n];
        for back in 1..=a_batch.len().max(b_batch.len()) {
            let [left, right] =
                [&a_batch, &b_batch].map(|batch| batch.len().checked_sub(back).map_or(1, |at| batch[at]));
            ensure!(left == right || left == 1 || right == 1, "a has a batch of {a_batch:?}, but b of {b_batch:?}");
            sizes.insert(0, if left == 1 { right } else { left });
        }
        is_float("a", a)?;
        same_type("b", b, a.dtype())?;
        let c = TensorDesc::new(a.dtype(), &sizes)?;
        let spec = Spec::new("matmul", Product { tf32: false });
        Ok(Self(spec.input(slot::A, "a", a).constant(slot::B, "b", b).output(slot::C, "c", &c)))
    }

    /// Lets tensor cores cut f32 operands to TF32's 10 bits of fraction.
    #[must_use]
    pub fn allow_tf32(self, tf32: bool) -> Self {
        let tf32 = tf32 && self.output().dtype() == DType::F32;
        Self(self.0.with_parameters(Product { tf32 }))
    }
}

#[derive(Debug)]
struct Product {
    tf32: bool,
}

/// Strides in elements, 0 along an axis of size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MatrixStrides {
    pub batch: usize,
    pub row: usize,
    pub column: usize,
}

/// `batch` products of `[m, k]` by `[k, n]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MatMulProblem {
    pub dtype: DType,
    pub tf32: bool,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: MatrixStrides,
    pub b: MatrixStrides,
    pub c: MatrixStrides,
    /// It follows the blend. Its inputs are strided as `c` is.
    pub epilogue: Option<Program<MatrixStrides>>,
}

/// Some neighbouring axes of `c` that every operand steps through evenly, named by the innermost of them.
#[derive(Clone, Copy)]
struct Loop {
    size: usize,
    /// How many axes from the end it is.
    back: usize,
}

/// The batch axes and the rows of `c`, in the fewest loops. Products that share `b` become the rows of one.
struct Folded {
    rows: Option<Loop>,
    batch: Option<Loop>,
    outer: Vec<Loop>,
}

/// The stride along the axis that is `back` from the end, which is 0 where it broadcasts.
fn stride(desc: &TensorDesc, back: usize) -> usize {
    desc.rank().checked_sub(back).map_or(0, |axis| desc.strides()[axis])
}

/// The same for a loop over `c`, whose rows are not those of `b`.
fn step(slot: usize, desc: &TensorDesc, Loop { back, .. }: Loop) -> usize {
    if slot == slot::B && back == 2 { 0 } else { stride(desc, back) }
}

impl Folded {
    fn of(spec: &Spec) -> Self {
        let sizes = spec.desc(slot::C).sizes().iter().rev();
        let mut loops: Vec<_> = sizes.zip(1..).skip(1).map(|(&size, back)| Loop { size, back }).collect();
        loops.retain(|axis| axis.size > 1);
        loops.dedup_by(|outer, inner| {
            let continues = spec.present().all(|(slot, operand)| {
                step(slot, &operand.desc, *inner).checked_mul(inner.size) == Some(step(slot, &operand.desc, *outer))
            });
            inner.size *= if continues { outer.size } else { 1 };
            continues
        });
        let shares_b = loops.first().is_some_and(|&first| step(slot::B, spec.desc(slot::B), first) == 0);
        let rows = shares_b.then(|| loops.remove(0));
        loops.sort_by_key(|axis| axis.size);
        Self { rows, batch: loops.pop(), outer: loops }
    }

    /// Of `a`, of `c`, or of what is broadcast to it.
    fn strides(&self, desc: &TensorDesc) -> MatrixStrides {
        let [batch, row] = [self.batch, self.rows].map(|axis| axis.map_or(0, |axis| stride(desc, axis.back)));
        MatrixStrides { batch, row, column: stride(desc, 1) }
    }
}

impl MatMulProblem {
    /// The inputs of `epilogue` are those of `spec`, with the sizes of `c`.
    pub(super) fn set_epilogue(&mut self, epilogue: &Program<TensorDesc>, spec: &Spec) {
        let folded = Folded::of(spec);
        self.epilogue = Some(epilogue.laid_out(|input| folded.strides(&input)));
    }

    /// The same sums as a 1x1 convolution over one row of `m` pixels, with a group for each product.
    pub fn as_conv(&self) -> ConvProblem {
        let (ones, pixels) = ([1; 3], [1, 1, self.m]);
        let image = |MatrixStrides { batch, row, column }| ConvStrides {
            outer: 0,
            group: batch,
            channel: column,
            spatial: [0, 0, row],
        };
        ConvProblem {
            pass: Pass::Forward,
            dtype: self.dtype,
            tf32: self.tf32,
            batch: 1,
            groups: self.batch,
            channels: self.k,
            filters: self.n,
            geometry: Geometry {
                input: pixels,
                output: pixels,
                window: ones,
                stride: ones,
                dilation: ones,
                pad: [0; 3],
            },
            flip: false,
            x: image(self.a),
            w: ConvStrides { outer: self.b.column, group: self.b.batch, channel: self.b.row, spatial: [0; 3] },
            y: image(self.c),
            epilogue: self.epilogue.map(|program| program.laid_out(image)),
        }
    }
}

impl Parameters for Product {
    fn problem(&self, spec: &Spec) -> Problem {
        let (folded, [a, b, c]) = (Folded::of(spec), [slot::A, slot::B, slot::C].map(|slot| spec.desc(slot)));
        let [batch, m] = [folded.batch, folded.rows].map(|axis| axis.map_or(1, |axis| axis.size));
        let [k, n] = [2, 1].map(|back| b.sizes()[b.rank() - back]);
        let (dtype, b) = (c.dtype(), MatrixStrides { row: stride(b, 2), ..folded.strides(b) });
        let [a, c] = [a, c].map(|desc| folded.strides(desc));
        Problem::MatMul(MatMulProblem { dtype, tf32: self.tf32, batch, m, n, k, a, b, c, epilogue: None })
    }

    fn repeats(&self, spec: &Spec) -> Vec<Repeat> {
        let repeat = |axis: Loop| {
            let bytes = |slot: usize, desc: &TensorDesc| (slot, step(slot, desc, axis) * desc.dtype().size());
            let steps = spec.present().map(|(slot, operand)| bytes(slot, &operand.desc));
            Repeat { count: axis.size, steps: steps.filter(|&(_, bytes)| bytes > 0).collect() }
        };
        Folded::of(spec).outer.into_iter().map(repeat).collect()
    }
}
