//! The one-dimensional transforms, on vectors of channels. The matrices are constants, so their zeros cost nothing.

use crate::cpu::simd::{Vector, vectorized};
use crate::winograd::{MAX_SIZE, Matrix, evaluation, interpolation};

/// The sizes that have transforms, besides 1.
pub(super) const SIZES: [usize; 4] = [4, 6, 7, 8];

/// A grid of values, each a run of vectors. Steps count elements.
#[derive(Clone, Copy)]
pub(super) struct Grid<T> {
    pub start: *mut T,
    /// Along the axis that is transformed.
    pub along: isize,
    pub across: isize,
}

/// Transforms `lines` lines of values of `vectors` each.
///
/// `inside` has a bit for each value on the image's side of the transform. Without it an input is 0, and an output is
/// dropped. Filters have all their values.
///
/// # Safety
/// On each line, `from` has an initialised value for each input that is inside, and `to` has room for one for each
/// such output. No other thread writes the first or uses the second.
pub(super) type Lines<T> = unsafe fn(from: Grid<T>, to: Grid<T>, lines: usize, vectors: usize, inside: u8);

/// Which matrix a transform applies.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    /// From the source to the points.
    Interpolate,
    /// From this many taps or outputs to the points.
    Evaluate(usize),
    /// From the points to this many taps or outputs.
    Collect(usize),
}

pub(super) fn select<V: Vector>(size: usize, kind: Kind) -> Lines<V::Real> {
    macro_rules! transforms {
        ($($size:literal: $($terms:literal)*;)*) => {
            match (size, kind) {
                (1, _) => apply::<V, Evaluate<1, 1>>,
                $(($size, Kind::Interpolate) => apply::<V, Interpolate<$size>>,
                $(($size, Kind::Evaluate($terms)) => apply::<V, Evaluate<$size, $terms>>,
                ($size, Kind::Collect($terms)) => apply::<V, Collect<$size, $terms>>,)*)*
                _ => unreachable!("{kind:?} has no transform of size {size}"),
            }
        };
    }
    transforms!(4: 2 3; 6: 2 3 4 5; 7: 2 3 4 5 6; 8: 2 3 4 5 6 7;)
}

/// The body once for each index below [`MAX_SIZE`], so that entries of the matrices fold into the code.
macro_rules! unrolled {
    ($index:ident in $body:block) => { unrolled!($index $body 0 1 2 3 4 5 6 7) };
    ($index:ident $body:block $($value:literal)*) => {$({
        let $index: usize = std::convert::identity($value);
        $body
    })*};
}

type Line<V> = [V; MAX_SIZE];

trait Transform {
    const INPUTS: usize;
    const OUTPUTS: usize;
    const MATRIX: Matrix;
    /// Whether its inputs, and its outputs, may lie outside the image.
    const MEETS_EDGES: [bool; 2];

    /// Rows come in pairs that share their even and their odd terms.
    #[inline(always)]
    fn of<V: Vector>(line: &Line<V>) -> Line<V> {
        let mut points = [V::zero(); MAX_SIZE];
        unrolled!(row in {
            if row < (Self::OUTPUTS - 1) / 2 * 2 {
                if row.is_multiple_of(2) {
                    let (even, odd) = (dot(&Self::MATRIX[row], line, EVEN), dot(&Self::MATRIX[row], line, !EVEN));
                    (points[row], points[row | 1]) = (even + odd, even - odd);
                }
            } else if row < Self::OUTPUTS {
                points[row] = dot(&Self::MATRIX[row], line, u8::MAX);
            }
        });
        points
    }
}

const EVEN: u8 = 0x55;

/// The weighted sum of the values whose bits are set in `taken`.
#[inline(always)]
fn dot<V: Vector>(weights: &[f64; MAX_SIZE], values: &Line<V>, taken: u8) -> V {
    // The one zero that the compiler may drop from a sum.
    let mut sum = V::of(-0.0);
    unrolled!(index in {
        if taken >> index & 1 == 1 && weights[index] == 1.0 {
            sum = sum + values[index];
        } else if taken >> index & 1 == 1 && weights[index] != 0.0 {
            sum = values[index].mul_add(V::of(weights[index]), sum);
        }
    });
    sum
}

struct Interpolate<const SIZE: usize>;
struct Evaluate<const SIZE: usize, const TERMS: usize>;
struct Collect<const SIZE: usize, const TERMS: usize>;

impl<const SIZE: usize> Transform for Interpolate<SIZE> {
    const INPUTS: usize = SIZE;
    const OUTPUTS: usize = SIZE;
    const MATRIX: Matrix = interpolation(SIZE);
    const MEETS_EDGES: [bool; 2] = [true, false];
}

impl<const SIZE: usize, const TERMS: usize> Transform for Evaluate<SIZE, TERMS> {
    const INPUTS: usize = TERMS;
    const OUTPUTS: usize = SIZE;
    const MATRIX: Matrix = evaluation(SIZE, TERMS);
    const MEETS_EDGES: [bool; 2] = [SIZE == 1, false];
}

impl<const SIZE: usize, const TERMS: usize> Transform for Collect<SIZE, TERMS> {
    const INPUTS: usize = SIZE;
    const OUTPUTS: usize = TERMS;
    const MATRIX: Matrix = evaluation(SIZE, TERMS);
    const MEETS_EDGES: [bool; 2] = [false, true];

    /// The transpose: even terms take the sum of each pair of points, and odd ones the difference.
    #[inline(always)]
    fn of<V: Vector>(points: &Line<V>) -> Line<V> {
        let (mut folded, mut seconds, mut terms) = ([*points; 2], 0, [V::zero(); MAX_SIZE]);
        unrolled!(row in {
            if row.is_multiple_of(2) && row + 2 < SIZE {
                (folded[0][row], folded[1][row]) = (points[row] + points[row | 1], points[row] - points[row | 1]);
                seconds |= 1 << (row | 1);
            }
        });
        unrolled!(term in {
            if term < TERMS {
                let mut column = [0.0; MAX_SIZE];
                unrolled!(row in { column[row] = Self::MATRIX[row][term]; });
                terms[term] = dot(&column, &folded[term % 2], !seconds);
            }
        });
        terms
    }
}

/// # Safety
/// See [`Lines`].
unsafe fn apply<V: Vector, T: Transform>(
    from: Grid<V::Real>,
    to: Grid<V::Real>,
    lines: usize,
    vectors: usize,
    inside: u8,
) {
    let [inputs, outputs] = [(T::MEETS_EDGES[0], T::INPUTS), (T::MEETS_EDGES[1], T::OUTPUTS)];
    let is_cut = |(meets, count): (bool, usize)| meets && (inside.trailing_ones() as usize) < count;
    let is_cut = is_cut(inputs) || is_cut(outputs);
    // SAFETY: the contract is the same, and with no edge every value is inside.
    vectorized!(V, unsafe {
        match is_cut {
            true => apply_within::<V, T>(from, to, [lines, vectors], inside),
            false => apply_within::<V, T>(from, to, [lines, vectors], u8::MAX),
        }
    })
}

/// # Safety
/// See [`Lines`].
#[inline(always)]
unsafe fn apply_within<V: Vector, T: Transform>(
    from: Grid<V::Real>,
    to: Grid<V::Real>,
    [lines, vectors]: [usize; 2],
    inside: u8,
) {
    for line in 0..lines as isize {
        let (mut source, mut target) =
            (from.start.wrapping_offset(line * from.across), to.start.wrapping_offset(line * to.across));
        for _ in 0..vectors {
            let mut values = [V::zero(); MAX_SIZE];
            unrolled!(index in {
                if index < T::INPUTS && (!T::MEETS_EDGES[0] || inside >> index & 1 == 1) {
                    // SAFETY: this is one vector of one of the line's inputs.
                    values[index] = unsafe { V::load(source.wrapping_offset(index as isize * from.along)) };
                }
            });
            let values = T::of(&values);
            unrolled!(index in {
                if index < T::OUTPUTS && (!T::MEETS_EDGES[1] || inside >> index & 1 == 1) {
                    // SAFETY: this is one vector of one of the line's outputs.
                    unsafe { values[index].store(target.wrapping_offset(index as isize * to.along)) };
                }
            });
            (source, target) = (source.wrapping_add(V::LANES), target.wrapping_add(V::LANES));
        }
    }
}
