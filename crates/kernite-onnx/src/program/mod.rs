//! A trace made runnable: its steps planned, its weights on the device and its buffers in one arena.

mod held;
mod run;
mod weights;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use held::Held;
use kernite::arena::{ALIGNMENT, Arena, Block};
use kernite::{AnyPlan, PackedConstants, Tensor, TensorDesc};
pub(crate) use run::{Keep, Run, Timing};
pub(crate) use weights::Weights;

use self::weights::Uploader;
use crate::element::ElementType;
use crate::error::Result;
use crate::region::Region;
use crate::runtime::Runtime;
use crate::step::{Buffer, Label, Origin, Planner, Role, Step};
use crate::trace::Symbol;

pub(crate) struct Program {
    steps: Vec<Planned>,
    /// All the steps, in runs that are issued alike.
    stretches: Vec<(Range<usize>, Manner)>,
    /// Where each buffer is that steps use, but for weights.
    homes: Vec<Option<Home>>,
    /// The bytes of each of the arena's allocations.
    pages: Vec<usize>,
    /// Each input that steps read: its number, its buffer and its type there.
    inputs: Vec<(usize, usize, kernite::DType)>,
    exports: Vec<(ElementType, Region)>,
}

#[derive(Clone, Copy)]
enum Home {
    Arena {
        page: usize,
        byte: usize,
    },
    /// On the CPU, inputs and exports stay in their arrays. These are numbered, inputs first.
    Host(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Manner {
    /// The steps use a [`Home::Host`], which moves between runs.
    Launched,
    Replayed,
    /// The same, for products on the CPU.
    ReplayedWithoutSubnormals,
}

struct Planned {
    plan: AnyPlan,
    packed: Option<Arc<PackedConstants>>,
    /// Without those that are packed.
    inputs: Vec<Operand>,
    outputs: Vec<Region>,
    scalars: Vec<f64>,
    is_product: bool,
    label: Arc<Label>,
}

enum Operand {
    Weight(Tensor),
    Buffer(Region),
}

impl Program {
    /// `exports` are whole row-major buffers.
    pub fn new(
        runtime: &Runtime,
        weights: &mut Weights,
        buffers: &[Buffer],
        steps: &[Step],
        exports: &[Symbol],
    ) -> Result<Self> {
        let is_known = |region: &Region| matches!(buffers[region.buffer].origin, Origin::Known { .. });
        let plan = |step: &Step| {
            // Where a kernel has a constant, that is its second input.
            let packs = step.kernel().is_some() && step.inputs.get(1).is_some_and(is_known);
            let planner = Planner { device: &runtime.device, cache: &runtime.plans, packs };
            step.plan(&planner).map_err(|fault| fault.within(&step.label))
        };
        let plans: Vec<_> = steps.iter().map(plan).collect::<Result<_>>()?;
        if !runtime.is_on_host() {
            compile_together(&plans);
        }

        let mut uploader = Uploader::new(runtime, weights, buffers);
        let mut planned = |step: &Step, plan: AnyPlan| {
            let constants = Vec::from_iter(plan.constants());
            let regions = Vec::from_iter(constants.iter().map(|&position| step.inputs[position]));
            let packed = if regions.iter().all(is_known) { uploader.packed(&plan, &regions)? } else { None };
            let others = step.inputs.iter().enumerate().filter(|(it, _)| packed.is_none() || !constants.contains(it));
            let operand = |(_, region): (usize, &Region)| match is_known(region) || region.len() == 0 {
                true => uploader.tensor(region).map(Operand::Weight),
                false => Ok(Operand::Buffer(*region)),
            };
            let (inputs, outputs) = (others.map(operand).collect::<Result<_>>()?, step.outputs.clone());
            let is_product = step.kernel().is_some_and(|kernel| matches!(kernel.role, Role::MatMul | Role::Conv));
            let (scalars, label) = (step.scalars().to_vec(), step.label.clone());
            Ok(Planned { plan, packed, inputs, outputs, scalars, is_product, label })
        };
        let each = steps
            .iter()
            .zip(plans)
            .map(|(step, plan)| planned(step, plan).map_err(|it: crate::Error| it.within(&step.label)));
        let steps = each.collect::<Result<_>>()?;
        let exports = exports.iter().map(|symbol| (symbol.element, symbol.region)).collect();
        let (stretches, pages, inputs) = Default::default();
        let mut program = Self { steps, stretches, homes: vec![None; buffers.len()], pages, inputs, exports };
        program.lay_out(runtime, buffers)?;
        program.find_stretches(runtime);
        Ok(program)
    }

    fn find_stretches(&mut self, runtime: &Runtime) {
        for (place, step) in self.steps.iter().enumerate() {
            let is_hosted = |region: &Region| matches!(self.homes[region.buffer], Some(Home::Host(_)));
            let manner = match step.is_product && runtime.is_on_host() {
                _ if step.read().chain(&step.outputs).any(is_hosted) => Manner::Launched,
                true => Manner::ReplayedWithoutSubnormals,
                false => Manner::Replayed,
            };
            match self.stretches.last_mut() {
                Some((steps, last)) if *last == manner => steps.end += 1,
                _ => self.stretches.push((place..place + 1, manner)),
            }
        }
    }

    fn lay_out(&mut self, runtime: &Runtime, buffers: &[Buffer]) -> Result<()> {
        let (mut lives, end) = (vec![None; buffers.len()], self.steps.len() + 1);
        for (place, step) in self.steps.iter().enumerate() {
            for region in step.read().chain(&step.outputs) {
                lives[region.buffer].get_or_insert(place..place).end = place + 1;
            }
        }
        let (mut blocks, mut residents) = (Vec::new(), Vec::new());
        for (index, (buffer, life)) in buffers.iter().zip(lives).enumerate() {
            let Some(mut steps) = life else { continue };
            match buffer.origin {
                Origin::Given(number) => {
                    self.inputs.push((number, index, buffer.dtype));
                    steps.start = 0;
                }
                Origin::Exported => steps.end = end,
                Origin::Computed | Origin::Known { .. } => {}
            }
            if !runtime.is_on_host() || matches!(buffer.origin, Origin::Computed) {
                blocks.push(Block { steps, bytes: buffer.len * buffer.dtype.size() });
                residents.push(index);
            }
        }
        if runtime.is_on_host() {
            let hosted = self.inputs.iter().map(|input| input.1).chain(self.exports.iter().map(|it| it.1.buffer));
            hosted.enumerate().for_each(|(number, buffer)| self.homes[buffer] = Some(Home::Host(number)));
        }
        let page = runtime.device.largest_allocation().unwrap_or(usize::MAX) / ALIGNMENT * ALIGNMENT;
        let arena = Arena::plan(&blocks, Some(page))?;
        for ((buffer, block), offset) in residents.into_iter().zip(&blocks).zip(arena.offsets()) {
            let (page, byte) = (offset / page, offset % page);
            self.pages.resize(self.pages.len().max(page + 1), 0);
            self.pages[page] = self.pages[page].max(byte + block.bytes);
            self.homes[buffer] = Some(Home::Arena { page, byte });
        }
        Ok(())
    }
}

impl Planned {
    fn read(&self) -> impl Iterator<Item = &Region> {
        self.inputs.iter().filter_map(|input| match input {
            Operand::Weight(_) => None,
            Operand::Buffer(region) => Some(region),
        })
    }

    fn detail(&self) -> String {
        let descs = Vec::from_iter(self.plan.inputs().chain(self.plan.outputs()).map(|(_, desc)| desc));
        format!("{}: {}", self.plan.engine(), Vec::from_iter(descs.into_iter().map(TensorDesc::to_string)).join(", "))
    }
}

/// Compiles the kernels on all cores. A failure shows again, with its node, when the plan is used.
fn compile_together(plans: &[AnyPlan]) {
    let (next, cores) = (AtomicUsize::new(0), std::thread::available_parallelism().map_or(1, usize::from));
    let work = || {
        while let Some(plan) = plans.get(next.fetch_add(1, Ordering::Relaxed)) {
            drop(plan.prepare());
        }
    };
    std::thread::scope(|scope| {
        // Without a helper this thread does it all.
        (1..cores.min(plans.len() / 4)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
}
