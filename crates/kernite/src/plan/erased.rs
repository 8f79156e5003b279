//! A plan of any operation, for callers that hold many.

use std::fmt;
use std::sync::Arc;

use super::{Bind, Core, Launch, Operands, PackedConstants, PackedFilter, Plan};
use crate::backend::Call;
use crate::op::spec::Operand;
use crate::{Device, Result, Tensor, TensorDesc, View, ViewMut};

/// A [`Plan`] without its operation's type, made with `into`. It runs on tables of operands.
///
/// Inputs, outputs and scalars each come in the order of the typed `run`, less the optional ones that the plan lacks.
///
/// ```
/// use kernite::op::{Binary, BinaryFn, Fill};
/// use kernite::{AnyPlan, DType, Device, Tensor, TensorDesc};
///
/// let (device, pair) = (Device::open("auto")?, TensorDesc::new(DType::F32, &[2])?);
/// let steps: [(AnyPlan, &[usize]); 2] = [
///     (device.plan(&Fill::new(&pair, 3.0)?)?.into(), &[]),
///     (device.plan(&Binary::new(BinaryFn::Add, &pair, &pair, &pair)?)?.into(), &[0, 0]),
/// ];
/// let mut values: Vec<Tensor> = Vec::new();
/// for (plan, inputs) in &steps {
///     let inputs: Vec<_> = inputs.iter().map(|&index| values[index].view()).collect();
///     let mut output = Tensor::zeros(&device, &pair)?;
///     plan.run(&inputs, &mut [output.view_mut()], &[])?;
///     values.push(output);
/// }
/// assert_eq!(values[1].to_vec::<f32>()?, [6.0, 6.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone)]
pub struct AnyPlan {
    core: Arc<Core>,
    /// The slots that the caller fills, in order.
    order: Arc<[usize]>,
    /// The slot of an input, and that of the output that is read in its place.
    in_place: Option<[usize; 2]>,
}

impl AnyPlan {
    /// `arguments` has the slots of each argument of a typed `run`. The operands that it leaves out follow by slot.
    pub(crate) fn new<O>(Plan { core, .. }: Plan<O>, arguments: &[&[usize]], is_in_place: bool) -> Self {
        let in_place = arguments.iter().filter(|_| is_in_place).find_map(|&slots| <[usize; 2]>::try_from(slots).ok());
        let mut order = Vec::from_iter(core.spec.present().map(|(slot, _)| slot));
        order.retain(|&slot| in_place.is_none_or(|[input, _]| slot != input));
        let listed = arguments.concat();
        order.sort_by_key(|slot| listed.iter().position(|listed| listed == slot).unwrap_or(usize::MAX));
        Self { core, order: order.into(), in_place }
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.core.device
    }

    /// See [`Plan::engine`].
    pub fn engine(&self) -> &str {
        self.core.engine()
    }

    /// See [`Plan::workspace_size`].
    pub fn workspace_size(&self) -> usize {
        self.core.workspace_size()
    }

    /// The name and the descriptor of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &TensorDesc)> {
        self.operands(Operand::is_input).map(|(_, operand)| (&*operand.name, &operand.desc))
    }

    /// The name and the descriptor of each output.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &TensorDesc)> {
        self.operands(Operand::is_output).map(|(_, operand)| (&*operand.name, &operand.desc))
    }

    /// The name of each number that a run takes.
    pub fn scalars(&self) -> impl Iterator<Item = &str> {
        self.operands(Operand::is_scalar).map(|(_, operand)| &*operand.name)
    }

    /// The positions among the inputs of those that [`pack`](Self::pack) takes.
    pub fn constants(&self) -> impl Iterator<Item = usize> {
        let inputs = self.operands(Operand::is_input).enumerate();
        inputs.filter(|(_, (_, operand))| operand.is_constant()).map(|(position, _)| position)
    }

    /// Puts all the [`constants`](Self::constants) into this plan's form, once, so that runs need not.
    pub fn pack(&self, constants: Vec<Tensor>) -> Result<Vec<PackedFilter>> {
        self.core.pack(self.slots(Operand::is_constant), constants)
    }

    /// Names the form that this plan's engine puts its constants in, if it has one. On a GPU it compiles the kernels.
    ///
    /// Plans for other batch and image sizes often have the same form, and can then share [`PackedConstants`]. The
    /// number means nothing outside this process.
    pub fn packed_form(&self) -> Option<u128> {
        self.core.packed_form()
    }

    /// As [`pack`](Self::pack), for every plan of this [form](Self::packed_form). A plan must have one.
    pub fn pack_shared(&self, constants: Vec<Tensor>) -> Result<PackedConstants> {
        self.core.pack_shared(self.slots(Operand::is_constant), constants)
    }

    /// Compiles its kernels now, so that the first run need not. Threads can prepare several plans at once.
    pub fn prepare(&self) -> Result<()> {
        self.core.choice().map_or(Ok(()), |choice| choice.proposal.kernel.prepare(&Call::default()))
    }

    /// Runs on the device's default stream.
    pub fn run(&self, inputs: &[View<'_>], outputs: &mut [ViewMut<'_>], scalars: &[f64]) -> Result<()> {
        self.run_with(Launch::on(self.device().stream()), inputs, outputs, scalars)
    }

    /// As `run`, on a chosen stream or with the caller's workspace.
    pub fn run_with(
        &self,
        launch: Launch<'_>,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        scalars: &[f64],
    ) -> Result<()> {
        self.run_packed(launch, None, inputs, outputs, scalars)
    }

    /// As `run_with`. If there are `constants`, `inputs` leaves them out.
    pub fn run_packed(
        &self,
        launch: Launch<'_>,
        constants: Option<&PackedConstants>,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        scalars: &[f64],
    ) -> Result<()> {
        let mut operands = Operands::of(&self.core.spec);
        let given = self.operands(Operand::is_input).filter(|(_, one)| constants.is_none() || !one.is_constant());
        operands.spread("inputs", inputs, given.map(|(slot, _)| slot))?;
        operands.spread("outputs", outputs, self.slots(Operand::is_output))?;
        operands.spread("scalars", scalars, self.slots(Operand::is_scalar))?;
        if let Some([input, output]) = self.in_place {
            let position = self.slots(Operand::is_output).position(|slot| slot == output);
            position.map_or(Ok(()), |position| outputs[position].bind(&[input], &mut operands))?;
        }
        self.core.launch(launch, &operands, constants)
    }

    fn operands(&self, is_kind: fn(&Operand) -> bool) -> impl Iterator<Item = (usize, &Operand)> + Clone {
        self.order.iter().filter_map(move |&slot| Some((slot, self.core.spec.at(slot).filter(|one| is_kind(one))?)))
    }

    fn slots(&self, is_kind: fn(&Operand) -> bool) -> impl Iterator<Item = usize> + Clone {
        self.operands(is_kind).map(|(slot, _)| slot)
    }
}

impl fmt::Debug for AnyPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
