//! Matching the names of stored weights to a model's parameters.

use std::borrow::Cow;
use std::collections::HashSet;

use super::Model;
use crate::Weights;
use crate::error::{Result, error};
use crate::weights::BATCH_COUNT;

/// What wrappers put in the names of a `state_dict`: `DataParallel`, `DistributedDataParallel` and `AveragedModel`;
/// `torch.compile`; FSDP; activation checkpointing; Opacus; and Lightning's modules, as a checkpoint of a run does too.
const WRAPPERS: [&str; 7] = [
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_module",
    "_forward_module",
    "model",
];

impl Model {
    /// The weights under its own names. One array too few or too many is an error, since those are another model's.
    pub(crate) fn adopt<'a>(&self, mut weights: Cow<'a, Weights>) -> Result<Cow<'a, Weights>> {
        let own = self.array_names();
        let is_spare = |name: &str| !own.contains(name) && !name.ends_with(BATCH_COUNT);
        if weights.iter().any(|(name, _)| is_spare(name)) {
            let copy = match weights {
                Cow::Borrowed(weights) => weights.try_clone()?,
                Cow::Owned(weights) => weights,
            };
            weights = Cow::Owned(self.unwrapped(copy));
        }
        self.graph
            .parameters()
            .try_for_each(|parameter| weights.values(&parameter.name, &parameter.sizes).map(drop))?;
        if let Some((name, _)) = weights.iter().find(|(name, _)| is_spare(name)) {
            return Err(error!(Model, "the weights have {name}, but no layer of the model does"));
        }
        Ok(weights)
    }

    /// The weights without what wrappers have added. A layer of its own may be named as a wrapper is.
    pub(super) fn unwrapped(&self, mut weights: Weights) -> Weights {
        let own = self.array_names();
        let own_name = |name: &str| {
            let mut parts: Vec<_> = name.split('.').collect();
            while !own.contains(&parts.join(".")) {
                parts.remove(parts.iter().position(|part| WRAPPERS.contains(part))?);
            }
            Some(parts.join("."))
        };
        let strangers: Vec<_> = weights.0.extract_if(.., |name, _| !own.contains(name)).collect();
        for (name, array) in strangers {
            // `AveragedModel`'s count, and the optimiser's state in a checkpoint.
            if name != "n_averaged" && !name.starts_with("optimizer.") {
                weights.insert(&own_name(&name).filter(|name| weights.get(name).is_none()).unwrap_or(name), array);
            }
        }
        weights
    }

    fn array_names(&self) -> HashSet<String> {
        let counts = self.graph.nodes.iter().map(|node| format!("{}.{BATCH_COUNT}", node.name));
        self.graph.parameters().map(|parameter| parameter.name.clone()).chain(counts).collect()
    }
}
