//! The one copy of each weight on the device.

#![allow(unsafe_code)]

use std::sync::Arc;

use kernite::{AnyPlan, DType, PackedConstants, Tensor};
use rustc_hash::FxHashMap;

use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, error};
use crate::memory;
use crate::region::Region;
use crate::runtime::Runtime;
use crate::step::{Buffer, Origin};

/// The most packed forms of one weight that outlive the programs that use them.
const KEPT_FORMS: usize = 4;

/// A lasting array, by its address and length, as it is stored.
type Identity = (usize, usize, ElementType, DType);

/// Packed forms by their names, oldest first.
type Forms = Vec<(u128, Arc<PackedConstants>)>;

#[derive(Default)]
pub(crate) struct Weights {
    whole: FxHashMap<Identity, Arc<Tensor>>,
    /// By the arrays, and the offsets in them.
    packed: FxHashMap<Vec<(Identity, usize)>, Forms>,
}

/// Gives one program the tensors for its known buffers.
pub(super) struct Uploader<'a> {
    runtime: &'a Runtime,
    weights: &'a mut Weights,
    buffers: &'a [Buffer],
    /// Those that do not last, by their buffers.
    own: FxHashMap<usize, Arc<Tensor>>,
}

impl<'a> Uploader<'a> {
    pub fn new(runtime: &'a Runtime, weights: &'a mut Weights, buffers: &'a [Buffer]) -> Self {
        Self { runtime, weights, buffers, own: FxHashMap::default() }
    }

    /// The array of a known buffer, and its identity if it lasts.
    fn source(&self, region: &Region) -> Result<(&'a Array, Option<Identity>)> {
        let Buffer { origin: Origin::Known { array, is_lasting }, dtype, .. } = &self.buffers[region.buffer] else {
            return Err(error!("a weight is not known"));
        };
        Ok((array, is_lasting.then(|| (array.as_bytes().as_ptr().addr(), array.len(), array.element_type(), *dtype))))
    }

    fn upload(&self, array: &Array, dtype: DType) -> Result<Tensor> {
        let (Runtime { device, files, plans, .. }, own) = (self.runtime, array.element_type());
        // The device narrows far faster than a loop here would.
        let first = if own.is_float() && dtype.size() < own.size() { own.stored() } else { dtype };
        let mut tensor = memory::upload(&array.reshaped(&[array.len()])?, first, device, device.stream())?;
        files.release(array.as_bytes());
        if first != dtype {
            let mut narrow = Tensor::unfilled(device, &tensor.desc().with_dtype(dtype), None)?;
            memory::copy(tensor.view(), narrow.view_mut(), (device, plans), device.stream())?;
            tensor = narrow;
        }
        device.stream().synchronize()?;
        Ok(tensor)
    }

    /// A known region, or an empty one.
    pub fn tensor(&mut self, region: &Region) -> Result<Tensor> {
        if region.len() == 0 {
            return Ok(Tensor::zeros(&self.runtime.device, &region.desc)?);
        }
        let (array, identity) = self.source(region)?;
        let found = identity.map_or_else(|| self.own.get(&region.buffer), |it| self.weights.whole.get(&it)).cloned();
        let whole = found.map_or_else(|| self.upload(array, region.desc.dtype()).map(Arc::new), Ok)?;
        match identity {
            Some(identity) => self.weights.whole.insert(identity, whole.clone()),
            None => self.own.insert(region.buffer, whole.clone()),
        };
        part(&whole, region, region.offset)
    }

    /// The known `constants` of `plan` in its own form, if it has one.
    pub fn packed(&mut self, plan: &AnyPlan, constants: &[Region]) -> Result<Option<Arc<PackedConstants>>> {
        let Some(form) = plan.packed_form().filter(|_| !constants.is_empty()) else { return Ok(None) };
        let identity = |region: &Region| Some((self.source(region).ok()?.1?, region.offset));
        let key: Option<Vec<_>> = constants.iter().map(identity).collect();
        let forms = key.as_ref().and_then(|key| self.weights.packed.get(key));
        if let Some((_, packed)) = forms.and_then(|forms| forms.iter().find(|(known, _)| *known == form)) {
            return Ok(Some(packed.clone()));
        }
        let originals = constants.iter().map(|region| self.original(region)).collect::<Result<_>>()?;
        let packed = Arc::new(plan.pack_shared(originals)?);
        if let Some(forms) = key.map(|key| self.weights.packed.entry(key).or_default()) {
            forms.drain(..(forms.len() + 1).saturating_sub(KEPT_FORMS));
            forms.push((form, packed.clone()));
        }
        Ok(Some(packed))
    }

    /// A known region to pack from. The CPU's engines mostly let it go, so there it is a copy of its own.
    fn original(&mut self, region: &Region) -> Result<Tensor> {
        if !self.runtime.is_on_host() {
            return self.tensor(region);
        }
        let span = self.source(region)?.0.part(region.offset, &[region.desc.span()])?;
        part(&self.upload(&span, region.desc.dtype())?, region, 0)
    }
}

fn part(whole: &Tensor, region: &Region, offset: usize) -> Result<Tensor> {
    // SAFETY: nothing writes a weight once it is uploaded.
    Ok(unsafe { whole.alias(&region.desc, offset * region.desc.dtype().size())? })
}
