//! Running a case on every willing engine of every device.

use std::cell::Cell;
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};

use kernite::op::Operation;
use kernite::{Device, Launch, Plan, PlanOptions, Result, Tensor, View, ViewMut};

use super::{Operand, Slot, Trial};
use crate::fenced::{Fenced, download};
use crate::report::NO_ENGINE;
use crate::settings::setting;

/// The operands of one run, on its device.
pub struct Views<'a> {
    inputs: Vec<Option<View<'a>>>,
    outputs: Vec<Cell<Option<ViewMut<'a>>>>,
    launch: Cell<Option<Launch<'a>>>,
}

impl<'a> Views<'a> {
    /// An input, with its factor.
    pub fn read(&self, input: &Operand) -> View<'a> {
        self.inputs[input.slot].expect("an input has no expectation").scaled(input.alpha)
    }

    /// An output, with its blend.
    pub fn write(&self, output: &Operand) -> ViewMut<'a> {
        let view = self.outputs[output.slot].take().expect("an output has an expectation and is taken once");
        view.blend(output.alpha, output.beta)
    }

    /// The default stream, in some runs with a poisoned workspace of exactly the size that the plan asks for.
    pub fn launch(&self) -> Launch<'a> {
        self.launch.take().expect("a run launches once")
    }
}

type Launcher<'a, O> = &'a dyn Fn(&Plan<O>, &Views<'_>) -> Result<()>;

impl Trial<'_> {
    /// Has `launch` run each willing engine's plan twice, and checks the outputs, their bits, and all other memory.
    pub fn run<O: Operation>(&mut self, operation: &O, launch: impl Fn(&Plan<O>, &Views<'_>) -> Result<()>) {
        self.run_with(operation, &PlanOptions::new(), launch);
    }

    /// As [`run`](Self::run), with the engines that `options` admits.
    pub fn run_with<O: Operation>(
        &mut self,
        operation: &O,
        options: &PlanOptions,
        launch: impl Fn(&Plan<O>, &Views<'_>) -> Result<()>,
    ) {
        let (only, traces) = (setting::<String>("ENGINE").unwrap_or_default(), setting::<String>("TRACE").is_some());
        for device in self.devices.clone() {
            let candidates = device.candidates(operation, options);
            let willing = candidates.iter().filter(|candidate| candidate.refusal().is_none());
            let mut choices: Vec<_> = willing.map(|it| (it.engine(), options.clone().engine(it.engine()))).collect();
            if choices.is_empty() {
                // Either an operand is empty, or planning fails and says why.
                choices.push((NO_ENGINE, options.clone()));
            }
            for (engine, options) in choices.into_iter().filter(|(engine, _)| engine.contains(&only)) {
                let alignment = if self.aligned { "" } else { " (unaligned)" };
                let title = format!("seed {}, {}, {engine}{alignment}: {operation}", self.seed, device.name());
                if traces {
                    eprintln!("{title}");
                }
                let attempt = || self.attempt(&device.plan_with(operation, &options)?, &launch);
                let outcome = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|_| Err("panicked".into()));
                self.report.failures.extend(outcome.err().map(|fault| format!("{title}\n    {fault}")));
                *self.report.runs.entry((device.name().into(), engine.into())).or_default() += 1;
            }
        }
    }

    fn attempt<O>(&self, plan: &Plan<O>, launch: Launcher<'_, O>) -> Result<(), Box<dyn Error>> {
        let workspace = Fenced::workspace(plan.workspace_size(), self.seed as usize * 37 % 256)?;
        let (first, spilled) = self.execute(plan, launch, Some(&workspace))?;
        if let Some(offset) = spilled {
            Err(format!("wrote byte {offset} of a workspace of {}", plan.workspace_size()))?;
        }
        for (Slot { name, memory, expectation }, bytes) in self.slots.iter().zip(&first) {
            let fault = match expectation {
                None => (*bytes != memory.bytes).then(|| "is an input, but has changed".into()),
                Some(expectation) => expectation.mismatch(&memory.load(bytes), plan.algorithm()).or_else(|| {
                    memory.stray_write(bytes).map(|offset| format!("has a stray write at offset {offset}"))
                }),
            };
            fault.map_or(Ok(()), |fault| Err(format!("{name} {fault}")))?;
        }
        let (second, _) = self.execute(plan, launch, None)?;
        match self.slots.iter().zip(first.iter().zip(&second)).find(|(_, (first, second))| first != second) {
            Some((slot, _)) => Err(format!("{} has other bits in a second run", slot.name).into()),
            None => Ok(()),
        }
    }

    /// Every operand's memory after a run, and where the run wrote outside `workspace`, if it did.
    fn execute<O>(
        &self,
        plan: &Plan<O>,
        launch: Launcher<'_, O>,
        workspace: Option<&Fenced>,
    ) -> Result<(Vec<Vec<u8>>, Option<isize>)> {
        let device = plan.device();
        let mut tensors = self.slots.iter().map(|slot| slot.memory.upload(device)).collect::<Result<Vec<_>>>()?;
        let mut scratch = workspace.map(|memory| memory.upload(device).map(|tensor| (memory, tensor))).transpose()?;
        launch(plan, &self.views(device, &mut tensors, scratch.as_mut())?)?;
        let spilled =
            scratch.map(|(memory, tensor)| download(&tensor).map(|bytes| memory.stray_write(&bytes))).transpose()?;
        Ok((tensors.iter().map(download).collect::<Result<_>>()?, spilled.flatten()))
    }

    fn views<'t>(
        &self,
        device: &'t Device,
        tensors: &'t mut [Tensor],
        scratch: Option<&'t mut (&Fenced, Tensor)>,
    ) -> Result<Views<'t>> {
        let mut launch = Launch::on(device.stream());
        if let Some((memory, tensor)) = scratch {
            launch = launch.workspace(tensor.view_mut().part(&memory.desc, memory.start)?);
        }
        let mut views = Views { inputs: Vec::new(), outputs: Vec::new(), launch: Cell::new(Some(launch)) };
        for (Slot { memory, expectation, .. }, tensor) in self.slots.iter().zip(tensors) {
            let (input, output) = match expectation {
                None => (Some(tensor.view().part(&memory.desc, memory.start)?), None),
                Some(_) => (None, Some(tensor.view_mut().part(&memory.desc, memory.start)?)),
            };
            views.inputs.push(input);
            views.outputs.push(Cell::new(output));
        }
        Ok(views)
    }
}
