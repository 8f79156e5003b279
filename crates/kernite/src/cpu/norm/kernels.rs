//! The vector loops of the norms, over one rectangle in the arithmetic's type.
//!
//! With `ACROSS`, lanes go across cells and each row is a point. Otherwise each row is a cell, and lanes go along it.
//!
//! # Safety
//! Every function here needs each of its rectangles to hold `shape`, which is the rows and their length, and each
//! table to have an entry for each of the rectangle's cells or points. A target may be exactly a source.

use crate::cpu::simd::{Stored, Vector, prefetch_far, vectorized};
use crate::cpu::transfer::Vectors;

/// `K` numbers for each cell, or for each point.
pub(super) type Table<V, const K: usize> = [*mut <V as Vector>::Real; K];

/// Where a loop stores. It `streams` only whole, aligned vectors.
#[derive(Clone, Copy)]
pub(super) struct Target<T> {
    pub rows: Vectors<T>,
    pub streams: bool,
}

/// The rectangles of two inputs that will be read later: their addresses, valid or not, and their strides in bytes.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    pub starts: [usize; 2],
    pub pitches: [usize; 2],
    pub step: usize,
}

impl Upcoming {
    /// Has memory fetch one cache line of each of the first `inputs`.
    #[inline(always)]
    fn fetch(&self, inputs: usize, row: usize, lane: usize) {
        for input in 0..inputs {
            prefetch_far(self.starts[input].wrapping_add(row * self.pitches[input] + lane * self.step));
        }
    }
}

#[inline(always)]
unsafe fn load<V: Vector>(from: Vectors<V::Real>, row: usize, lane: usize, count: usize) -> V {
    // SAFETY: the loops ask only for elements of the rectangle.
    unsafe { Stored::load_first(from.start.add(row * from.pitch + lane), count) }
}

#[inline(always)]
unsafe fn store<V: Vector>(to: Target<V::Real>, row: usize, lane: usize, count: usize, value: V) {
    // SAFETY: as in `load`, and a target that streams has aligned rows.
    unsafe {
        let at = to.rows.start.add(row * to.rows.pitch + lane);
        if count == V::LANES && to.streams { value.stream(at) } else { Stored::store_first(value, at, count) }
    }
}

/// A table as one row sees it. Entries that are the same for all its lanes are held in registers.
#[derive(Clone, Copy)]
struct Entries<V: Vector, const K: usize> {
    table: Table<V, K>,
    is_per_lane: bool,
    held: [V; K],
}

impl<V: Vector, const K: usize> Entries<V, K> {
    #[inline(always)]
    unsafe fn of(table: Table<V, K>, is_per_lane: bool, row: usize) -> Self {
        let mut held = [V::zero(); K];
        if !is_per_lane {
            for (place, held) in held.iter_mut().enumerate() {
                // SAFETY: the table has an entry for each row.
                *held = V::splat(unsafe { *table[place].add(row) });
            }
        }
        Self { table, is_per_lane, held }
    }

    #[inline(always)]
    unsafe fn at(mut self, lane: usize, count: usize) -> [V; K] {
        if self.is_per_lane {
            for (place, held) in self.held.iter_mut().enumerate() {
                // SAFETY: the table has an entry for each lane.
                *held = unsafe { Stored::load_first(self.table[place].add(lane), count) };
            }
        }
        self.held
    }
}

/// Adds the sums of `a` and of `a * b` to a table, for each lane or else for each row. `terms` gives `(a, b)` for a
/// row, a first lane and a count of lanes.
#[inline(always)]
unsafe fn sum<V: Vector>(
    [rows, len]: [usize; 2],
    is_per_lane: bool,
    sums: Table<V, 2>,
    terms: impl Fn(usize, usize, usize) -> (V, V),
) {
    let (zero, whole) = (V::zero(), len - len % V::LANES);
    macro_rules! add {
        ($sums:expr, $terms:expr) => {{
            let (a, b) = $terms;
            $sums = ($sums.0 + a, a.mul_add(b, $sums.1));
        }};
    }
    macro_rules! column {
        ($lane:expr, $count:expr) => {{
            let (mut even, mut odd) = ((zero, zero), (zero, zero));
            for pair in 0..rows / 2 {
                add!(even, terms(2 * pair, $lane, $count));
                add!(odd, terms(2 * pair + 1, $lane, $count));
            }
            if rows % 2 == 1 {
                add!(even, terms(rows - 1, $lane, $count));
            }
            for (to, more) in [(sums[0], even.0 + odd.0), (sums[1], even.1 + odd.1)] {
                // SAFETY: the table has an entry for each lane.
                unsafe {
                    let old: V = Stored::load_first(to.add($lane), $count);
                    Stored::store_first(old + more, to.add($lane), $count);
                }
            }
        }};
    }
    if is_per_lane {
        for vector in 0..len / V::LANES {
            column!(vector * V::LANES, V::LANES);
        }
        if whole < len {
            column!(whole, len - whole);
        }
        return;
    }
    for row in 0..rows {
        let (mut parts, mut lane) = ([(zero, zero); 4], 0);
        while lane + 4 * V::LANES <= len {
            add!(parts[0], terms(row, lane, V::LANES));
            add!(parts[1], terms(row, lane + V::LANES, V::LANES));
            add!(parts[2], terms(row, lane + 2 * V::LANES, V::LANES));
            add!(parts[3], terms(row, lane + 3 * V::LANES, V::LANES));
            lane += 4 * V::LANES;
        }
        while lane < whole {
            add!(parts[0], terms(row, lane, V::LANES));
            lane += V::LANES;
        }
        if whole < len {
            let ((a, b), mask) = (terms(row, whole, len - whole), V::first(len - whole));
            add!(parts[3], (V::select(mask, a, zero), V::select(mask, b, zero)));
        }
        let [p, q, r, s] = parts;
        // Each half of one vector takes one of the sums.
        let (even, odd) = ((p.0 + q.0) + (r.0 + s.0)).deinterleave((p.1 + q.1) + (r.1 + s.1));
        let mut both = even + odd;
        for level in 1..V::LANES.ilog2() {
            both = both + both.exchange(1 << (level - 1));
        }
        let lanes = both.lanes();
        // SAFETY: the table has an entry for each row.
        unsafe {
            *sums[0].add(row) += lanes[0];
            *sums[1].add(row) += lanes[V::LANES / 2];
        }
    }
}

/// Calls `body(lane, count)` for each vector of a row, and meanwhile has memory fetch that row of `upcoming`.
#[inline(always)]
fn for_vectors<V: Vector>(row: usize, len: usize, upcoming: Option<Upcoming>, body: impl Fn(usize, usize)) {
    let (mut lane, per_line) = (0, 64 / size_of::<V>());
    while lane + per_line * V::LANES <= len {
        if let Some(upcoming) = upcoming {
            upcoming.fetch(2, row, lane);
        }
        for _ in 0..per_line {
            body(lane, V::LANES);
            lane += V::LANES;
        }
    }
    while lane < len {
        body(lane, V::LANES.min(len - lane));
        lane += V::LANES;
    }
}

/// Stores `a + b` in `to`, and in `copy` if there is one.
pub(super) unsafe fn add<V: Vector>(
    [rows, len]: [usize; 2],
    [a, b]: [Vectors<V::Real>; 2],
    to: Vectors<V::Real>,
    copy: Option<Target<V::Real>>,
) {
    // SAFETY: see the module.
    vectorized!(V, unsafe {
        for row in 0..rows {
            for_vectors::<V>(
                row,
                len,
                None,
                #[inline(always)]
                |lane, count| {
                    let sum = load::<V>(a, row, lane, count) + load(b, row, lane, count);
                    store(Target { rows: to, streams: false }, row, lane, count, sum);
                    if let Some(copy) = copy {
                        store(copy, row, lane, count, sum);
                    }
                },
            );
        }
    });
}

/// Adds to each cell the sums of `x - pivot` and of its square.
pub(super) unsafe fn moments<V: Vector, const ACROSS: bool>(
    shape: [usize; 2],
    x: Vectors<V::Real>,
    pivots: Table<V, 1>,
    sums: Table<V, 2>,
    upcoming: Upcoming,
) {
    // SAFETY: see the module.
    vectorized!(V, unsafe {
        sum::<V>(
            shape,
            ACROSS,
            sums,
            #[inline(always)]
            |row, lane, count| {
                if ACROSS {
                    upcoming.fetch(1, row, lane);
                }
                let [pivot] = Entries::<V, 1>::of(pivots, ACROSS, row).at(lane, count);
                let distance = load::<V>(x, row, lane, count) - pivot;
                (distance, distance)
            },
        );
    });
}

/// Stores `(x - centre) * gain + shift` by each cell's entries, and if it `WEIGHS` applies each point's scale and bias.
pub(super) unsafe fn normalise<V: Vector, const ACROSS: bool, const WEIGHS: bool>(
    [rows, len]: [usize; 2],
    x: Vectors<V::Real>,
    cells: Table<V, 3>,
    points: Table<V, 2>,
    to: Target<V::Real>,
    upcoming: Upcoming,
) {
    // SAFETY: see the module. The points' table is read only if it `WEIGHS`.
    vectorized!(V, unsafe {
        for row in 0..rows {
            let cells = Entries::<V, 3>::of(cells, ACROSS, row);
            let points = Entries::<V, 2>::of(points, !ACROSS || !WEIGHS, row);
            for_vectors::<V>(
                row,
                len,
                Some(upcoming),
                #[inline(always)]
                |lane, count| {
                    let [centre, gain, shift] = cells.at(lane, count);
                    let mut value = (load::<V>(x, row, lane, count) - centre).mul_add(gain, shift);
                    if WEIGHS {
                        let [scale, bias] = points.at(lane, count);
                        value = value.mul_add(scale, bias);
                    }
                    store(to, row, lane, count, value);
                },
            );
        }
    });
}

/// Adds to each cell the sums of `g` and of `g * (x - mean)`, where `g` is `dy`, scaled if it `WEIGHS`.
pub(super) unsafe fn slopes<V: Vector, const ACROSS: bool, const WEIGHS: bool>(
    shape: [usize; 2],
    [x, dy]: [Vectors<V::Real>; 2],
    means: Table<V, 1>,
    scales: Table<V, 1>,
    sums: Table<V, 2>,
    upcoming: Upcoming,
) {
    // SAFETY: see the module. The scales are read only if it `WEIGHS`.
    vectorized!(V, unsafe {
        sum::<V>(
            shape,
            ACROSS,
            sums,
            #[inline(always)]
            |row, lane, count| {
                upcoming.fetch(if ACROSS { 2 } else { 1 }, row, lane);
                let [mean] = Entries::<V, 1>::of(means, ACROSS, row).at(lane, count);
                let mut gradient = load::<V>(dy, row, lane, count);
                if WEIGHS {
                    gradient = gradient * Entries::<V, 1>::of(scales, !ACROSS, row).at(lane, count)[0];
                }
                (gradient, load::<V>(x, row, lane, count) - mean)
            },
        );
    });
}

/// Adds to each point the gradients of its bias and its scale. `cells` has the mean and the inverse deviation.
pub(super) unsafe fn parameter_gradients<V: Vector, const ACROSS: bool>(
    shape: [usize; 2],
    [x, dy]: [Vectors<V::Real>; 2],
    cells: Table<V, 2>,
    sums: Table<V, 2>,
) {
    // SAFETY: see the module.
    vectorized!(V, unsafe {
        sum::<V>(
            shape,
            !ACROSS,
            sums,
            #[inline(always)]
            |row, lane, count| {
                let [mean, inverse] = Entries::<V, 2>::of(cells, ACROSS, row).at(lane, count);
                (load(dy, row, lane, count), (load::<V>(x, row, lane, count) - mean) * inverse)
            },
        );
    });
}

/// Stores `g * gain + (x - mean) * slope + offset` by each cell's entries, with `g` as for [`slopes`].
pub(super) unsafe fn input_gradient<V: Vector, const ACROSS: bool, const WEIGHS: bool>(
    [rows, len]: [usize; 2],
    [x, dy]: [Vectors<V::Real>; 2],
    cells: Table<V, 4>,
    scales: Table<V, 1>,
    to: Target<V::Real>,
    upcoming: Upcoming,
) {
    // SAFETY: see the module. The scales are read only if it `WEIGHS`.
    vectorized!(V, unsafe {
        for row in 0..rows {
            let cells = Entries::<V, 4>::of(cells, ACROSS, row);
            let scales = Entries::<V, 1>::of(scales, !ACROSS || !WEIGHS, row);
            for_vectors::<V>(
                row,
                len,
                Some(upcoming),
                #[inline(always)]
                |lane, count| {
                    let [mean, gain, slope, offset] = cells.at(lane, count);
                    let mut gradient = load::<V>(dy, row, lane, count);
                    if WEIGHS {
                        gradient = gradient * scales.at(lane, count)[0];
                    }
                    let through_statistics = (load::<V>(x, row, lane, count) - mean).mul_add(slope, offset);
                    store(to, row, lane, count, gradient.mul_add(gain, through_statistics));
                },
            );
        }
    });
}
