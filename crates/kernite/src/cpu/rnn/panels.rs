//! A step's matrix, packed once in blocks that stay in a core's cache, and its product with a band of states.

use std::ops::Range;

use super::batch::axes;
use crate::DType;
use crate::backend::Address;
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Cut, offsets, staggered};
use crate::cpu::cost::{self, Registers};
use crate::cpu::gemm::Product;
use crate::cpu::simd::{Real, Vector, vectorized};
use crate::cpu::transfer::read;
use crate::op::rnn::Phase;

/// The most examples that share one pass over the matrix.
pub(super) const BAND: usize = 64;

/// The deepest product that is summed in registers.
const MAX_DEPTH: usize = 512;

/// The sums that a lone row keeps in registers, which hide each other's latency.
const STREAMS: usize = 8;

/// A block, and the one that is fetched meanwhile, stay in a core's own cache.
const BLOCK_BYTES: usize = cost::BUFFER_BYTES / 2;

/// A vector of the matrix for a lone row, from the core's own cache.
const NEAR_VECTOR: f64 = 2.0;

/// Each block has every gate of some units, so that their cells can follow its product at once.
pub(super) struct Panels {
    pub phase: Phase,
    pub units: Cut,
    width: usize,
    depth: Cut,
    registers: Registers,
    depth_offsets: Vec<usize>,
    sum_offsets: Vec<usize>,
    /// Between the rows of a block's sums.
    pub pitch: usize,
}

impl Panels {
    /// The blocks are to be shared among `parts` threads, with bands of up to `rows`.
    pub fn new(registers: Registers, phase: Phase, parts: usize, rows: usize) -> Self {
        let Phase { depth, gates, units, .. } = phase;
        let width = registers.panel_width(units);
        let least = if rows == 1 { (STREAMS * registers.lanes).div_ceil(gates) } else { 1 };
        let fitting = (BLOCK_BYTES / registers.lane_bytes / (gates * depth)).max(least).next_multiple_of(width);
        let size = units.div_ceil(units.div_ceil(fitting).next_multiple_of(parts)).next_multiple_of(width);
        let (depth, pitch) = (Cut::at_most(depth, MAX_DEPTH, 1), staggered(gates * size, registers.lane_bytes));
        let (depth_offsets, sum_offsets) = (offsets([depth.size], [1]), offsets([rows.min(BAND)], [pitch]));
        Self { phase, units: Cut { len: units, size }, width, depth, registers, depth_offsets, sum_offsets, pitch }
    }

    pub fn bytes(&self) -> usize {
        self.len(self.phase.units) * self.registers.lane_bytes
    }

    pub fn sum_bytes(&self) -> usize {
        self.sum_offsets.len() * self.pitch * self.registers.lane_bytes
    }

    /// The distance between the gates of so many `units` in a row of sums.
    #[inline(always)]
    pub fn gate_pitch(&self, units: usize) -> usize {
        if units == self.units.size { units } else { units.next_multiple_of(self.width) }
    }

    fn len(&self, units: usize) -> usize {
        self.gate_pitch(units) * self.phase.gates * self.phase.depth
    }

    /// The cost of one of `parts` threads' blocks, for `rows` examples.
    pub fn cost(&self, rows: usize, parts: usize) -> f64 {
        let units = (self.units.count().div_ceil(parts) * self.units.size).min(self.phase.units);
        let (elements, columns) = (self.len(units) as f64, self.gate_pitch(units) * self.phase.gates);
        let each = if cost::is_far(self.registers, elements) { cost::PREFETCHED_MEMORY } else { NEAR_VECTOR };
        let streaming = each * elements / self.registers.lanes as f64 * rows.div_ceil(BAND) as f64;
        let arithmetic = self.registers.product_cost(rows, self.phase.depth, columns, self.width);
        if rows == 1 { streaming } else { arithmetic.max(streaming) + 0.2 * streaming }
    }

    fn block<T>(&self, packed: Address, units: &Range<usize>) -> *mut T {
        packed.pointer::<T>().wrapping_add(units.start * self.phase.gates * self.phase.depth)
    }

    /// # Safety
    /// `from` is the matrix, of a `dtype` that is summed in `V`. `packed` has [`bytes`](Self::bytes), and nothing else
    /// uses this block of them.
    pub unsafe fn pack<V: Vector>(&self, dtype: DType, from: Address, packed: Address, block: usize) {
        let (Phase { depth, gates, strides, .. }, units) = (self.phase, self.units.get(block));
        let mut to = self.block::<V::Real>(packed, &units);
        for (gate, first) in (0..gates).flat_map(|gate| units.clone().step_by(self.width).map(move |it| (gate, it))) {
            let columns = self.width.min(units.end - first);
            let from = from.plus((gate * self.phase.units + first) * strides[1] * dtype.size());
            // SAFETY: these columns are the matrix's, and the block has a whole panel for them.
            unsafe {
                to.write_bytes(0, if columns < self.width { depth * self.width } else { 0 });
                read::<V>(dtype, from, to, axes([depth, columns], [self.width, 1], strides), false);
                to = to.add(depth * self.width);
            }
        }
    }

    /// Multiplies the rows of `states` that start at `rows` by the block of `units`, and fetches the `next` meanwhile.
    ///
    /// # Safety
    /// Those rows are valid and no more than this was made for, `packed` was filled by `pack`, and `sums` has
    /// [`sum_bytes`](Self::sum_bytes) that nothing else uses.
    #[inline]
    pub unsafe fn multiply<V: Vector>(
        &self,
        (states, rows): (*const V::Real, &[usize]),
        packed: Address,
        units: &Range<usize>,
        next: Option<usize>,
        sums: *mut V::Real,
    ) {
        let (b, columns) = (self.block::<V::Real>(packed, units), self.gate_pitch(units.len()) * self.phase.gates);
        match *rows {
            [] => return,
            // SAFETY: the block has `columns`, in whole panels.
            [row] => return unsafe { self.multiply_row::<V>(states.add(row), b, columns, sums) },
            _ => {}
        }
        let next = next.map(|block| self.units.get(block)).filter(|_| self.bytes() > 2 * cost::BUFFER_BYTES);
        for depth in self.depth.iter() {
            let ahead = next.as_ref().map_or(Ahead::NOTHING, |units| {
                let (start, per_row) = (self.block::<V::Real>(packed, units), self.len(units.len()) / self.phase.depth);
                Ahead::new(start.wrapping_add(depth.start * per_row).cast_const(), depth.len() * per_row)
            });
            let product = Product {
                a: states.wrapping_add(depth.start),
                a_rows: rows,
                a_depth: &self.depth_offsets[..depth.len()],
                lanewise: false,
                b: b.wrapping_add(depth.start * self.width).cast_const(),
                b_pitch: self.width,
                panel_width: self.width,
                panel_pitch: self.width * self.phase.depth,
                c: sums,
                c_rows: &self.sum_offsets[..rows.len()],
                columns,
                alpha: Real::ONE,
                beta: if depth.start == 0 { Real::ZERO } else { Real::ONE },
                ahead,
            };
            // SAFETY: as above, and the sums have a row of `columns` for each of `rows`.
            unsafe { product.run::<V>() };
        }
    }

    /// The register tiles have two rows at least, and too few sums for one to keep up with the cache.
    ///
    /// # Safety
    /// `state` has the depth, `b` has `columns` in whole panels, and so has `sums` in one row.
    unsafe fn multiply_row<V: Vector>(
        &self,
        state: *const V::Real,
        b: *const V::Real,
        columns: usize,
        sums: *mut V::Real,
    ) {
        let (width, depth) = (self.width, self.phase.depth);
        vectorized!(V, {
            let (mut panel, mut within) = (b, 0);
            for first in (0..columns).step_by(STREAMS * V::LANES) {
                // Where the columns run out, the first stands in for the rest.
                let count = STREAMS.min((columns - first) / V::LANES);
                let (mut streams, mut totals) = ([panel.wrapping_add(within); STREAMS], [V::zero(); STREAMS]);
                for stream in &mut streams[..count] {
                    (*stream, within) = (panel.wrapping_add(within), within + V::LANES);
                    if within == width {
                        (panel, within) = (panel.wrapping_add(depth * width), 0);
                    }
                }
                // SAFETY: each stream is a vector's columns of a panel, and only those of `count` are stored.
                unsafe {
                    for index in 0..depth {
                        let factor = V::splat(*state.add(index));
                        for (total, stream) in totals.iter_mut().zip(streams) {
                            *total = factor.mul_add(V::load(stream.add(index * width)), *total);
                        }
                    }
                    for (index, total) in totals.into_iter().enumerate() {
                        if index < count {
                            total.store(sums.add(first + index * V::LANES));
                        }
                    }
                }
            }
        })
    }
}
