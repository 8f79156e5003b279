//! A kernel as a sequence of stages, which share the workspace and each have a part of the packed filter.

use std::sync::Arc;

use super::Setting;
use super::clear::Clear;
use super::correlation::{Correlation, Slide};
use crate::Result;
use crate::backend::{Call, PlannedKernel, Proposal, Queue, SCRATCH_ALIGNMENT};
use crate::cpu::cost;
use crate::op::conv::{Pass, slot};

/// With more phases than this, a data gradient is slow to plan, and each phase uses little of the lines that it touches.
const MAX_PHASES: usize = 16;

/// What a stage takes, in the units of [`cost`] and in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs {
    pub run: f64,
    pub pack: f64,
    pub workspace: usize,
    pub packed: usize,
}

/// One engine's work on one correlation.
///
/// In the contracts of every engine, `V` must be the vector that it was planned for: the one in which the [`Setting`]'s
/// instruction set sums the correlation's type.
pub(super) trait Stage: Send + Sync {
    fn costs(&self) -> Costs;

    /// As [`PlannedKernel::packed_form`].
    fn packed_form(&self) -> Option<String> {
        None
    }

    /// # Safety
    /// The filter is valid for reading in `call`. `call.packed` is aligned to [`SCRATCH_ALIGNMENT`], and has
    /// [`Costs::packed`] bytes that nothing else uses.
    unsafe fn pack(&self, _call: &Call) {}

    /// # Safety
    /// The operands are valid in `call` as for [`PlannedKernel::run`], and `call.packed` is as this stage's `pack`
    /// left it.
    /// `call.workspace` is aligned to [`SCRATCH_ALIGNMENT`], and has [`Costs::workspace`] bytes that nothing else uses.
    /// They may hold anything but are initialised, since a stage may load lanes that it then discards. It leaves them
    /// initialised: they may be a tensor of the caller's.
    unsafe fn run(&self, call: &Call);
}

pub(super) struct Stages {
    /// Applies beta to all of a data gradient, where the stages leave gaps.
    clear: Option<Box<Clear>>,
    /// Each with the offset of its packed filter.
    stages: Vec<(Box<dyn Stage>, usize)>,
    /// Whether each stage adds to what the one before it left in the target.
    adds_up: bool,
    costs: Costs,
}

impl Stages {
    pub fn of(stage: Box<dyn Stage>) -> Self {
        Self::new(None, vec![stage])
    }

    /// A stage for each correlation of the forward pass or the data gradient, if `plan` takes them all.
    pub fn each(
        setting: &Setting,
        forward: &Correlation,
        pass: Pass,
        plan: impl Fn(&Correlation) -> Option<Box<dyn Stage>>,
    ) -> Option<Self> {
        if pass != Pass::BackwardData {
            return plan(forward).map(Self::of);
        }
        if forward.slides.iter().map(Slide::phases).product::<usize>() > MAX_PHASES {
            return None;
        }
        let phases = forward.phases();
        let reached: usize = phases.iter().map(Correlation::pixels).sum();
        let has_gaps = reached < forward.slides.iter().map(|slide| slide.source).product();
        let stages = phases.iter().map(plan).collect::<Option<_>>()?;
        Some(Self::new(has_gaps.then(|| Box::new(Clear::new(setting, forward))), stages))
    }

    /// A stage for each of the [regions](Correlation::regions) of a forward pass, if it has any and `plan` takes them.
    pub fn by_regions(forward: &Correlation, plan: impl Fn(&Correlation) -> Option<Box<dyn Stage>>) -> Option<Self> {
        Some(Self::new(None, forward.regions()?.iter().map(plan).collect::<Option<_>>()?))
    }

    /// A stage for each of the [source's phases](Correlation::source_phases), in the forward pass or the filter gradient.
    pub fn by_source_phases(
        forward: &Correlation,
        pass: Pass,
        plan: impl Fn(&Correlation) -> Option<Box<dyn Stage>>,
    ) -> Option<Self> {
        let mut phases = forward.source_phases()?;
        phases.last_mut()?.epilogue = forward.epilogue;
        Some(Self {
            adds_up: pass == Pass::Forward,
            ..Self::new(None, phases.iter().map(plan).collect::<Option<_>>()?)
        })
    }

    fn new(clear: Option<Box<Clear>>, stages: Vec<Box<dyn Stage>>) -> Self {
        let mut all = Costs { run: clear.as_deref().map_or(0.0, Clear::cost), ..Costs::default() };
        let place = |stage: Box<dyn Stage>| {
            let (own, offset) = (stage.costs(), all.packed);
            let packed =
                offset.saturating_add(own.packed.div_ceil(SCRATCH_ALIGNMENT).saturating_mul(SCRATCH_ALIGNMENT));
            all = Costs {
                run: all.run + own.run,
                pack: all.pack + own.pack,
                workspace: all.workspace.max(own.workspace),
                packed,
            };
            (stage, offset)
        };
        let stages = stages.into_iter().map(place).collect();
        Self { clear, stages, adds_up: false, costs: all }
    }

    pub fn proposal(self, setting: &Setting) -> Proposal {
        let Costs { run, pack, workspace, packed } = self.costs;
        let [seconds, pack_seconds] = [run, pack].map(|cost| cost::seconds(setting.registers, cost));
        Proposal { seconds, pack_seconds, workspace, packed, kernel: Arc::new(self) }
    }
}

impl PlannedKernel for Stages {
    fn packed_form(&self) -> Option<String> {
        self.stages.iter().map(|(stage, offset)| Some(format!("{} at {offset};", stage.packed_form()?))).collect()
    }

    unsafe fn pack(&self, _queue: Queue, call: &Call) -> Result<()> {
        for (stage, offset) in &self.stages {
            // SAFETY: `new` gave each stage an aligned part of the packed bytes, of the size that it asked for.
            unsafe { stage.pack(&Call { packed: call.packed.plus(*offset), ..call.clone() }) };
        }
        Ok(())
    }

    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        if let (None, [(only, _)]) = (&self.clear, &self.stages[..]) {
            // SAFETY: a lone stage's problem, packed filter and workspace are those of the whole kernel.
            unsafe { only.run(call) };
            return Ok(());
        }
        let (packed, mut call) = (call.packed, call.clone());
        if let Some(clear) = &self.clear {
            // SAFETY: only a data gradient is cleared, and it is this kernel's output.
            unsafe { clear.run(&call) };
            call.args[slot::X].beta = f64::from(call.args[slot::X].beta != 0.0);
        }
        for (stage, offset) in &self.stages {
            call.packed = packed.plus(*offset);
            // SAFETY: `pack` filled the same part. The stages run in turn, in a workspace sized for the largest.
            unsafe { stage.run(&call) };
            if self.adds_up {
                call.args[slot::Y].beta = 1.0;
            }
        }
        Ok(())
    }
}
