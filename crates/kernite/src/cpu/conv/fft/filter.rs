//! The filter's side of the transforms. Its rows are short, so they are summed directly for each frequency.
//!
//! A packed filter is vectors of filters, indexed by group, vector, input channel, row and column.

use super::Chunk;
use super::tiling::Tiling;
use super::transform::Complex;
use crate::backend::{Address, Arg, Call};
use crate::cpu::blocks::{Cut, unravel};
use crate::cpu::conv::correlation::Correlation;
use crate::cpu::conv::transfer::{read, write};
use crate::cpu::simd::{Vector, vectorized};
use crate::cpu::threads::parallel_for;
use crate::op::nest::Axis;

pub(super) struct Filter<V: Vector> {
    /// Each frequency's factor on each entry of a row, with the scale of both inverse transforms.
    waves: Vec<Complex<V::Real>>,
    rows: usize,
    columns: usize,
    reversed: bool,
}

impl<V: Vector> Filter<V> {
    pub fn new(tiling: &Tiling) -> Self {
        let (Correlation { slides, reversed, .. }, len) = (tiling.correlation, tiling.frequencies());
        let (rows, columns, scale) = (slides[2].taps, slides[3].taps, 1.0 / (len * tiling.spans[0].len) as f64);
        let wave = |at: usize| {
            let (frequency, tap) = (at / columns, if reversed { columns - 1 - at % columns } else { at % columns });
            Complex::on_circle((tap as f64 / 4.0 - (tap * frequency % len) as f64) / len as f64, scale)
        };
        Self { waves: (0..len * columns).map(wave).collect(), rows, columns, reversed }
    }

    /// The tap down the window that uses a row of the filter.
    #[inline(always)]
    fn tap(&self, row: usize) -> usize {
        if self.reversed { self.rows - 1 - row } else { row }
    }

    /// Where a vector of filters starts at `channel`, and the axes of `channels` of it as packed and as given.
    fn block(
        &self,
        tiling: &Tiling,
        call: &Call,
        [group, vector, channel]: [usize; 3],
        channels: usize,
    ) -> (Address, [Axis<2>; 6]) {
        let Correlation { dtype, filter, filters, .. } = tiling.correlation;
        let (first, row) = (vector * V::LANES, self.columns * V::LANES);
        let axes = [
            (V::LANES.min(filters - first), [1, filter.axes[0]]),
            (self.columns, [V::LANES, filter.axes[3]]),
            (self.rows, [row, filter.axes[2]]),
            (channels, [self.rows * row, filter.channel]),
            (1, [0; 2]),
            (1, [0; 2]),
        ];
        (
            filter.address(call, dtype, filter.index(group, channel, [first, 0, 0, 0])),
            axes.map(|(size, strides)| Axis { size, strides }),
        )
    }

    #[inline(always)]
    fn packed(&self, tiling: &Tiling, call: &Call, [group, vector, channel]: [usize; 3]) -> *mut V {
        let window = (group * tiling.target.vectors + vector) * tiling.correlation.channels + channel;
        call.packed.pointer::<V>().wrapping_add(window * self.rows * self.columns)
    }

    /// # Safety
    /// As for [`Stage::pack`](super::Stage::pack), with the tiling that this was made for, which is not a gradient's.
    pub unsafe fn pack(&self, tiling: &Tiling, call: &Call) {
        let counts = [tiling.correlation.groups, tiling.target.vectors, tiling.depths.count()];
        parallel_for(counts.iter().product(), |task, _| {
            let [group, vector, block] = unravel(task, counts);
            let (channels, dtype) = (tiling.depths.get(block), tiling.correlation.dtype);
            let start = [group, vector, channels.start];
            let (from, axes) = self.block(tiling, call, start, channels.len());
            // SAFETY: the packed filter has a vector for each tap of the block, and the tasks cut it up.
            unsafe { read::<V>(dtype, from, self.packed(tiling, call, start).cast(), axes, true) };
        });
    }

    /// Fills a column's `sequence` with one frequency of each row of the window.
    ///
    /// # Safety
    /// See [`Chunk`]. The filter has that vector and channel, and `sequence` has room for a column that no other thread
    /// uses.
    pub unsafe fn column(
        &self,
        tiling: &Tiling,
        chunk: &Chunk,
        [frequency, vector, channel]: [usize; 3],
        sequence: *mut Complex<V>,
    ) {
        let (window, len) = (self.packed(tiling, chunk.call, [chunk.group, vector, channel]), tiling.spans[0].len);
        let waves = &self.waves[frequency * self.columns..][..self.columns];
        // SAFETY: only the window's own rows and columns are read, which `pack` filled as aligned whole vectors.
        vectorized!(V, unsafe {
            for place in 0..len {
                let mut sum = Complex::<V>::zero();
                if place < self.rows {
                    for (column, wave) in waves.iter().enumerate() {
                        let weight = *window.add(self.tap(place) * self.columns + column);
                        sum = Complex {
                            re: weight.mul_add(V::splat(wave.re), sum.re),
                            im: weight.mul_add(V::splat(wave.im), sum.im),
                        };
                    }
                }
                *sequence.add(place) = sum;
            }
        });
    }

    /// One frequency of each row of a window's gradient.
    pub fn gradient(
        &self,
        tiling: &Tiling,
        chunk: &Chunk,
        [frequency, vector, channel]: [usize; 3],
    ) -> *mut Complex<V> {
        let window = (frequency * tiling.correlation.channels + channel) * tiling.target.vectors + vector;
        tiling.gradient.reals::<Complex<V>>(chunk.call.workspace).wrapping_add(window * self.rows)
    }

    /// Transforms the gradient's rows back, and stores them through the blend.
    ///
    /// # Safety
    /// See [`Chunk`]. The gradient's rows are filled for every frequency.
    pub unsafe fn finish_gradient(&self, tiling: &Tiling, chunk: &Chunk) {
        let Correlation { dtype, channels, filter, .. } = tiling.correlation;
        let (blocks, arg) = (Cut::at_most(channels, tiling.patch_windows, 1), chunk.call.args[filter.slot]);
        let counts = [blocks.count(), tiling.target.vectors];
        parallel_for(counts.iter().product(), |task, worker| {
            let [block, vector] = unravel(task, counts);
            let (channels, patch) = (blocks.get(block), tiling.patch.reals::<V>(chunk.scratch(worker)));
            let (target, axes) = self.block(tiling, chunk.call, [chunk.group, vector, channels.start], channels.len());
            // SAFETY: the worker's patch is sized for `patch_windows`, the loop fills the block's, and the tasks cut up
            // the filter.
            unsafe {
                for (index, channel) in channels.enumerate() {
                    self.finish_window(
                        tiling,
                        self.gradient(tiling, chunk, [0, vector, channel]),
                        patch.add(index * self.rows * self.columns),
                    );
                }
                write::<V>(patch.cast(), dtype, Arg { address: target, ..arg }, axes);
            }
        });
    }

    /// # Safety
    /// `rows` is a window's filled [`gradient`](Self::gradient) at frequency 0. `window` has a vector for each tap,
    /// which no other thread uses.
    unsafe fn finish_window(&self, tiling: &Tiling, rows: *const Complex<V>, window: *mut V) {
        let pitch = tiling.correlation.channels * tiling.target.vectors * self.rows;
        // SAFETY: a window's rows are `pitch` apart from one frequency to the next, and its sums are cleared first.
        vectorized!(V, unsafe {
            window.write_bytes(0, self.rows * self.columns);
            for (frequency, waves) in self.waves.chunks(self.columns).enumerate() {
                for row in 0..self.rows {
                    let (Complex { re, im }, sums) =
                        (*rows.add(frequency * pitch + self.tap(row)), window.add(row * self.columns));
                    for (column, wave) in waves.iter().enumerate() {
                        *sums.add(column) =
                            re.mul_add(V::splat(wave.re), im.mul_add(V::splat(wave.im), *sums.add(column)));
                    }
                }
            }
        });
    }
}
