//! Depthwise layers whose channels are planes, with lanes along a row, so that nothing is transposed.
//!
//! A band of one plane is copied with its padding, and with odd and even columns apart at stride 2. Each tap of each
//! vector of results is then one load, and the sums are a lanewise matrix product.

mod bands;

use std::ops::Range;

use bands::Bands;

use super::correlation::{Correlation, Operand};
use super::sums::Sums;
use super::{Costs, Setting, Stage};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, unravel};
use crate::cpu::cost;
use crate::cpu::gemm::Product;
use crate::cpu::port::vectors;
use crate::cpu::simd::{Real, Stored, Vector, dispatch, vectorized};
use crate::cpu::threads::{parallel_for, share};
use crate::op::conv::Pass;

/// Takes f32 and f64 in two dimensions, at strides of 1 and 2.
pub(super) fn plan(setting: &Setting, forward: &Correlation, pass: Pass) -> Option<Box<dyn Stage>> {
    let bands = Bands::new(forward, pass, setting.registers)?;
    let run = dispatch!(setting.isa, forward.dtype, V => match pass {
        Pass::BackwardFilter => Planes::sum_filter::<V> as unsafe fn(&Planes, &Call),
        _ => Planes::sum_results::<V>,
    });
    let tap_sums = (0..forward.taps()).map(|tap| tap * setting.registers.lanes).collect();
    Some(Box::new(Planes { bands, tap_sums, run }))
}

struct Planes {
    bands: Bands,
    tap_sums: Vec<usize>,
    run: unsafe fn(&Self, &Call),
}

/// Some rows of the results in one plane.
struct Band {
    channel: usize,
    image: usize,
    rows: Range<usize>,
}

impl Band {
    fn row<T>(&self, call: &Call, operand: &Operand, row: usize) -> *mut T {
        let start = call.args[operand.slot].address.pointer::<T>();
        start.wrapping_add(operand.index(self.channel, 0, [self.image, 0, row, 0]))
    }
}

impl Stage for Planes {
    fn costs(&self) -> Costs {
        let shared = self.bands.splits.map_or(0, |_| self.bands.tasks() * self.tap_sums.len() * size_of::<f64>());
        Costs { run: self.bands.cost(), workspace: self.own_bytes() + shared, ..Costs::default() }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: `plan` chose the function for the pass, and the vector.
        unsafe { (self.run)(self, call) }
    }
}

impl Planes {
    /// Where the tasks' sums for the filter start in the workspace.
    fn own_bytes(&self) -> usize {
        self.bands.scratch.bytes * cost::workers(self.bands.tasks())
    }

    fn band(&self, item: usize) -> Band {
        let Bands { correlation, rows, .. } = &self.bands;
        let [channel, image, band] = unravel(item, [correlation.groups, correlation.slides[0].target, rows.count()]);
        Band { channel, image, rows: rows.get(band) }
    }

    fn ahead<T>(&self, call: &Call, band: &Band) -> Ahead {
        let Bands { correlation, high, wide, .. } = &self.bands;
        let read = high.stencil.span(band.rows.start, band.rows.len());
        let source = band.row::<T>(call, &correlation.source, read.start);
        let results = band.row::<T>(call, &correlation.target, band.rows.start);
        Ahead::new(source, read.len() * wide.stencil.sources())
            .and(Ahead::new(results, band.rows.len() * wide.stencil.results()))
    }

    /// A worker's parts of the scratch memory, with the source's padding cleared.
    ///
    /// # Safety
    /// `workspace` is as for [`Stage::run`], and this thread is `worker`.
    unsafe fn parts<V: Vector>(&self, workspace: Address, worker: usize) -> [*mut V::Real; 4] {
        let Bands { scratch, parts, held_rows, run, wide, .. } = &self.bands;
        let parts = parts.each_ref().map(|part| part.reals::<V::Real>(scratch.of(worker, workspace)));
        // SAFETY: `Bands::new` reserved the first part at this length.
        unsafe { parts[0].write_bytes(0, held_rows * run * wide.advance) };
        parts
    }

    /// Copies the source of a band. What whole vectors write past the end of a row is 0, as the padding is.
    ///
    /// # Safety
    /// The source is valid in `call`, and `to` is the first of this worker's [`parts`](Self::parts).
    unsafe fn hold<V: Vector>(&self, call: &Call, band: &Band, to: *mut V::Real) {
        let (&Bands { high, wide, held_rows, run, .. }, top) = (&self.bands, self.bands.top(&band.rows));
        let (plane, width) = (band.row::<V::Real>(call, &self.bands.correlation.source, 0), wide.stencil.sources());
        let place =
            |column: usize| (column + wide.first.unsigned_abs()) % 2 * run + (column + wide.first.unsigned_abs()) / 2;
        let (even, odd) = if wide.advance == 1 { (wide.first.unsigned_abs(), 0) } else { (place(0), place(1)) };
        // SAFETY: only rows inside the plane are read, up to `width`. The part has `held_rows` rows, whose runs are
        // whole vectors with one to spare.
        vectorized!(V, unsafe {
            for held in 0..held_rows {
                let (to, row) = (to.add(held * run * wide.advance), (top + held as isize) as usize);
                if row >= high.stencil.sources() {
                    (0..run * wide.advance).step_by(V::LANES).for_each(|at| V::zero().store(to.add(at)));
                    continue;
                }
                let from = plane.add(row * width);
                if wide.advance == 1 {
                    copy_row::<V>(from, to.add(even), width);
                    continue;
                }
                for at in (0..width).step_by(2 * V::LANES) {
                    let (low, high) = (V::LANES.min(width - at), (width - at).saturating_sub(V::LANES).min(V::LANES));
                    let second = from.wrapping_add(at + V::LANES);
                    let pair = V::deinterleave(Stored::load_first(from.add(at), low), Stored::load_first(second, high));
                    pair.0.store(to.add(even + at / 2));
                    pair.1.store(to.add(odd + at / 2));
                }
            }
        })
    }

    /// # Safety
    /// As for [`Stage::run`], in the forward pass or the data gradient.
    unsafe fn sum_results<V: Vector>(&self, call: &Call) {
        let Bands { correlation, high, wide, classes, tap_sources, tap_weights, .. } = &self.bands;
        let (blend, width) = (correlation.blend(call), wide.stencil.results());
        let is_direct = blend == (1.0, 0.0) && !correlation.has_epilogue();
        parallel_for(self.bands.tasks(), |task, worker| {
            let (items, mut channel) = (share(self.bands.items(), self.bands.tasks(), task), None);
            // SAFETY: the parts are sized for a full band, and a class's offsets lie within them or the band's rows.
            // `hold` and the loop over the taps fill what the products read, and the classes together fill the results.
            // Each band is one task's.
            unsafe {
                let [source, weights, apart, staged] = self.parts::<V>(call.workspace, worker);
                for item in items {
                    let band = self.band(item);
                    if channel.replace(band.channel) != Some(band.channel) {
                        let filter = self.filter::<V::Real>(call, band.channel);
                        for (&weight, &to) in tap_weights.iter().zip(&self.tap_sums) {
                            std::slice::from_raw_parts_mut(weights.add(to), V::LANES).fill(*filter.add(weight));
                        }
                    }
                    self.hold::<V>(call, &band, source);
                    let results = if is_direct { band.row(call, &correlation.target, band.rows.start) } else { staged };
                    let ahead = self.ahead::<V::Real>(call, &self.band((item + 1) % self.bands.items()));
                    let busiest = classes.iter().map(|class| class.taps.len()).max();
                    for class in classes {
                        let count =
                            band.rows.len().saturating_sub(class.row).div_ceil(high.period) * self.bands.vectors;
                        let product = Product {
                            a: source,
                            a_rows: &class.sources[..count],
                            a_depth: &tap_sources[class.taps.clone()],
                            b: weights.add(class.taps.start * V::LANES),
                            c: if wide.period == 1 { results } else { apart },
                            c_rows: &class.results[..count],
                            columns: if wide.period == 1 { width.min(V::LANES) } else { V::LANES },
                            ahead: if Some(class.taps.len()) == busiest { ahead } else { Ahead::NOTHING },
                            ..lanewise::<V>()
                        };
                        if count > 0 {
                            product.run::<V>();
                        }
                    }
                    if wide.period == 2 {
                        interleave::<V>(apart, self.bands.vectors * V::LANES, results, [band.rows.len(), width]);
                    }
                    if !is_direct {
                        let block = Block::of([band.image..band.image + 1, 0..1, band.rows, 0..width]);
                        let channels = Channels { groups: band.channel..band.channel + 1, channels: 0..1 };
                        let sums = Sums { start: staged.cast_const(), pixels: [0, 0, width, 1], channel: 0, group: 1 };
                        correlation.finish::<V>(call, &block, &channels, &sums, blend);
                    }
                }
            }
        });
    }

    /// # Safety
    /// As for [`Stage::run`], for the filter's gradient.
    unsafe fn sum_filter<V: Vector>(&self, call: &Call) {
        let Bands { correlation, wide, classes, tap_sources, tap_weights, vectors, .. } = &self.bands;
        let (splits, taps, width) = (self.bands.splits.unwrap_or(1), tap_sources.len(), wide.stencil.results());
        let totals = |task: usize| call.workspace.plus(self.own_bytes()).pointer::<f64>().wrapping_add(task * taps);
        parallel_for(self.bands.tasks(), |task, worker| {
            let first = task / splits * self.bands.per_channel();
            // SAFETY: the parts are sized for a full band. The source is held, the sums are cleared, and the gradient's
            // rows are whole vectors or are copied into such. `costs` counts totals for each task.
            unsafe {
                let [source, sums, padded, _] = self.parts::<V>(call.workspace, worker);
                sums.write_bytes(0, taps * V::LANES);
                for item in share(self.bands.per_channel(), splits, task % splits).map(|item| first + item) {
                    let band = self.band(item);
                    self.hold::<V>(call, &band, source);
                    let (mut gradient, rows) = (band.row(call, &correlation.target, band.rows.start), band.rows.len());
                    if !width.is_multiple_of(V::LANES) {
                        let (from, pitch): (*mut V::Real, _) = (gradient, vectors * V::LANES);
                        vectorized!(
                            V,
                            for row in 0..rows {
                                copy_row::<V>(from.add(row * width), padded.add(row * pitch), width);
                            }
                        );
                        gradient = padded;
                    }
                    Product {
                        a: source,
                        a_rows: tap_sources,
                        a_depth: &classes[0].sources[..rows * vectors],
                        b: gradient,
                        c: sums,
                        c_rows: &self.tap_sums,
                        beta: Real::ONE,
                        ahead: self.ahead::<V::Real>(call, &self.band((item + 1) % self.bands.items())),
                        ..lanewise::<V>()
                    }
                    .run::<V>();
                }
                for (tap, lanes) in std::slice::from_raw_parts(sums, taps * V::LANES).chunks(V::LANES).enumerate() {
                    *totals(task).add(tap) = lanes.iter().map(|lane| lane.to_f64()).sum();
                }
            }
        });
        let arg = call.args[correlation.filter.slot];
        for channel in 0..correlation.groups {
            for (tap, &weight) in tap_weights.iter().enumerate() {
                // SAFETY: the tasks have ended and left their totals, and `weight` is a tap of this channel's filter.
                unsafe {
                    let sum: f64 = (0..splits).map(|split| *totals(channel * splits + split).add(tap)).sum();
                    let to = self.filter::<V::Real>(call, channel).add(weight);
                    *to = Stored::from_f64(
                        arg.alpha * sum + if arg.beta == 0.0 { 0.0 } else { arg.beta * (*to).to_f64() },
                    );
                }
            }
        }
    }

    fn filter<T>(&self, call: &Call, channel: usize) -> *mut T {
        let filter = &self.bands.correlation.filter;
        call.args[filter.slot].address.pointer::<T>().wrapping_add(channel * filter.group)
    }
}

/// A product of whole vectors by one column of them, with no operands yet.
fn lanewise<'a, V: Vector>() -> Product<'a, V::Real> {
    Product {
        a: std::ptr::null(),
        a_rows: &[],
        a_depth: &[],
        lanewise: true,
        b: std::ptr::null(),
        b_pitch: V::LANES,
        panel_width: V::LANES,
        panel_pitch: 0,
        c: std::ptr::null_mut(),
        c_rows: &[],
        columns: V::LANES,
        alpha: Real::ONE,
        beta: Real::ZERO,
        ahead: Ahead::NOTHING,
    }
}

/// Fills the copy up to whole vectors, with zeros.
///
/// # Safety
/// `from` has `len` elements, and `to` has room for them filled up to whole vectors.
#[inline(always)]
unsafe fn copy_row<V: Vector>(from: *const V::Real, to: *mut V::Real, len: usize) {
    for (at, count) in vectors::<V>(len) {
        // SAFETY: the load stops at `len`, and the store is one of the whole vectors.
        unsafe { V::store(Stored::load_first(from.add(at), count), to.add(at)) };
    }
}

/// Makes each row of `to` from a row of its even columns and then one of its odd columns, each `pitch` long.
///
/// # Safety
/// `from` has `2 * rows` initialised rows, and `pitch` is whole vectors and at least half of `width`. `to` has `rows *
/// width` elements that no other thread uses.
unsafe fn interleave<V: Vector>(from: *const V::Real, pitch: usize, to: *mut V::Real, [rows, width]: [usize; 2]) {
    // SAFETY: `at / 2` starts a vector within `pitch`, and the stores stop at `width`.
    vectorized!(V, unsafe {
        for row in 0..rows {
            let (from, to) = (from.add(2 * row * pitch), to.add(row * width));
            for at in (0..width).step_by(2 * V::LANES) {
                let (low, high) = V::load(from.add(at / 2)).interleave(V::load(from.add(pitch + at / 2)));
                Stored::store_first(low, to.add(at), V::LANES.min(width - at));
                if at + V::LANES < width {
                    Stored::store_first(high, to.add(at + V::LANES), V::LANES.min(width - at - V::LANES));
                }
            }
        }
    })
}
