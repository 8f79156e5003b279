//! The views of one run, sorted into slots and checked against the operation.

use crate::backend::{Arg, Call};
use crate::error::{Result, ensure, error};
use crate::memory::Region;
use crate::op::spec::{Operand, Role, Spec};
use crate::slots::Slots;
use crate::stream::Use;
use crate::view::Packing;
use crate::{Device, DeviceKind, View, ViewMut};

pub(crate) struct Operands<'a> {
    spec: &'a Spec,
    given: Slots<Option<Given<'a>>>,
}

#[derive(Clone, Copy)]
enum Given<'a> {
    Input(&'a View<'a>),
    Output(&'a ViewMut<'a>),
    Scalar(f64),
}

/// An argument of `run`.
///
/// A view or a number fills each of `slots`, so an output with two is read too. A pair fills one each. A slice fills
/// all the operation's inputs, outputs or scalars from `slots[0]` on.
pub(crate) trait Bind {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()>;
}

impl Bind for View<'_> {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        operands.fill(slots, Given::Input(self))
    }
}

impl Bind for ViewMut<'_> {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        operands.fill(slots, Given::Output(self))
    }
}

impl Bind for f64 {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        operands.fill(slots, Given::Scalar(*self))
    }
}

impl<T: Bind> Bind for Option<T> {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        self.as_ref().map_or(Ok(()), |view| view.bind(slots, operands))
    }
}

impl<T: Bind> Bind for (T, T) {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        self.0.bind(&slots[..1], operands)?;
        self.1.bind(&slots[1..], operands)
    }
}

impl Bind for [View<'_>] {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        operands.spread("inputs", self, operands.starting_at(slots[0], Operand::is_input))
    }
}

impl Bind for [ViewMut<'_>] {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        operands.spread("outputs", self, operands.starting_at(slots[0], Operand::is_output))
    }
}

impl Bind for [f64] {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        operands.spread("scalars", self, operands.starting_at(slots[0], Operand::is_scalar))
    }
}

impl<'a> Operands<'a> {
    #[inline]
    pub fn of(spec: &'a Spec) -> Self {
        Self { spec, given: Slots::default() }
    }

    /// Puts each of `items` in the matching one of `slots`.
    pub fn spread(
        &mut self,
        kind: &str,
        items: &'a [impl Bind],
        slots: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        let (given, taken) = (items.len(), slots.clone().count());
        ensure!(given == taken, "{} is given {given} {kind}, but takes {taken}", self.spec.name);
        items.iter().zip(slots).try_for_each(|(item, slot)| item.bind(&[slot], self))
    }

    fn starting_at(
        &self,
        first: usize,
        is_kind: fn(&Operand) -> bool,
    ) -> impl Iterator<Item = usize> + Clone + use<'a> {
        self.spec.present().filter(move |&(slot, operand)| slot >= first && is_kind(operand)).map(|(slot, _)| slot)
    }

    #[inline]
    fn fill(&mut self, slots: &[usize], given: Given<'a>) -> Result<()> {
        for &slot in slots {
            let what = || given.region().map_or("a scalar".into(), |region| region.desc.to_string());
            ensure!(self.spec.at(slot).is_some(), "an optional operand, {}, is given, but the plan has none", what());
            self.given[slot] = Some(given);
        }
        Ok(())
    }

    /// Puts the wanted operands in `call`. Each must be given, and must suit the operation.
    pub fn check(&self, is_wanted: impl Fn(&Operand) -> bool, device: &Device, call: &mut Call) -> Result<()> {
        for (slot, operand) in self.spec.present().filter(|(_, operand)| is_wanted(operand)) {
            match self.given[slot] {
                Some(given) => call.args[slot] = given.checked(operand, device)?,
                None => ensure!(false, "{} is missing, but the plan takes it", operand.name),
            }
        }
        Ok(())
    }

    pub fn uses(&self) -> impl Iterator<Item = Use<'a>> + Clone {
        self.given.iter().filter_map(|given| match (*given)? {
            Given::Input(view) => Some(view.region.owner.read()),
            Given::Output(view) => Some(view.region.owner.written()),
            Given::Scalar(_) => None,
        })
    }

    /// The packed form of the constants, if they were all packed together, each for the slot that it is in.
    pub fn packing(&self) -> Option<&'a Packing> {
        let mut each = self.spec.constants().map(|slot| match self.given[slot]? {
            Given::Input(view) => view.packing.filter(|packing| packing.slot == slot),
            Given::Output(_) | Given::Scalar(_) => None,
        });
        let first = each.next()??;
        each.all(|other| other.is_some_and(|other| other.allocation.address == first.allocation.address))
            .then_some(first)
    }
}

impl<'a> Given<'a> {
    fn region(self) -> Option<&'a Region<'a>> {
        match self {
            Self::Input(view) => Some(&view.region),
            Self::Output(view) => Some(&view.region),
            Self::Scalar(_) => None,
        }
    }

    #[inline]
    fn checked(self, operand: &Operand, device: &Device) -> Result<Arg> {
        let Operand { name, desc, role } = operand;
        let (region, alpha, beta) = match self {
            Self::Scalar(alpha) if operand.is_scalar() => return Ok(Arg { alpha, ..Arg::default() }),
            Self::Input(view) if operand.is_input() => (&view.region, view.scale, 0.0),
            Self::Output(view) if operand.is_output() => (&view.region, view.alpha, view.beta),
            // The input side of a run in place.
            Self::Output(view) if operand.is_input() => (&view.region, 1.0, 0.0),
            _ => return Err(error!(InvalidArgument, "{name} is given as the wrong kind of operand")),
        };
        ensure!(
            region.desc == *desc || region.desc.matches(desc),
            "{name} is {}, but the plan is for {desc}",
            region.desc
        );
        check_device(name, region, device)?;
        let is_plain = (alpha, beta) == (1.0, 0.0);
        match role {
            Role::Input | Role::Constant => {
                ensure!(is_plain, "{name} is scaled by {alpha}, but this operation cannot scale it")
            }
            Role::PlainOutput => ensure!(is_plain, "{name} has a blend, but this operation cannot blend it"),
            Role::ScalableInput | Role::Output | Role::Scalar => {}
        }
        Ok(Arg { address: region.address, alpha, beta })
    }
}

#[inline]
pub(super) fn check_device(name: &str, region: &Region<'_>, device: &Device) -> Result<()> {
    let plan = || device.name();
    match region.device() {
        Some(other) => ensure!(other == device, "{name} is on {}, but the plan is for {}", other.name(), plan()),
        None => ensure!(device.kind() == DeviceKind::Cpu, "{name} is a host slice, but the plan is for {}", plan()),
    }
    Ok(())
}
