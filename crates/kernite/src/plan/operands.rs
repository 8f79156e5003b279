//! The views of one run, sorted into slots and checked against the operation.

use super::Packing;
use crate::backend::{Arg, Call, MAX_SLOTS};
use crate::error::{Result, ensure, error};
use crate::memory::{Owner, Region};
use crate::op::spec::{Operand, Role, Spec};
use crate::{Device, DeviceKind, View, ViewMut};

#[derive(Default)]
pub(crate) struct Operands<'a>([Option<Given<'a>>; MAX_SLOTS]);

#[derive(Clone, Copy)]
enum Given<'a> {
    Input(&'a View<'a>),
    Output(&'a ViewMut<'a>),
}

/// An argument of `run` that fills the slot, or the pair of slots, `S`.
pub(crate) trait Bind<S> {
    fn bind<'a>(&'a self, slot: S, operands: &mut Operands<'a>);
}

impl Bind<usize> for View<'_> {
    fn bind<'a>(&'a self, slot: usize, operands: &mut Operands<'a>) {
        operands.0[slot] = Some(Given::Input(self));
    }
}

impl Bind<usize> for ViewMut<'_> {
    fn bind<'a>(&'a self, slot: usize, operands: &mut Operands<'a>) {
        operands.0[slot] = Some(Given::Output(self));
    }
}

impl<S, T: Bind<S>> Bind<S> for Option<T> {
    fn bind<'a>(&'a self, slot: S, operands: &mut Operands<'a>) {
        if let Some(view) = self {
            view.bind(slot, operands);
        }
    }
}

impl<T: Bind<usize>> Bind<(usize, usize)> for (T, T) {
    fn bind<'a>(&'a self, (first, second): (usize, usize), operands: &mut Operands<'a>) {
        self.0.bind(first, operands);
        self.1.bind(second, operands);
    }
}

impl<'a> Operands<'a> {
    pub fn checked(&self, spec: &Spec, device: &Device) -> Result<Call> {
        let mut call = Call::default();
        for (slot, given) in self.0.iter().enumerate() {
            match (given, &spec.operands[slot]) {
                (Some(given), Some(operand)) => call.args[slot] = given.checked(operand, device)?,
                (None, Some(Operand { name, .. })) => ensure!(false, "{name} is missing, but the plan takes it"),
                (Some(given), None) => {
                    ensure!(false, "an optional operand, {}, is given, but the plan has none", given.region().desc)
                }
                (None, None) => {}
            }
        }
        Ok(call)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner<'a>> {
        self.0.into_iter().flatten().map(|given| given.region().owner)
    }

    pub fn packing(&self) -> Option<&'a Packing> {
        match self.0[crate::op::conv::slot::W]? {
            Given::Input(view) => view.packing,
            Given::Output(_) => None,
        }
    }
}

impl<'a> Given<'a> {
    fn region(self) -> &'a Region<'a> {
        match self {
            Self::Input(view) => &view.region,
            Self::Output(view) => &view.region,
        }
    }

    fn checked(self, operand: &Operand, device: &Device) -> Result<Arg> {
        let (Operand { name, desc, role }, region) = (operand, self.region());
        ensure!(
            region.desc == *desc || region.desc.matches(desc),
            "{name} is {}, but the plan is for {desc}",
            region.desc
        );
        check_device(name, region, device)?;
        let (alpha, beta) = match self {
            Self::Input(view) => (view.scale, 0.0),
            Self::Output(view) if operand.is_output() => (view.alpha, view.beta),
            // The input side of a run in place.
            Self::Output(_) => (1.0, 0.0),
        };
        let is_plain = (alpha, beta) == (1.0, 0.0);
        ensure!(is_plain || *role != Role::Input, "{name} is scaled by {alpha}, but this operation cannot scale it");
        ensure!(is_plain || *role != Role::PlainOutput, "{name} has a blend, but this operation cannot blend it");
        Ok(Arg { address: region.address, alpha, beta })
    }
}

pub(super) fn checked_input(view: View<'_>, spec: &Spec, slot: usize, device: &Device) -> Result<Arg> {
    let operand =
        spec.operands[slot].as_ref().ok_or_else(|| error!(InvalidArgument, "the plan has no such operand"))?;
    Given::Input(&view).checked(operand, device)
}

pub(super) fn check_device(name: &str, region: &Region<'_>, device: &Device) -> Result<()> {
    let plan = device.name();
    match region.device() {
        Some(other) => ensure!(other == device, "{name} is on {}, but the plan is for {plan}", other.name()),
        None => ensure!(device.kind() == DeviceKind::Cpu, "{name} is a host slice, but the plan is for {plan}"),
    }
    Ok(())
}
