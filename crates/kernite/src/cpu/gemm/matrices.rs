//! The operands of a batch of products, and moving their blocks to and from scratch memory.

use std::array::from_fn;
use std::ops::Range;

use super::product::{Beside, Finisher};
use crate::DType;
use crate::backend::{Address, Arg, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::pointwise::{Evaluator, INPUTS, OUT, RESULT, Schedule, write_through};
use crate::cpu::simd::Vector;
use crate::cpu::transfer::{AXES, Blend, read, write};
use crate::op::matmul::{MatMulProblem, MatrixStrides, slot};
use crate::op::nest::Axis;
use crate::op::pointwise::MAX_INPUTS;

/// Some rows and columns of one matrix of the batch.
#[derive(Clone)]
pub(super) struct Block {
    pub item: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub slot: usize,
    pub dtype: DType,
    pub strides: MatrixStrides,
}

impl Operand {
    fn transposed(self) -> Self {
        Self { strides: MatrixStrides { row: self.strides.column, column: self.strides.row, ..self.strides }, ..self }
    }

    fn offset(&self, block: &Block) -> usize {
        let MatrixStrides { batch, row, column } = self.strides;
        block.item * batch + block.rows.start * row + block.columns.start * column
    }

    pub fn address(&self, call: &Call, block: &Block) -> Address {
        call.args[self.slot].address.plus(self.offset(block) * self.dtype.size())
    }

    /// Whether the register tiles can use it where it is.
    pub fn is_in_place(&self) -> bool {
        self.dtype == self.dtype.accumulator() && self.strides.column <= 1
    }

    pub fn ahead(&self, call: &Call, block: &Block) -> Ahead {
        let axes = [(block.rows.len(), self.strides.row), (block.columns.len(), self.strides.column)];
        Ahead::block(self.address(call, block).offset, self.dtype.size(), axes)
    }

    /// The axes of a block of `sizes` whose rows are `pitch` apart in scratch memory.
    pub fn axes(&self, sizes: [usize; 2], pitch: usize) -> [Axis<2>; AXES] {
        axes(sizes, [MatrixStrides { batch: 0, row: pitch, column: 1 }, self.strides])
    }

    /// Copies a block into rows that are `pitch` apart.
    ///
    /// # Safety
    /// The block lies in an operand that is valid in `call`, `to` has room for it, and the type is summed in `V`.
    pub unsafe fn read<V: Vector>(&self, call: &Call, block: &Block, to: *mut V::Real, pitch: usize) {
        let axes = self.axes([block.rows.len(), block.columns.len()], pitch);
        // SAFETY: the axes are the block's.
        unsafe { read::<V>(self.dtype, self.address(call, block), to, axes, false) }
    }
}

/// `batch` products of `[m, k]` by `[k, n]`.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    /// Inputs that the schedule lacks have strides of 0.
    pub epilogue: Option<(Schedule, [Operand; MAX_INPUTS])>,
}

impl Matrices {
    pub fn new(problem: &MatMulProblem) -> Self {
        let MatMulProblem { dtype, batch, m, n, k, a, b, c, .. } = *problem;
        let [a, b, c] =
            [(slot::A, a), (slot::B, b), (slot::C, c)].map(|(slot, strides)| Operand { slot, dtype, strides });
        let epilogue = problem.epilogue.as_ref().map(|program| {
            let mut inputs = program.inputs().map(|it| Operand { slot: it.slot, dtype: it.dtype, strides: it.layout });
            let absent = Operand { strides: MatrixStrides { batch: 0, row: 0, column: 0 }, ..c };
            (Schedule::new(program), from_fn(|_| inputs.next().unwrap_or(absent)))
        });
        Self { batch, m, n, k, a, b, c, epilogue }
    }

    /// The same sums as `c' = b' a'`.
    pub fn transposed(&self) -> Self {
        let [a, b, c] = [self.b, self.a, self.c].map(Operand::transposed);
        let epilogue = self.epilogue.map(|(schedule, inputs)| (schedule, inputs.map(Operand::transposed)));
        Self { m: self.n, n: self.m, a, b, c, epilogue, ..*self }
    }

    /// The epilogue, if the products can do it themselves.
    pub fn finisher(&self) -> Option<Finisher> {
        let (schedule, inputs) = self.epilogue.as_ref().filter(|_| self.c.is_in_place())?;
        Finisher::new(schedule, self.c.dtype, |place| match inputs[place].strides {
            MatrixStrides { row: 0, column: 1, .. } => Some(Beside::Columns),
            MatrixStrides { row, column: 1, .. } if row == self.c.strides.row => Some(Beside::Elements),
            _ => None,
        })
    }

    /// The element at which `block` of `c` starts in the epilogue's input at `place`.
    pub fn corner(&self, place: usize, block: &Block) -> usize {
        self.epilogue.as_ref().map_or(0, |(_, inputs)| inputs[place].offset(block))
    }

    /// The caller's blend for `c`.
    pub fn blend(&self, call: &Call) -> Blend {
        Blend { alpha: call.args[self.c.slot].alpha, beta: call.args[self.c.slot].beta }
    }

    /// `c = epilogue(alpha * sums + beta * c)` over a block, whose rows of sums are `pitch` apart.
    ///
    /// # Safety
    /// The operands are valid in `call`, the block lies in `c` and is this thread's alone, and `sums` covers it.
    pub unsafe fn finish<V: Vector>(
        &self,
        call: &Call,
        block: &Block,
        sums: *const V::Real,
        pitch: usize,
        blend: Blend,
    ) {
        let sizes = [block.rows.len(), block.columns.len()];
        let Some((schedule, inputs)) = &self.epilogue else {
            let target = Arg { address: self.c.address(call, block), alpha: blend.alpha, beta: blend.beta };
            // SAFETY: the axes are the block's, with the strides of the sums and of `c`.
            return unsafe { write::<V>(sums, self.c.dtype, target, self.c.axes(sizes, pitch)) };
        };
        let tensors = from_fn(|tensor| match tensor {
            RESULT => (0, MatrixStrides { batch: 0, row: pitch, column: 1 }),
            OUT => (self.c.offset(block), self.c.strides),
            _ => (inputs[tensor - INPUTS].offset(block), inputs[tensor - INPUTS].strides),
        });
        let evaluator = Evaluator::after(schedule, call, (self.c.dtype, self.c.slot), blend);
        let (corner, strides) = (tensors.map(|(offset, _)| offset), tensors.map(|(_, strides)| strides));
        // SAFETY: as above, and each input is broadcast to `c`, so it has the block too.
        unsafe { write_through::<V>(sums, &evaluator, corner, axes(sizes, strides)) }
    }
}

fn axes<const N: usize>([rows, columns]: [usize; 2], tensors: [MatrixStrides; N]) -> [Axis<N>; AXES] {
    from_fn(|axis| match axis {
        0 => Axis { size: rows, strides: tensors.map(|strides| strides.row) },
        1 => Axis { size: columns, strides: tensors.map(|strides| strides.column) },
        _ => Axis { size: 1, strides: [0; N] },
    })
}
