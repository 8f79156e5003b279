//! The positions of a data gradient that no tap reaches.

use super::Setting;
use super::correlation::{Correlation, Slide};
use super::sums::Sums;
use crate::backend::Call;
use crate::cpu::blocks::{Blocks, Channels, Cut, unravel};
use crate::cpu::cost;
use crate::cpu::simd::{Real, Vector, dispatch};
use crate::cpu::threads::parallel_for;

/// The longest run that is cleared at once.
const RUN: usize = 1024;

/// Multiplies the whole source of a forward pass by its beta.
pub(super) struct Clear {
    whole: Correlation,
    channels: Cut,
    blocks: Blocks,
    lanes: usize,
    run_task: unsafe fn(&Self, &Call, usize),
}

impl Clear {
    pub fn new(setting: &Setting, forward: &Correlation) -> Self {
        let slides = forward.slides.map(|slide| Slide::identity(slide.source));
        let whole = Correlation { slides, target: forward.source, filters: forward.channels, ..*forward }.flattened();
        let (channels, pixels) = if whole.target.channel == 1 { (RUN, RUN / 16) } else { (RUN / 16, RUN) };
        Self {
            whole,
            channels: Cut::at_most(whole.filters, channels, 1),
            blocks: Blocks::at_most(whole.sizes(), pixels),
            lanes: setting.registers.lanes,
            run_task: dispatch!(setting.isa, whole.dtype, V => Self::run_task::<V>),
        }
    }

    pub fn cost(&self) -> f64 {
        let (tasks, len) = (self.grid().iter().product(), self.whole.groups * self.whole.filters * self.whole.pixels());
        let total = tasks as f64 * cost::CALL + cost::MEMORY * (len / self.lanes) as f64;
        cost::elapsed(tasks, total)
    }

    /// # Safety
    /// The data gradient is valid for writing in `call`, and no other thread uses it.
    pub unsafe fn run(&self, call: &Call) {
        // SAFETY: `new` chose the vector, and each task of the grid runs once.
        parallel_for(self.grid().iter().product(), |task, _| unsafe { (self.run_task)(self, call, task) });
    }

    fn grid(&self) -> [usize; 3] {
        [self.blocks.count(), self.whole.groups, self.channels.count()]
    }

    /// # Safety
    /// The block of `task` is valid for writing in `call` and is this thread's alone. The type is summed in `V`.
    unsafe fn run_task<V: Vector>(&self, call: &Call, task: usize) {
        let [block, group, piece] = unravel(task, self.grid());
        let channels = Channels { groups: group..group + 1, channels: self.channels.get(piece) };
        let zeros = [V::Real::ZERO; RUN];
        let (pixels, channel) = if self.whole.target.channel == 1 { ([0; 4], 1) } else { ([0, 0, 0, 1], 0) };
        let (sums, blend) =
            (Sums { start: zeros.as_ptr(), pixels, channel, group: 1 }, (1.0, self.whole.blend(call).1));
        // SAFETY: the grid cuts up the target, and the one axis that steps through the zeros is at most `RUN` long.
        unsafe { self.whole.finish::<V>(call, &self.blocks.get(block), &channels, &sums, blend) }
    }
}
