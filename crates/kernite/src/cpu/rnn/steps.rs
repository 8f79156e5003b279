//! The steps of one layer, and how threads share them.
//!
//! A phase multiplies a band of examples by one block of its matrix at a time, and finishes that block's units while
//! their sums are in the cache.

use std::ops::Range;

use super::batch::{Batch, Matrix};
use super::cells::{self, Site};
use super::panels::{BAND, Panels};
use crate::backend::Address;
use crate::cpu::blocks::{Part, Scratch};
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::Vector;
use crate::cpu::threads::{self, parallel_for, share};
use crate::op::rnn::{Pass, Phase, RnnProblem, Stage};

/// The cost of a gate's activation for one vector of units.
const GATE: f64 = 30.0;

/// The cost of a vector of the state that another core wrote.
const SHARED_VECTOR: f64 = 25.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    /// Each thread takes some examples of a direction through all their steps, and never waits.
    Examples,
    /// Each thread keeps some units' weights in its cache, and all meet after each phase.
    Units,
}

/// The rows of one direction of one layer. Those that a pass lacks are never used.
#[derive(Clone, Copy, Default)]
pub(super) struct Lane {
    pub is_reversed: bool,
    pub packed: Address,
    /// For each example, the initial hidden state and the cell's as it goes by. Backward, their gradients as they do.
    pub states: [Matrix; 2],
    /// This direction's columns of the layer's outputs, or of their gradient.
    pub outputs: Matrix,
    pub previous: Matrix,
    pub gates: Matrix,
    pub cells: Matrix,
    /// What passes from the first phase to the second.
    pub middle: Matrix,
    pub gradients: [Matrix; 2],
}

/// The examples that take part in a product, and where their rows of its left matrix start.
struct Band {
    examples: [usize; BAND],
    sources: [usize; BAND],
}

/// One thread's part of one phase.
#[derive(Clone, Copy)]
struct Task {
    step: usize,
    phase: usize,
    group: usize,
    part: usize,
    scratch: Address,
}

pub(super) struct Steps {
    /// Each with where it starts within a direction's packed weights, in bytes.
    pub phases: Vec<(Panels, usize)>,
    /// Where the biases start within a direction's packed weights, and the bytes of it all.
    pub biases: usize,
    pub packed_bytes: usize,
    problem: RnnProblem,
    sharing: Sharing,
    groups: usize,
    parts: usize,
    scratch: Scratch,
    band: Part<Band>,
    sums: Part,
}

impl Steps {
    pub fn new(problem: &RnnProblem, registers: Registers, sharing: Sharing) -> Self {
        let network = &problem.network;
        let threads = threads::count().div_ceil(network.directions());
        let (groups, parts) = if sharing == Sharing::Examples { (threads.min(problem.batch), 1) } else { (1, threads) };
        let mut packed = Scratch::default();
        let phases = Vec::from_iter(problem.phases().into_iter().map(|phase| {
            let (panels, start) = (Panels::new(registers, phase, parts, problem.batch.div_ceil(groups)), packed.bytes);
            packed.reserve::<()>(panels.bytes());
            (panels, start)
        }));
        let (biases, mut scratch) = (packed.bytes, Scratch::default());
        packed.reserve::<()>(2 * network.gates() * network.hidden * registers.lane_bytes);
        let band = scratch.one();
        let sums = scratch.reserve(phases.iter().map(|(panels, _)| panels.sum_bytes()).max().unwrap_or(0));
        Self {
            phases,
            biases,
            packed_bytes: packed.bytes,
            problem: *problem,
            sharing,
            groups,
            parts,
            scratch,
            band,
            sums,
        }
    }

    fn tasks(&self) -> usize {
        self.problem.network.directions() * self.groups * self.parts
    }

    pub fn workspace(&self) -> usize {
        self.scratch.bytes * cost::workers(self.tasks())
    }

    /// The elapsed cost of one layer.
    pub fn cost(&self, registers: Registers) -> f64 {
        let (steps, tasks) = (self.problem.steps as f64, self.tasks());
        let rows = self.problem.rows.div_ceil(self.problem.steps * self.groups);
        let each = self.phases.iter().map(|(panels, _)| {
            let vectors = |len: usize| (rows * len.div_ceil(registers.lanes)) as f64;
            let Phase { depth, gates, units, .. } = panels.phase;
            let gathering = if self.parts > 1 { SHARED_VECTOR * vectors(depth) } else { 0.0 };
            cost::CALL + panels.cost(rows, self.parts) + GATE * vectors(gates * units / self.parts) + gathering
        });
        match self.sharing {
            Sharing::Examples => cost::elapsed(tasks, tasks as f64 * steps * each.sum::<f64>()),
            Sharing::Units => steps * each.map(|each| cost::elapsed(tasks, tasks as f64 * each)).sum::<f64>(),
        }
    }

    /// Takes every example through its steps, forward or backward.
    ///
    /// # Safety
    /// Each of `lanes` has the rows that the pass uses and weights that were packed for this, in a type that is summed
    /// in `V`. `workspace` has [`workspace`](Self::workspace) bytes. Nothing else uses what is written.
    pub unsafe fn run<V: Vector>(&self, batch: &Batch<'_>, lanes: &[Lane; 2], workspace: Address) {
        let is_backward = self.problem.pass == Pass::BackwardData;
        // Backward, step `s` multiplies the gradients of that step and then finishes step `s - 1`.
        let steps =
            (0..batch.longest + usize::from(is_backward)).map(|it| if is_backward { batch.longest - it } else { it });
        let turns = steps.flat_map(|step| (0..self.phases.len()).map(move |phase| (step, phase)));
        let work = |(step, phase), task: usize, worker| {
            let (lane, within) = (&lanes[task / (self.groups * self.parts)], task % (self.groups * self.parts));
            let (group, part) = if self.parts == 1 { (within, 0) } else { (0, within) };
            let task = Task { step, phase, group, part, scratch: self.scratch.of(worker, workspace) };
            // SAFETY: tasks write other examples or other units, and read only what earlier phases have finished.
            unsafe {
                if is_backward { self.retreat::<V>(batch, lane, task) } else { self.advance::<V>(batch, lane, task) }
            }
        };
        match self.sharing {
            Sharing::Examples => {
                parallel_for(self.tasks(), |task, worker| turns.clone().for_each(|it| work(it, task, worker)))
            }
            Sharing::Units => {
                turns.for_each(|turn| parallel_for(self.tasks(), |task, worker| work(turn, task, worker)))
            }
        }
    }

    /// Calls `visit(units, next block)` on a task's blocks. Every other step goes backwards, so that it starts on those
    /// that are still in the cache.
    #[inline(always)]
    fn for_blocks(&self, task: Task, mut visit: impl FnMut(&Range<usize>, Option<usize>)) {
        let units = self.phases[task.phase].0.units;
        let own = if self.parts == 1 { 0..units.count() } else { share(units.count(), self.parts, task.part) };
        let block = |turn| if task.step.is_multiple_of(2) { own.start + turn } else { own.end - 1 - turn };
        (0..own.len()).for_each(|turn| visit(&units.get(block(turn)), (turn + 1 < own.len()).then(|| block(turn + 1))));
    }

    /// A group's examples, in bands. Groups take turns, so that sorted lengths load them alike.
    #[inline(always)]
    fn bands(&self, group: usize) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
        let (batch, groups) = (self.problem.batch, self.groups);
        (group..batch)
            .step_by(BAND * groups)
            .map(move |first| (first..batch.min(first + BAND * groups)).step_by(groups))
    }

    /// Where the `index`th example of a band has `units` at the step whose row is `row`.
    #[inline(always)]
    fn site<T>(&self, lane: &Lane, task: Task, units: &Range<usize>, [index, example, row]: [usize; 3]) -> Site<T> {
        let panels = &self.phases[task.phase].0;
        Site {
            units: units.len(),
            hidden: self.problem.network.hidden,
            sums: self.sums.reals::<T>(task.scratch).wrapping_add(index * panels.pitch),
            sum_pitch: panels.gate_pitch(units.len()),
            gates: lane.gates.at(row, units.start),
            previous: lane.previous.at(row, units.start),
            cells: lane.cells.at(row, units.start),
            carried: lane.states[1].at(example, units.start),
        }
    }

    /// # Safety
    /// As for [`run`](Self::run). The phases before this one are done, and the task's scratch memory is its own.
    unsafe fn advance<V: Vector>(&self, batch: &Batch<'_>, lane: &Lane, task: Task) {
        let (Task { step, phase, .. }, saves) = (task, self.problem.pass == Pass::Training);
        let (ref panels @ Panels { phase: Phase { stage, .. }, .. }, packed) = self.phases[phase];
        let row = |example, step| batch.row(example, step, lane.is_reversed);
        let before = if step == 0 { lane.states[0] } else { lane.outputs };
        let row_before = |example| if step == 0 { example } else { row(example, step - 1) };
        let left = if phase == 0 { before } else { lane.middle };
        let out = if phase + 1 == self.phases.len() { lane.outputs } else { lane.middle };
        let biases = lane.packed.plus(self.biases).pointer::<V::Real>();
        // SAFETY: scratch memory is initialised, and any bits are a band.
        let (band, sums) = (unsafe { &mut *self.band.within(task.scratch) }, self.sums.reals(task.scratch));
        for examples in self.bands(task.group) {
            let mut len = 0;
            for example in examples.filter(|&example| step < batch.length(example)) {
                let source = if phase == 0 { row_before(example) } else { row(example, step) };
                (band.examples[len], band.sources[len], len) = (example, source * left.pitch, len + 1);
            }
            // SAFETY: the band's examples have these steps, and the units are this task's.
            self.for_blocks(task, |units, next| unsafe {
                panels.multiply::<V>(
                    (left.at(0, 0), &band.sources[..len]),
                    lane.packed.plus(packed),
                    units,
                    next,
                    sums,
                );
                for (index, &example) in band.examples[..len].iter().enumerate() {
                    let (row, previous) = (row(example, step), before.at(row_before(example), units.start));
                    let site = self.site::<V::Real>(lane, task, units, [index, example, row]);
                    if saves && phase + 1 == self.phases.len() {
                        site.previous.copy_from_nonoverlapping(previous, units.len());
                    }
                    let biases = biases.wrapping_add(units.start);
                    cells::forward::<V>(stage, &Site { previous, ..site }, biases, out.at(row, units.start), saves);
                }
            });
        }
    }

    /// # Safety
    /// As for [`advance`](Self::advance).
    unsafe fn retreat<V: Vector>(&self, batch: &Batch<'_>, lane: &Lane, task: Task) {
        let Task { step, phase, .. } = task;
        let (ref panels @ Panels { phase: Phase { stage, .. }, .. }, packed) = self.phases[phase];
        let row = |example, step| batch.row(example, step, lane.is_reversed);
        let Some(multiplied) = step.checked_sub(phase) else { return };
        let left = if phase == 0 { lane.gradients[1] } else { lane.middle };
        let gradients = if stage == Stage::Output { [lane.middle; 2] } else { lane.gradients };
        // SAFETY: scratch memory is initialised, and any bits are a band.
        let (band, sums) = (unsafe { &mut *self.band.within(task.scratch) }, self.sums.reals(task.scratch));
        for examples in self.bands(task.group) {
            let mut products = 0;
            for example in examples.clone().filter(|&example| multiplied < batch.length(example)) {
                let source = row(example, multiplied) * left.pitch;
                (band.examples[products], band.sources[products], products) = (example, source, products + 1);
            }
            // Those that start back from here have no later step to multiply.
            let mut len = products;
            for example in examples.filter(|&example| phase == 0 && batch.length(example) == step) {
                (band.examples[len], len) = (example, len + 1);
            }
            // SAFETY: the band's examples have these steps, and the units are this task's.
            self.for_blocks(task, |units, next| unsafe {
                let rows = &band.sources[..products];
                panels.multiply::<V>((left.at(0, 0), rows), lane.packed.plus(packed), units, next, sums);
                sums.add(products * panels.pitch).write_bytes(0, (len - products) * panels.pitch);
                for (index, &example) in band.examples[..len].iter().enumerate() {
                    let row = step.checked_sub(1).map(|step| row(example, step));
                    let site = self.site(lane, task, units, [index, example, row.unwrap_or(0)]);
                    let bypass = lane.states[0].at(example, units.start);
                    if phase == 0 {
                        cells::gather::<V>(&site, bypass, row.map(|row| lane.outputs.at(row, units.start)));
                    }
                    if let Some(row) = row {
                        cells::backward::<V>(stage, &site, bypass, gradients.map(|it| it.at(row, units.start)));
                    }
                }
            });
        }
    }
}
