//! A planned program, and running it. A run neither allocates nor hashes, and never waits for the device.

use std::sync::Arc;

use kernite::{AnyPlan, DType, View, ViewMut};
use smallvec::SmallVec;

use super::pack::VariantPack;
use super::program::{ALIGNMENT, Binding, Place, Program, Step};
use crate::ffi::Data;
use crate::handle::Handle;
use crate::operands::{Operand, Workspace};
use crate::status::{Result, require};

pub struct Executable {
    pub program: Arc<Program>,
    /// One for each step.
    pub plans: Vec<AnyPlan>,
    /// The bytes that the caller brings.
    pub workspace: usize,
}

/// The caller's memory for one run.
struct Memory<'a> {
    pack: &'a VariantPack,
    temporaries: Data,
}

impl Memory<'_> {
    #[inline]
    fn address(&self, place: Place) -> Result<Data> {
        Ok(match place {
            Place::Tensor(id) => self.pack.pointer(id)?,
            Place::Temporary(offset) => self.temporaries.plus(offset),
            Place::Spared { tensor, output, copy } => match self.pack.pointer(tensor)? {
                data if data == self.pack.pointer(output)? => self.temporaries.plus(copy),
                data => data,
            },
        })
    }

    #[inline]
    fn operand(&self, &Binding { place, desc }: &Binding) -> Result<Operand> {
        Ok(Operand { name: "a tensor", desc, data: self.address(place)? })
    }

    fn check(&self, Binding { place, desc }: &Binding) -> Result {
        let (Place::Tensor(id) | Place::Spared { tensor: id, .. }) = *place else { return Ok(()) };
        let pointer = self.pack.pointer(id)?.pointer();
        require!(!pointer.is_null() || desc.is_empty(), "the pointer of tensor {id} is null");
        let is_aligned = pointer.addr().is_multiple_of(desc.dtype().size());
        require!(is_aligned, "the pointer of tensor {id} is not aligned to one {}", desc.dtype());
        Ok(())
    }

    fn bits(&self, id: i64, dtype: DType) -> Result<i64> {
        let data = self.pack.pointer(id)?;
        require!(!data.is_null(), "the pointer of tensor {id} is null");
        // SAFETY: the pointer of a tensor that is passed by value is to one element in host memory.
        Ok(unsafe { data.bits(dtype) })
    }
}

impl Executable {
    /// Outputs are not compared with inputs, since NVIDIA's frontend warms a plan up with one buffer for all.
    pub fn run(&self, handle: &Handle, pack: &VariantPack) -> Result {
        let program = &*self.program;
        Workspace { data: pack.workspace, bytes: self.workspace }.require("the workspace", self.workspace)?;
        let reserved = program.reserved();
        let temporaries = if reserved > 0 { pack.workspace.aligned_up(ALIGNMENT) } else { pack.workspace };
        let (memory, rest) = (Memory { pack, temporaries }, pack.workspace.plus(reserved));
        self.check(&memory)?;
        for (step, plan) in program.steps.iter().zip(&self.plans) {
            if let Place::Spared { tensor, output, .. } = step.outputs[0].place
                && pack.pointer(tensor)? != pack.pointer(output)?
            {
                continue;
            }
            run_step(handle, step, plan, &memory, Workspace { data: rest, bytes: self.workspace - reserved })?;
        }
        Ok(())
    }

    /// Finds every fault of the pack before anything is written.
    fn check(&self, memory: &Memory<'_>) -> Result {
        let bits = |id, dtype| memory.bits(id, dtype);
        for step in &self.program.steps {
            step.inputs.iter().chain(&step.outputs).try_for_each(|binding| memory.check(binding))?;
            step.scalars.iter().try_for_each(|number| number.value(&bits).map(drop))?;
        }
        for expectation in &self.program.expectations {
            let (what, value, range) = (expectation.what, expectation.number.value(&bits)?, &expectation.range);
            require!(NOT_SUPPORTED: range.contains(&value), "{what} is {value}; expected {range:?}");
        }
        Ok(())
    }
}

fn run_step(handle: &Handle, step: &Step, plan: &AnyPlan, memory: &Memory<'_>, workspace: Workspace) -> Result {
    handle.run(|io| {
        let mut inputs = SmallVec::<[View<'_>; 16]>::new();
        let mut outputs = SmallVec::<[ViewMut<'_>; 4]>::new();
        let mut scalars = SmallVec::<[f64; 8]>::new();
        for input in &step.inputs {
            inputs.push(io.input(&memory.operand(input)?)?);
        }
        for output in &step.outputs {
            outputs.push(io.output_over(&memory.operand(output)?, step.blend, &[])?);
        }
        for number in &step.scalars {
            scalars.push(number.value(&|id, dtype| memory.bits(id, dtype))?);
        }
        // An engine for unaligned operands may want more than this one, so it gets all that there is.
        Ok(plan.run_with(io.launch_in(workspace, workspace.bytes)?, &inputs, &mut outputs, &scalars)?)
    })
}
