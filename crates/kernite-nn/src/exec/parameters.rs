//! A model's parameters on a device, in a few flat buffers so that an optimiser step is one launch for each.

use std::collections::HashMap;

use kernite::{DType, Device};

use super::Slot;
use crate::layer::{Parameter, Role};
use crate::model::Graph;
use crate::weights::transposed;
use crate::{Array, Optimizer, Precision, Result, Weights, room};

/// Each parameter starts on a multiple of this many elements. The gaps hold zeros, which no optimiser moves.
const ALIGNMENT: usize = 64;

/// What the parameters of a group have in common.
#[derive(Clone, Copy, PartialEq)]
struct Key {
    training: Option<(Option<Optimizer>, f64)>,
    /// The type that layers read them in, and write their gradients in.
    dtype: DType,
}

pub(crate) struct Group {
    /// Its layers' own optimiser and their rate factor, unless it is frozen.
    pub training: Option<(Option<Optimizer>, f64)>,
    pub master: Slot,
    /// The weights at the activations' precision, if that is lower.
    pub copy: Option<Slot>,
    pub gradient: Option<Slot>,
    members: Vec<(Parameter, usize)>,
}

pub(crate) struct Parameters {
    pub groups: Vec<Group>,
    /// The group and offset of each.
    places: HashMap<String, (usize, usize)>,
}

impl Parameters {
    pub fn new(device: &Device, graph: &Graph, precision: Precision, weights: &Weights) -> Result<Self> {
        let (mut sorted, mut places) = (Vec::<(Key, Vec<_>, usize)>::new(), HashMap::new());
        for node in &graph.nodes {
            for parameter in &node.parameters {
                let training = (node.tuning.optimizer, node.tuning.rate_factor.unwrap_or(1.0));
                let key = Key {
                    training: (node.learns() && parameter.role != Role::Statistic).then_some(training),
                    dtype: match parameter.role {
                        Role::Operand { .. } => precision.dtype(),
                        Role::Exact | Role::Statistic => precision.dtype().accumulator(),
                    },
                };
                let index = sorted.iter().position(|(known, ..)| *known == key).unwrap_or_else(|| {
                    sorted.push((key, Vec::new(), 0));
                    sorted.len() - 1
                });
                let (_, members, len) = &mut sorted[index];
                members.push((parameter.clone(), *len));
                places.insert(parameter.name.clone(), (index, *len));
                *len += parameter.len().next_multiple_of(ALIGNMENT);
            }
        }
        let allocate = |(Key { training, dtype }, members, len)| {
            let flat = |dtype| Slot::zeros(device, dtype, &[len]);
            let copy = (dtype != dtype.accumulator()).then(|| flat(dtype)).transpose()?;
            let gradient = training.map(|_| flat(dtype)).transpose()?;
            Ok(Group { training, master: flat(dtype.accumulator())?, copy, gradient, members })
        };
        let parameters = Self { groups: sorted.into_iter().map(allocate).collect::<Result<_>>()?, places };
        parameters.set(weights)?;
        Ok(parameters)
    }

    /// What a layer reads. Its sizes are PyTorch's, but its memory is in the device's order.
    pub fn value(&self, parameter: &Parameter) -> Result<Slot> {
        let (group, offset) = self.places[&parameter.name];
        let Group { master, copy, .. } = &self.groups[group];
        copy.as_ref().unwrap_or(master).part(offset, &parameter.sizes)
    }

    /// Where a layer writes the gradient, unless the parameter is frozen.
    pub fn gradient(&self, parameter: &Parameter) -> Result<Option<Slot>> {
        let (group, offset) = self.places[&parameter.name];
        self.groups[group].gradient.as_ref().map(|gradient| gradient.part(offset, &parameter.sizes)).transpose()
    }

    pub fn set(&self, weights: &Weights) -> Result<()> {
        self.groups.iter().try_for_each(|group| {
            group.import(weights, &group.master)?;
            group.copy.as_ref().map_or(Ok(()), |copy| copy.blend(&group.master, 1.0, 0.0))
        })
    }

    /// The arrays in the buffer that `pick` chooses from each group.
    pub fn export(&self, pick: impl Fn(&Group) -> Option<&Slot>) -> Result<Weights> {
        let mut weights = Weights::default();
        for group in &self.groups {
            pick(group).map_or(Ok(()), |source| group.export(source, &mut weights))?;
        }
        Ok(weights)
    }
}

impl Group {
    /// Fills `target`, a buffer laid out as this group, from arrays in PyTorch's layouts.
    pub fn import(&self, weights: &Weights, target: &Slot) -> Result<()> {
        self.require_room(target)?;
        let mut flat = vec![0.0; self.master.desc.len()];
        for (parameter, offset) in &self.members {
            let (channels, pixels) = parameter.block();
            let values = transposed(weights.values(&parameter.name, &parameter.sizes)?, channels, pixels);
            flat[*offset..][..values.len()].copy_from_slice(&values);
        }
        target.upload(&flat)
    }

    /// The reverse of [`import`](Self::import).
    pub fn export(&self, source: &Slot, weights: &mut Weights) -> Result<()> {
        self.require_room(source)?;
        let flat = source.download()?;
        for (parameter, offset) in &self.members {
            let (channels, pixels) = parameter.block();
            let values = transposed(&flat[*offset..][..parameter.len()], pixels, channels);
            weights.insert(&parameter.name, Array::new(&parameter.sizes, values.into())?);
        }
        Ok(())
    }

    /// For the buffer in the device's order, and for its arrays or its values in their own type.
    fn require_room(&self, buffer: &Slot) -> Result<()> {
        room::require(self.master.desc.len() * (4 + buffer.desc.dtype().size().max(4)), "a copy of the weights")
    }
}
