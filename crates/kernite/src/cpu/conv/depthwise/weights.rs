//! The filter in the order that tiles use it: by vectors of channels, rounds and taps.

use crate::backend::Call;
use crate::cpu::blocks::unravel;
use crate::cpu::conv::correlation::Correlation;
use crate::cpu::conv::transfer::with_stored;
use crate::cpu::simd::{MAX_LANES, Stored, Vector};

pub(super) struct Weights {
    /// The forward pass.
    correlation: Correlation,
    backward: bool,
    lanes: usize,
    /// The offset of each tap in the filter.
    taps: Vec<usize>,
}

impl Weights {
    /// `order` is that of the taps along the width.
    pub fn new(correlation: &Correlation, backward: bool, lanes: usize, order: &[usize]) -> Self {
        let offset = |tap: usize| {
            let [_, depth, height, slot] = unravel(tap, correlation.window());
            correlation.filter.index(0, 0, correlation.entry([0, depth, height, order[slot]]))
        };
        Self { correlation: *correlation, backward, lanes, taps: (0..correlation.taps()).map(offset).collect() }
    }

    /// The elements that one vector of channels has.
    pub fn pitch(&self) -> usize {
        self.correlation.channels * self.taps.len() * self.lanes
    }

    /// Calls `visit` with the offsets here and in the filter of each weight of one vector of channels.
    #[inline(always)]
    fn for_each(&self, vector: usize, mut visit: impl FnMut(usize, usize)) {
        let Correlation { groups, channels: width, filter, .. } = self.correlation;
        let (first, mut lanes) = (vector * self.lanes, [0; MAX_LANES]);
        let lanes = &mut lanes[..self.lanes.min(groups * width - first)];
        for round in 0..width {
            for (source, offset) in (first..).zip(lanes.iter_mut()) {
                let [channel, result] = [source, source ^ round].map(|lane| lane & (width - 1));
                let (channel, outer) = if self.backward { (result, channel) } else { (channel, result) };
                *offset = (source >> width.ilog2()) * filter.group + channel * filter.channel + outer * filter.axes[0];
            }
            for (row, tap) in (round * self.taps.len()..).zip(&self.taps) {
                (row * self.lanes..).zip(&*lanes).for_each(|(at, lane)| visit(at, lane + tap));
            }
        }
    }

    /// # Safety
    /// The filter is valid in `call` and has channels in `vector`. `to` has [`pitch`](Self::pitch) elements that no
    /// other thread uses.
    pub unsafe fn read<V: Vector>(&self, call: &Call, vector: usize, to: *mut V::Real) {
        let filter = call.args[self.correlation.filter.slot].address;
        // SAFETY: `for_each` gives offsets below the pitch, and offsets of weights in the filter, whose type is `S`.
        with_stored!(self.correlation.dtype, S => unsafe {
            to.write_bytes(0, self.pitch());
            self.for_each(vector, |at, from| {
                *to.add(at) = Stored::from_f64((*filter.pointer::<S<V>>().add(from)).to_f64());
            });
        })
    }

    /// Blends one vector's sums into the filter.
    ///
    /// # Safety
    /// That vector's part of the filter is valid for writing in `call` and is this thread's alone. `from` has
    /// [`pitch`](Self::pitch) initialised elements.
    pub unsafe fn write<V: Vector>(&self, call: &Call, vector: usize, from: *const V::Real) {
        let arg = call.args[self.correlation.filter.slot];
        // SAFETY: as in `read`, and the old weight is read only if `beta` is not 0.
        with_stored!(self.correlation.dtype, S => self.for_each(vector, |at, to| unsafe {
            let to = arg.address.pointer::<S<V>>().add(to);
            let old = if arg.beta == 0.0 { 0.0 } else { arg.beta * (*to).to_f64() };
            *to = Stored::from_f64(arg.alpha * (*from.add(at)).to_f64() + old);
        }))
    }
}
