//! Plans: an operation bound to one engine of one device.

#![allow(unsafe_code)]

mod attention;
mod cache;
mod choose;
mod erased;
mod operands;
mod packed;
mod repeat;
mod tune;
mod typed;

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

pub use attention::AttentionInputs;
pub use cache::PlanCache;
pub use choose::{Candidate, PlanOptions};
pub use erased::AnyPlan;
pub(crate) use operands::{Bind, Operands};
pub use packed::{PackedConstants, PackedFilter};

use crate::backend::{Address, Call, Conditions, OPERAND_ALIGNMENT, PlannedKernel, Proposal, SCRATCH_ALIGNMENT};
use crate::error::{Result, ensure};
use crate::log::{self, log};
use crate::memory::Owner;
use crate::op::spec::Spec;
use crate::op::{Operation, map};
use crate::stream::{Phases, Scratch, Step};
use crate::{Algorithm, Device, Stream, ViewMut};

/// An operation with its engine chosen. It is immutable, and any thread may run it.
///
/// The first run compiles what it needs and sizes the stream's scratch. Later ones neither allocate, compile nor wait.
pub struct Plan<O> {
    core: Arc<Core>,
    operation: PhantomData<fn() -> O>,
}

struct Core {
    device: Device,
    spec: Spec,
    options: PlanOptions,
    work: Work,
    /// For the log.
    offers: OnceLock<String>,
    packed_form: OnceLock<Option<u128>>,
}

enum Work {
    Engine {
        aligned: Choice,
        /// Chosen when an operand first arrives that starts off a vector boundary.
        unaligned: OnceLock<Result<Choice>>,
    },
    /// An operand is empty, so each listed output slot only takes a constant.
    Constants(Vec<(usize, Arc<dyn PlannedKernel>)>),
}

struct Choice {
    engine: String,
    algorithm: Option<Algorithm>,
    proposal: Proposal,
}

/// Where a run goes: a stream, and optionally the caller's workspace in place of the stream's scratch.
#[derive(Debug)]
pub struct Launch<'a> {
    stream: &'a Stream,
    workspace: Option<ViewMut<'a>>,
}

impl<'a> Launch<'a> {
    /// On `stream`, with its scratch.
    pub fn on(stream: &'a Stream) -> Self {
        Self { stream, workspace: None }
    }

    /// With a contiguous workspace of at least [`Plan::workspace_size`] bytes, of any type and alignment.
    #[must_use]
    pub fn workspace(self, workspace: ViewMut<'a>) -> Self {
        Self { workspace: Some(workspace), ..self }
    }
}

impl Device {
    /// Plans `operation` with the engine that the cost model ranks first. Nothing is measured or compiled.
    pub fn plan<O: Operation>(&self, operation: &O) -> Result<Plan<O>> {
        self.plan_with(operation, &PlanOptions::new())
    }

    /// Plans `operation`, forcing, limiting or tuning the choice.
    pub fn plan_with<O: Operation>(&self, operation: &O, options: &PlanOptions) -> Result<Plan<O>> {
        let spec = operation.spec();
        let work = if spec.has_empty_operand() {
            constants(self, spec)?
        } else {
            Work::engine(tune::choose(self, spec, options)?)
        };
        let (offers, packed_form) = Default::default();
        let core =
            Core { device: self.clone(), spec: spec.clone(), options: options.clone(), work, offers, packed_form };
        Ok(Plan { core: Arc::new(core), operation: PhantomData })
    }
}

impl Work {
    fn engine(aligned: Choice) -> Self {
        Self::Engine { aligned, unaligned: OnceLock::new() }
    }
}

impl Spec {
    fn has_empty_operand(&self) -> bool {
        self.present().any(|(_, operand)| operand.desc.is_empty())
    }
}

fn constants(device: &Device, spec: &Spec) -> Result<Work> {
    let outputs = spec.present().filter(|(_, operand)| operand.is_output() && !operand.desc.is_empty());
    let fills = outputs.filter_map(|(slot, operand)| {
        let fill = map::Formula::fill(spec.parameters().value_of_nothing(slot)?, operand.desc.dtype());
        let fill = Spec::new("fill", fill).output(map::slot::OUT, operand.name.clone(), &operand.desc);
        Some(choose::cheapest(device, &fill, &PlanOptions::new(), false).map(|choice| (slot, choice.proposal.kernel)))
    });
    fills.collect::<Result<_>>().map(Work::Constants)
}

impl<O> Plan<O> {
    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.core.device
    }

    /// The name of its engine. Names differ between devices and releases.
    pub fn engine(&self) -> &str {
        self.core.engine()
    }

    /// The family of its engine, if it is a convolution with work to do.
    pub fn algorithm(&self) -> Option<Algorithm> {
        self.core.choice()?.algorithm
    }

    /// The bytes of workspace that a run needs, with room to align them.
    pub fn workspace_size(&self) -> usize {
        self.core.workspace_size()
    }

    /// Times a run on operands of its own, which it allocates. The result is the fastest of several.
    pub fn measure(&self) -> Result<std::time::Duration> {
        let Core { device, spec, options, .. } = &*self.core;
        let time = |choice: &Choice| tune::Bench::new(device, spec)?.time(&choice.proposal, options);
        self.core.choice().map_or(Ok(std::time::Duration::ZERO), time)
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.core.spec
    }

    pub(crate) fn launch(&self, launch: Launch<'_>, operands: &Operands<'_>) -> Result<()> {
        self.core.launch(launch, operands, None)
    }
}

impl Core {
    fn choice(&self) -> Option<&Choice> {
        match &self.work {
            Work::Engine { aligned, .. } => Some(aligned),
            Work::Constants(_) => None,
        }
    }

    fn engine(&self) -> &str {
        self.choice().map_or("empty", |choice| &choice.engine)
    }

    fn workspace_size(&self) -> usize {
        self.choice().map_or(0, |choice| choice.proposal.reported_workspace())
    }

    /// Logs the problem, the engine that is about to run it, and what became of the other engines.
    fn announce(&self, engine: &str) {
        if log::is_enabled() {
            let offers = self.offers.get_or_init(|| choose::account(&self.device, &self.spec));
            log(format_args!("{} -> {engine} on {}{offers}", self.spec, self.device.name()));
        }
    }

    /// `shared` stands in for the constant operands.
    fn launch(&self, launch: Launch<'_>, operands: &Operands<'_>, shared: Option<&PackedConstants>) -> Result<()> {
        let Launch { stream, workspace } = launch;
        ensure!(stream.belongs_to(&self.device), "the plan is for {}, but the stream is not", self.device.name());
        let mut call = Call::default();
        operands.check(|operand| shared.is_none() || !operand.is_constant(), &self.device, &mut call)?;
        shared.map_or(Ok(()), |shared| shared.place(self, &mut call))?;
        let (aligned, unaligned) = match &self.work {
            Work::Engine { aligned, unaligned } => (aligned, unaligned),
            Work::Constants(fills) => {
                self.announce(self.engine());
                return fills.iter().try_for_each(|(slot, kernel)| fill(stream, operands, &call, *slot, kernel));
            }
        };
        if let Some(workspace) = &workspace {
            self.check_workspace(workspace, aligned)?;
        }
        let is_aligned = call.args.iter().all(|arg| arg.address.offset.is_multiple_of(OPERAND_ALIGNMENT));
        let takes_first_choice = is_aligned || shared.is_some_and(PackedConstants::stands_alone);
        let choice = if takes_first_choice {
            aligned
        } else {
            unaligned
                .get_or_init(|| choose::unaligned(&self.device, &self.spec, &self.options, aligned.algorithm))
                .as_ref()
                .map_err(Clone::clone)?
        };
        self.announce(&choice.engine);
        let Proposal { kernel, packed, .. } = &choice.proposal;

        let packing = if *packed > 0 { operands.packing() } else { None };
        let packing = packing.filter(|packing| Arc::ptr_eq(&packing.kernel, kernel)).map(|packing| &packing.allocation);
        let packing = packing.or(shared.filter(|_| takes_first_choice).map(PackedConstants::allocation));
        let packed_bytes = if packing.is_some() { 0 } else { packed.next_multiple_of(SCRATCH_ALIGNMENT) };
        // The engine for unaligned operands may want more than the plan reported, and then uses the stream's scratch.
        let workspace = workspace.filter(|given| given.desc().span_bytes() >= choice.proposal.reported_workspace());
        let mut scratch = Scratch { packed: packed_bytes, workspace: choice.proposal.workspace };
        call.packed = packing.map_or_else(Address::default, |allocation| allocation.address);
        if let Some(given) = &workspace {
            std::mem::take(&mut scratch).place(&mut call, given.region.address.aligned_up(SCRATCH_ALIGNMENT));
        }
        let uses = operands.uses().chain(workspace.as_ref().map(|given| given.region.owner.written()));
        let uses = uses.chain(packing.map(|allocation| Owner::Tensor(&self.device, allocation).read()));
        let uses = uses.chain(shared.into_iter().flat_map(PackedConstants::originals));
        let step = Step { kernel, phases: if packed_bytes > 0 { Phases::Both } else { Phases::Run }, scratch };
        // SAFETY: every operand matches the problem and is borrowed as its role needs, the constants were packed in
        // this form unless the step packs them, and the scratch or the workspace is as large as the engine asked.
        unsafe { stream.submit(step, &mut call, uses) }
    }

    fn check_workspace(&self, workspace: &ViewMut<'_>, choice: &Choice) -> Result<()> {
        let (desc, needed) = (workspace.desc(), choice.proposal.reported_workspace());
        operands::check_device("the workspace", &workspace.region, &self.device)?;
        ensure!(desc.is_contiguous(), "the workspace is {desc}; expected it contiguous");
        let given = desc.span_bytes();
        ensure!(given >= needed, "the workspace has {given} bytes, but {} needs {needed}", choice.engine);
        Ok(())
    }
}

fn fill(
    stream: &Stream,
    operands: &Operands<'_>,
    outer: &Call,
    slot: usize,
    kernel: &Arc<dyn PlannedKernel>,
) -> Result<()> {
    let mut call = Call::default();
    call.args[map::slot::OUT] = outer.args[slot];
    let step = Step { kernel, phases: Phases::Run, scratch: Scratch::default() };
    // SAFETY: the fill was planned for this operand, unaligned, and a fill needs no workspace.
    unsafe { stream.submit(step, &mut call, operands.uses()) }
}

impl Proposal {
    /// The packed filter and the workspace, each aligned wherever the caller's memory starts.
    fn reported_workspace(&self) -> usize {
        match self.packed.next_multiple_of(SCRATCH_ALIGNMENT).saturating_add(self.workspace) {
            0 => 0,
            bytes => bytes.saturating_add(SCRATCH_ALIGNMENT),
        }
    }
}

impl PlanOptions {
    fn conditions(&self, spec: &Spec, aligned: bool) -> Conditions {
        let extent = spec.present().map(|(_, operand)| operand.desc.len().max(operand.desc.span())).max().unwrap_or(0);
        let workspace_limit = self.limit().map(|limit| limit.saturating_sub(2 * SCRATCH_ALIGNMENT));
        Conditions { aligned, workspace_limit, extent, keeps_constants: self.packed_filter }
    }
}

impl<O> Clone for Plan<O> {
    fn clone(&self) -> Self {
        Self { core: self.core.clone(), operation: PhantomData }
    }
}

impl<O> fmt::Debug for Plan<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} by {} on {})", self.spec.name, self.engine(), self.device.name())
    }
}
