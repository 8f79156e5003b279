//! Constant operands, put into an engine's form ahead of the runs.

use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::{Core, Operands};
use crate::backend::{Address, Arg, Call, PlannedKernel, Proposal};
use crate::error::{Result, ensure, error};
use crate::memory::{Allocation, Owner};
use crate::op::spec::Operand;
use crate::stream::{Phases, Scratch, Step, Use};
use crate::view::Packing;
use crate::{DeviceKind, Tensor, View};

/// A filter, or other constant weights, together with the form of it that one plan's engine computes with.
#[derive(Debug)]
pub struct PackedFilter {
    filter: Tensor,
    packing: Option<Packing>,
}

impl PackedFilter {
    /// The filter, to pass to `run`. The plan that packed it, and its clones, use the packed form; others do without.
    pub fn view(&self) -> View<'_> {
        View { packing: self.packing.as_ref(), ..self.filter.view() }
    }

    /// The filter as it was given.
    pub fn into_tensor(self) -> Tensor {
        self.filter
    }
}

/// An operation's constants, for all plans of one [form](crate::AnyPlan::packed_form).
///
/// Unlike a [`PackedFilter`], it lets the original tensors go where no engine will read them.
pub struct PackedConstants {
    form: u128,
    allocation: Arc<Allocation>,
    /// Each with its slot.
    originals: Vec<(usize, Tensor)>,
}

impl PackedConstants {
    pub(super) fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    /// Whether the originals are gone. The engine is then a CPU's, which takes operands of any alignment.
    pub(super) fn stands_alone(&self) -> bool {
        self.originals.is_empty()
    }

    pub(super) fn originals(&self) -> impl Iterator<Item = Use<'_>> + Clone {
        self.originals.iter().map(|(_, tensor)| tensor.view().region.owner.read())
    }

    /// Gives `call` its constant operands, if they suit the plan.
    pub(super) fn place(&self, plan: &Core, call: &mut Call) -> Result<()> {
        ensure!(plan.packed_form() == Some(self.form), "the constants are packed in another form than {plan:?} takes");
        for slot in plan.spec.constants() {
            let original = self.originals.iter().find(|(own, _)| *own == slot);
            let address = original.map_or_else(Address::default, |(_, tensor)| tensor.view().region.address);
            call.args[slot] = Arg { address, alpha: 1.0, beta: 0.0 };
        }
        Ok(())
    }
}

impl fmt::Debug for PackedConstants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedConstants({} bytes)", self.allocation.bytes)
    }
}

impl Core {
    /// The engine's proposal, if it packs anything.
    fn packer(&self) -> Option<&Proposal> {
        self.choice().map(|choice| &choice.proposal).filter(|proposal| proposal.packed > 0)
    }

    pub(super) fn packed_form(&self) -> Option<u128> {
        *self.packed_form.get_or_init(|| {
            let Proposal { kernel, packed, .. } = self.packer()?;
            let own = kernel.packed_form().unwrap_or_else(|| format!("{self:?} {} {:?}", self.spec, self.options));
            let constants = Vec::from_iter(self.spec.constants().map(|slot| (slot, self.spec.desc(slot))));
            let device = Arc::as_ptr(self.device.backend()).addr();
            Some(xxh3_128(format!("{own} of {constants:?} in {packed} bytes on {device}").as_bytes()))
        })
    }

    /// Packs the constant operands, which are `tensors` in the order of `slots`.
    pub(super) fn pack(&self, slots: impl Slots, tensors: Vec<Tensor>) -> Result<Vec<PackedFilter>> {
        let packed = self.packed(slots.clone(), &tensors)?;
        let packing = |slot| packed.clone().map(|(kernel, allocation)| Packing { kernel, allocation, slot });
        let each = tensors.into_iter().zip(slots);
        Ok(each.map(|(filter, slot)| PackedFilter { filter, packing: packing(slot) }).collect())
    }

    pub(super) fn pack_shared(&self, slots: impl Slots, tensors: Vec<Tensor>) -> Result<PackedConstants> {
        let packed = self.packed(slots.clone(), &tensors)?.zip(self.packed_form());
        let ((kernel, allocation), form) = packed.ok_or_else(|| error!(InvalidArgument, "{self:?} packs nothing"))?;
        let stands_alone = self.device.kind() == DeviceKind::Cpu && kernel.packed_form().is_some();
        let originals = if stands_alone { Vec::new() } else { slots.zip(tensors).collect() };
        Ok(PackedConstants { form, allocation, originals })
    }

    fn packed(&self, slots: impl Slots, tensors: &[Tensor]) -> Result<Option<Packed>> {
        let (views, mut operands) = (Vec::from_iter(tensors.iter().map(Tensor::view)), Operands::of(&self.spec));
        operands.spread("constants", &views, slots)?;
        let mut call = Call::default();
        operands.check(Operand::is_constant, &self.device, &mut call)?;
        let Some(Proposal { kernel, packed: bytes, .. }) = self.packer() else { return Ok(None) };
        kernel.prepare(&call)?;
        let allocation = Allocation::lasting(self.device.stream(), *bytes)?;
        call.packed = allocation.address;
        let (stream, step) = (self.device.stream(), Step { kernel, phases: Phases::Pack, scratch: Scratch::default() });
        let uses = operands.uses().chain([Owner::Tensor(&self.device, &allocation).written()]);
        // SAFETY: the constants match the problem, and the allocation has the size that the engine asked for.
        unsafe { stream.submit(step, &mut call, uses)? };
        stream.synchronize()?;
        Ok(Some((kernel.clone(), allocation)))
    }
}

/// The kernel that packed, and what it made.
type Packed = (Arc<dyn PlannedKernel>, Arc<Allocation>);

/// The slots of the constant operands, in the caller's order.
pub(super) trait Slots: Iterator<Item = usize> + Clone {}

impl<T: Iterator<Item = usize> + Clone> Slots for T {}
