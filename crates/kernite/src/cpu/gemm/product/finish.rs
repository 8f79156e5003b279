//! The commonest epilogues, done while the sums are still in registers or in the first-level cache.

use crate::DType;
use crate::backend::Call;
use crate::cpu::activation::{Curve, ForCurve, Settings, for_curve, hard_swish};
use crate::cpu::pointwise::{Chain, Schedule};
use crate::cpu::simd::{Stored, Vector, vectorized};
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

#[derive(Clone, Copy)]
struct Input {
    slot: usize,
    /// Among the epilogue's inputs.
    place: usize,
    beside: Beside,
}

/// An input at the first row and column of one product.
#[derive(Clone, Copy)]
struct Located<T> {
    start: *const T,
    /// The bits of an output row's offset that count: all or none.
    row_mask: usize,
}

/// The activations that cost so few registers and instructions that each tile has them.
#[derive(Clone, Copy)]
enum InTile {
    Nothing,
    /// From 0 up to this.
    Limits(f64),
    HardSwish,
}

/// An epilogue that is a [`Chain`].
#[derive(Clone, Copy, Default)]
pub(in crate::cpu) struct Finisher {
    chain: Chain<Input>,
    in_tile: Option<InTile>,
}

/// A [`Finisher`] at the first row and column of one product.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Finish<T> {
    chain: Chain<Located<T>>,
    in_tile: Option<InTile>,
}

impl Finisher {
    /// `beside` says how the input at each place lies, if in either way. The sums are of `dtype`.
    pub fn new(schedule: &Schedule, dtype: DType, beside: impl Fn(usize) -> Option<Beside>) -> Option<Self> {
        let chain = schedule.as_chain()?.try_map(|place| {
            let (slot, _) = schedule.inputs().nth(place).filter(|&(_, own)| own == dtype)?;
            Some(Input { slot, place, beside: beside(place)? })
        })?;
        let in_tile = match chain.activation {
            _ if chain.slope.or(chain.factor).or(chain.last_addend).is_some() => None,
            None => Some(InTile::Nothing),
            Some(Activation { kind: ActivationKind::HardSwish, .. }) => Some(InTile::HardSwish),
            Some(Activation { propagate_nan: false, .. }) => None,
            Some(Activation { kind: ActivationKind::Relu, .. }) => Some(InTile::Limits(f64::INFINITY)),
            Some(Activation { kind: ActivationKind::ClippedRelu, coefficient, .. }) => {
                Some(InTile::Limits(coefficient))
            }
            Some(_) => None,
        };
        Some(Self { chain, in_tile })
    }

    /// Unless the run scales an input. `corner` gives the element at which the product starts in the input at a place.
    pub fn at<T>(&self, call: &Call, corner: impl Fn(usize) -> usize) -> Option<Finish<T>> {
        let chain = self.chain.try_map(|Input { slot, place, beside }| {
            let start = call.args[slot].address.pointer::<T>().wrapping_add(corner(place)).cast_const();
            let row_mask = if beside == Beside::Elements { usize::MAX } else { 0 };
            (call.args[slot].alpha == 1.0).then_some(Located { start, row_mask })
        })?;
        Some(Finish { chain, in_tile: self.in_tile })
    }
}

impl<T: Stored> Finish<T> {
    /// Whether [`apply`](Self::apply) does it. Otherwise it takes [`over_rows`](Self::over_rows).
    #[inline]
    pub(super) fn fits_tile(&self) -> bool {
        self.in_tile.is_some()
    }

    /// # Safety
    /// It [fits a tile](Self::fits_tile). From `column`, each input has `VECTORS` at each offset in `rows`, of which
    /// the last has `last` lanes.
    #[inline(always)]
    pub(super) unsafe fn apply<V: Vector<Real = T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[V; VECTORS]; ROWS],
        (rows, column): (&[usize; ROWS], usize),
        last: usize,
    ) {
        for addend in self.chain.addends.iter().flatten() {
            // SAFETY: these are the input's rows.
            unsafe { add(sums, addend.start.add(column), (rows, addend.row_mask), last) };
        }
        match self.in_tile {
            Some(InTile::Limits(ceiling)) => {
                let ceiling = V::of(ceiling);
                for sum in sums.as_flattened_mut() {
                    *sum = ceiling.min(V::zero().max(*sum));
                }
            }
            Some(InTile::HardSwish) => {
                for sum in sums.as_flattened_mut() {
                    *sum = hard_swish(*sum);
                }
            }
            Some(InTile::Nothing) | None => {}
        }
    }

    /// Finishes sums that are stored already.
    ///
    /// # Safety
    /// At each offset in `rows`, `sums` has `columns` initialised elements that no other thread uses, and each input
    /// has as many.
    #[inline]
    pub unsafe fn over_rows<V: Vector<Real = T>>(&self, sums: *mut T, rows: &[usize], columns: usize) {
        if self.chain.is_empty() {
            return;
        }
        let pass = match self.chain.activation {
            Some(activation) => for_curve::<OverRows<V>>(activation.kind),
            None => OverRows::<V>::of::<Identity>(),
        };
        // SAFETY: the contract is the same.
        unsafe { pass(self, sums, rows, columns) }
    }
}

struct Identity;

impl Curve for Identity {
    #[inline(always)]
    fn value<V: Vector>(x: V, _: Settings<V>) -> V {
        x
    }

    fn slope<V: Vector>(_: V, _: Settings<V>) -> V {
        V::of(1.0)
    }
}

struct OverRows<V>(V);

impl<V: Vector> ForCurve for OverRows<V> {
    type Output = unsafe fn(&Finish<V::Real>, *mut V::Real, &[usize], usize);

    fn of<C: Curve>() -> Self::Output {
        |finish, sums, rows, end| {
            // SAFETY: the loops stay within the rows and columns that `over_rows` requires to be valid.
            vectorized!(V, unsafe {
                let (chain, whole) = (finish.chain, end - end % V::LANES);
                let settings = Settings::<V>::of(chain.activation.unwrap_or(Activation::relu()), false);
                for &row in rows {
                    let mut column = 0;
                    while column < whole {
                        finish_vector::<V, C>(&chain, settings, sums, (row, column), V::LANES);
                        column += V::LANES;
                    }
                    if whole < end {
                        finish_vector::<V, C>(&chain, settings, sums, (row, whole), end - whole);
                    }
                }
            })
        }
    }
}

/// # Safety
/// `sums` and each input have `count` elements at this row and column.
#[inline(always)]
unsafe fn finish_vector<V: Vector, C: Curve>(
    chain: &Chain<Located<V::Real>>,
    settings: Settings<V>,
    sums: *mut V::Real,
    (row, column): (usize, usize),
    count: usize,
) {
    // SAFETY: each access is to those elements.
    unsafe {
        let mut value: V = load_some(sums.add(row + column), count);
        if let Some(Located { start, row_mask }) = chain.addends[0] {
            value = value + load_some(start.add((row & row_mask) + column), count);
        }
        if let Some(Located { start, row_mask }) = chain.addends[1] {
            value = value + load_some(start.add((row & row_mask) + column), count);
        }
        value = C::value(value, settings);
        if let Some(Located { start, row_mask }) = chain.slope {
            let slope: V = load_some(start.add((row & row_mask) + column), count);
            value = V::select(value.lt(V::zero()), slope * value, value);
        }
        if let Some(Located { start, row_mask }) = chain.factor {
            value = value * load_some(start.add((row & row_mask) + column), count);
        }
        if let Some(Located { start, row_mask }) = chain.last_addend {
            value = value + load_some(start.add((row & row_mask) + column), count);
        }
        store_some(value, sums.add(row + column), count);
    }
}

/// # Safety
/// `from` has `count` elements, and at most a vector's.
#[inline(always)]
unsafe fn load_some<V: Vector>(from: *const V::Real, count: usize) -> V {
    // SAFETY: both read just those.
    unsafe { if count == V::LANES { V::load(from) } else { V::load_first(from, count) } }
}

/// # Safety
/// `to` has room for `count` elements, and at most a vector's.
#[inline(always)]
pub(super) unsafe fn store_some<V: Vector>(value: V, to: *mut V::Real, count: usize) {
    // SAFETY: both write just those.
    unsafe { if count == V::LANES { value.store(to) } else { value.store_first(to, count) } }
}

/// # Safety
/// At each offset in `rows`, under the mask, `from` has `VECTORS`, of which the last has `last` lanes.
#[inline(always)]
pub(super) unsafe fn add<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    from: *const V::Real,
    (rows, row_mask): (&[usize; ROWS], usize),
    last: usize,
) {
    for (sums, row) in sums.iter_mut().zip(rows) {
        for (vector, sum) in sums.iter_mut().enumerate() {
            let count = if vector + 1 < VECTORS { V::LANES } else { last };
            // SAFETY: this is one of the row's vectors.
            *sum = *sum + unsafe { load_some(from.add((row & row_mask) + vector * V::LANES), count) };
        }
    }
}
