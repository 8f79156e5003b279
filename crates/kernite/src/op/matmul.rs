//! Matrix products.

use super::Problem;
use super::conv::{self, ConvProblem, ConvStrides, Pass};
use super::pointwise::Program;
use super::spec::{Parameters, Spec, is_float, operation, same_type};
use super::window::{Geometry, three};
use crate::error::{Result, ensure};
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
    /// `a` is `[m, k]` and `b` is `[k, n]`. Either may have a batch axis first; a lone matrix serves the whole batch.
    pub fn new(a: &TensorDesc, b: &TensorDesc) -> Result<Self> {
        for (name, desc) in [("a", a), ("b", b)] {
            ensure!(matches!(desc.rank(), 2 | 3), "{name} has {} axes; expected 2, or 3 with a batch", desc.rank());
        }
        let ([a_batch, m, k], [b_batch, b_rows, n]) = (three(a.sizes(), 1), three(b.sizes(), 1));
        ensure!(k == b_rows, "a has {k} columns, but b has {b_rows} rows");
        ensure!(a_batch == b_batch || a_batch == 1 || b_batch == 1, "a has a batch of {a_batch}, but b of {b_batch}");
        is_float("a", a)?;
        same_type("b", b, a.dtype())?;
        let sizes = [if a_batch == 1 { b_batch } else { a_batch }, m, n];
        let c = TensorDesc::new(a.dtype(), &sizes[3 - a.rank().max(b.rank())..])?;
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

impl MatrixStrides {
    fn of(desc: &TensorDesc) -> Self {
        let [batch, row, column] = three(desc.strides(), 0);
        Self { batch, row, column }
    }
}

impl MatMulProblem {
    /// The inputs of `epilogue` have the sizes of `c`.
    pub(super) fn set_epilogue(&mut self, epilogue: &Program<TensorDesc>) {
        self.epilogue = Some(epilogue.laid_out(|input| MatrixStrides::of(&input)));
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
        let [a, b, c] = [slot::A, slot::B, slot::C].map(|slot| MatrixStrides::of(spec.desc(slot)));
        let [batch, m, n] = three(spec.desc(slot::C).sizes(), 1);
        let [.., k] = three(spec.desc(slot::A).sizes(), 1);
        Problem::MatMul(MatMulProblem {
            dtype: spec.desc(slot::C).dtype(),
            tf32: self.tf32,
            batch,
            m,
            n,
            k,
            a,
            b,
            c,
            epilogue: None,
        })
    }
}
