//! The commonest epilogues, done while a tile's sums are still in registers.

use crate::DType;
use crate::backend::Call;
use crate::cpu::activation::hard_swish;
use crate::cpu::pointwise::Schedule;
use crate::cpu::simd::{Stored, Vector};
use crate::op::Activation;
use crate::op::activation::ActivationKind;

/// How an input of an epilogue lies beside the product's output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cpu) enum Beside {
    /// One element for each column, and neighbours in memory.
    Columns,
    /// With the output's own strides.
    Elements,
}

/// An epilogue that adds a bias, a residual or both, and then limits the sum or applies the hard swish.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Finisher {
    /// The slot of the bias and of the residual, each with its place among the epilogue's inputs.
    addends: [Option<(usize, usize)>; 2],
    limits: [f64; 2],
    is_hard_swish: bool,
}

/// A [`Finisher`] at the first row and column of one product.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Finish<T> {
    bias: Option<*const T>,
    residual: Option<*const T>,
    limits: [T; 2],
    is_hard_swish: bool,
}

impl Finisher {
    /// `beside` says how the input at each place lies, if in either way. The sums are of `dtype`.
    pub fn new(schedule: &Schedule, dtype: DType, beside: impl Fn(usize) -> Option<Beside>) -> Option<Self> {
        let (limits, is_hard_swish) = match schedule.as_plain_sum()? {
            None => ([f64::NEG_INFINITY, f64::INFINITY], false),
            Some(Activation { kind: ActivationKind::HardSwish, .. }) => ([0.0; 2], true),
            Some(Activation { propagate_nan: false, .. }) => return None,
            Some(Activation { kind: ActivationKind::Relu, .. }) => ([0.0, f64::INFINITY], false),
            Some(Activation { kind: ActivationKind::ClippedRelu, coefficient, .. }) => ([0.0, coefficient], false),
            Some(_) => return None,
        };
        let mut addends = [None; 2];
        for (place, (slot, own)) in schedule.inputs().enumerate() {
            if own != dtype || addends[usize::from(beside(place)? == Beside::Elements)].replace((slot, place)).is_some()
            {
                return None;
            }
        }
        Some(Self { addends, limits, is_hard_swish })
    }

    /// Unless the run scales an input. `corner` gives the element at which the product starts in the input at a place.
    pub fn at<T: Stored>(&self, call: &Call, corner: impl Fn(usize) -> usize) -> Option<Finish<T>> {
        let start = |(slot, place): (usize, usize)| call.args[slot].address.pointer::<T>().wrapping_add(corner(place));
        let [bias, residual] = self.addends.map(|addend| addend.map(|it| start(it).cast_const()));
        let finish = Finish { bias, residual, limits: self.limits.map(T::from_f64), is_hard_swish: self.is_hard_swish };
        self.addends.iter().flatten().all(|&(slot, _)| call.args[slot].alpha == 1.0).then_some(finish)
    }
}

impl<T: Stored> Finish<T> {
    /// The same from a later column.
    pub(super) fn after_columns(&self, columns: usize) -> Self {
        let [bias, residual] = [self.bias, self.residual].map(|start| start.map(|it| it.wrapping_add(columns)));
        Self { bias, residual, ..*self }
    }

    /// # Safety
    /// The bias has `VECTORS` whole vectors, and so has the residual at each offset in `rows`.
    #[inline(always)]
    pub(super) unsafe fn apply<V: Vector<Real = T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[V; VECTORS]; ROWS],
        rows: [usize; ROWS],
    ) {
        if let Some(bias) = self.bias {
            // SAFETY: every row takes the same vectors of the bias.
            unsafe { add(sums, bias, [0; ROWS]) };
        }
        if let Some(residual) = self.residual {
            // SAFETY: these are the residual's rows.
            unsafe { add(sums, residual, rows) };
        }
        let [floor, ceiling] = [V::splat(self.limits[0]), V::splat(self.limits[1])];
        if self.is_hard_swish {
            for sum in sums.as_flattened_mut() {
                *sum = hard_swish(*sum);
            }
        } else {
            for sum in sums.as_flattened_mut() {
                *sum = ceiling.min(floor.max(*sum));
            }
        }
    }
}

/// # Safety
/// At each offset in `rows`, `from` has `VECTORS` whole vectors.
#[inline(always)]
pub(super) unsafe fn add<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    from: *const V::Real,
    rows: [usize; ROWS],
) {
    for (sums, row) in sums.iter_mut().zip(rows) {
        for (vector, sum) in sums.iter_mut().enumerate() {
            // SAFETY: this is one of the row's vectors.
            *sum = *sum + unsafe { V::load(from.add(row + vector * V::LANES)) };
        }
    }
}
