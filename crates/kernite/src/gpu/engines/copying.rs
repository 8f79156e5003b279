//! Copies between layouts, as steps of other engines.

use super::shortlist::wrapped;
use super::{Bid, Context, best};
use crate::gpu::launch::{Base, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::map::{self, MapProblem};
use crate::op::{Problem, conv};
use crate::{DType, TensorDesc};

/// A recipe that copies between two layouts, from the slot `map::slot::A` to `map::slot::OUT`.
pub(super) fn copy(
    dtype: DType,
    sizes: &[usize],
    from: &[usize],
    to: &[usize],
    context: Context<'_>,
) -> Result<Recipe, String> {
    let desc = |strides| TensorDesc::strided(dtype, sizes, strides).map_err(|error| error.to_string());
    best(&Problem::Map(MapProblem::copy(&desc(from)?, &desc(to)?)), context)
}

pub(super) fn copy_slots(from: impl Into<Place>, to: impl Into<Place>) -> [Binding; 2] {
    [Binding::plain(map::slot::A, from), Binding::plain(map::slot::OUT, to)]
}

/// A recipe that writes `elements` zeros to the slot `map::slot::OUT`.
pub(super) fn zeros(dtype: DType, elements: usize, context: Context<'_>) -> Result<Recipe, String> {
    let out = TensorDesc::new(dtype, &[elements]).map_err(|error| error.to_string())?;
    best(&Problem::Map(MapProblem::zeros(&out)), context)
}

/// Copies that stand in for an engine's inputs.
#[derive(Clone, Default)]
pub(super) struct Staging {
    pub recipe: Recipe,
    pub bindings: Vec<Binding>,
}

impl Staging {
    /// Copies what starts at `from`, in an operand, between two sets of strides, into `elements` of scratch.
    ///
    /// The copy of a filter, or of a product's right operand, is packing.
    pub fn add(
        &mut self,
        from: impl Into<Place>,
        dtype: DType,
        sizes: &[usize],
        strides: [&[usize]; 2],
        elements: usize,
        context: Context<'_>,
    ) -> Result<(), String> {
        let from: Place = from.into();
        let Base::Operand(slot) = from.base else { unreachable!("only operands are staged") };
        let context = Context { aligned: context.aligned && from.bytes.is_multiple_of(16), ..context };
        let (copying, bytes) = (copy(dtype, sizes, strides[0], strides[1], context)?, elements * dtype.size());
        let place = if slot == conv::slot::W { self.recipe.packed(bytes) } else { self.recipe.workspace(bytes) };
        let append = if slot == conv::slot::W { Recipe::append_to_pack } else { Recipe::append };
        append(&mut self.recipe, copying, &copy_slots(from, place));
        self.bindings.push(Binding::plain(slot, place));
        Ok(())
    }

    /// The quickest of the bids for the copies, each after the copying.
    pub fn before(&self, name: &str, inner: Vec<Bid>) -> Vec<Bid> {
        wrapped(name, inner, |product| {
            let mut recipe = self.recipe.clone();
            recipe.append(product, &self.bindings);
            recipe
        })
    }
}
