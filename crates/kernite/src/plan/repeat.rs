//! Running an engine once for each point of the loops that its problem has no room for.

use std::sync::Arc;

use crate::Result;
use crate::backend::{Call, PlannedKernel, Proposal, Queue, SCRATCH_ALIGNMENT};
use crate::op::spec::{Repeat, Spec};

/// `proposal` for every point of `repeats`. Points with the same constant operands share their packed form.
pub(super) fn repeated(proposal: Proposal, spec: &Spec, repeats: &[Repeat]) -> Proposal {
    if repeats.is_empty() {
        return proposal;
    }
    let each = proposal.packed.div_ceil(SCRATCH_ALIGNMENT).saturating_mul(SCRATCH_ALIGNMENT);
    let (mut runs, mut packings) = (1.0, 1usize);
    let place = |repeat: &Repeat| {
        let moves_constant = repeat.steps.iter().any(|&(slot, _)| spec.constants().any(|constant| constant == slot));
        let packed_step = moves_constant.then(|| each.saturating_mul(packings));
        runs *= repeat.count as f64;
        packings = packings.saturating_mul(if moves_constant { repeat.count } else { 1 });
        Loop { repeat: repeat.clone(), packed_step }
    };
    let kernel = Arc::new(Repeated { loops: repeats.iter().map(place).collect(), inner: proposal.kernel });
    let (seconds, pack_seconds) = (runs * proposal.seconds, packings as f64 * proposal.pack_seconds);
    Proposal { seconds, pack_seconds, workspace: proposal.workspace, packed: each.saturating_mul(packings), kernel }
}

struct Loop {
    repeat: Repeat,
    /// The bytes between packed forms, if the constant operands change along it.
    packed_step: Option<usize>,
}

struct Repeated {
    loops: Vec<Loop>,
    inner: Arc<dyn PlannedKernel>,
}

fn for_each_point(loops: &[Loop], packs: bool, call: &Call, visit: &dyn Fn(&Call) -> Result<()>) -> Result<()> {
    let [Loop { repeat, packed_step }, inner @ ..] = loops else { return visit(call) };
    let mut call = call.clone();
    for _ in 0..if packs && packed_step.is_none() { 1 } else { repeat.count } {
        for_each_point(inner, packs, &call, visit)?;
        repeat.steps.iter().for_each(|&(slot, bytes)| call.args[slot].address.offset += bytes);
        call.packed.offset += packed_step.unwrap_or(0);
    }
    Ok(())
}

impl PlannedKernel for Repeated {
    fn prepare(&self, call: &Call) -> Result<()> {
        self.inner.prepare(call)
    }

    fn is_prepared(&self, call: &Call) -> bool {
        self.inner.is_prepared(call)
    }

    unsafe fn pack(&self, queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: each point's constants lie within the whole's, and it has a part of the packed memory of its own.
        for_each_point(&self.loops, true, call, &|call| unsafe { self.inner.pack(queue, call) })
    }

    unsafe fn run(&self, queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: each point's operands lie within the whole's, and the queue runs one point after another.
        for_each_point(&self.loops, false, call, &|call| unsafe { self.inner.run(queue, call) })
    }
}
