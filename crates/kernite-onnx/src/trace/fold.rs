//! Computing, while tracing, what depends on no input's values.

#![allow(unsafe_code)]

use std::collections::hash_map::Entry;

use kernite::{View, ViewMut};
use rustc_hash::FxHashMap;

use super::{Symbol, Tracer};
use crate::array::Array;
use crate::error::{Error, Result, ensure};
use crate::memory::{HostBlock, stored};
use crate::region::Region;
use crate::runtime::{Precision, locked};
use crate::step::{Origin, Planner};

/// The most elements in a list of sizes, axes or the like.
const MAX_LIST: usize = 1 << 20;

impl Tracer<'_> {
    /// The values of `x`. If a step has yet to compute them, the error makes the program end before this node.
    pub fn array(&mut self, x: Symbol) -> Result<Array> {
        if x.len() == 0 {
            return Array::from_reals(x.element, x.sizes(), std::iter::empty());
        }
        let Origin::Known { array, .. } = &self.buffers[x.region.buffer].origin else { return Err(Error::pending()) };
        if !x.desc().is_contiguous() {
            let copy = self.folded(|t| Ok(vec![t.contiguous(x)?]))?[0];
            return self.array(copy);
        }
        array.part(x.region.offset, x.sizes())?.converted(x.element)
    }

    /// As [`array`](Self::array), for a list of integers.
    pub fn ints(&mut self, x: Symbol) -> Result<Vec<i64>> {
        self.list(x)?.ints()
    }

    /// As [`array`](Self::array), for a list of numbers.
    pub fn reals(&mut self, x: Symbol) -> Result<Vec<f64>> {
        Ok(self.list(x)?.reals())
    }

    fn list(&mut self, x: Symbol) -> Result<Array> {
        ensure!(x.len() <= MAX_LIST, "an input is {x}; expected a list of at most {MAX_LIST}");
        self.array(x)
    }

    /// The value of all elements of `x`, if it is known and they share one place.
    pub fn uniform(&self, x: &Symbol) -> Option<Array> {
        let Origin::Known { array, .. } = &self.buffers[x.region.buffer].origin else { return None };
        (x.desc().span() == 1).then(|| array.part(x.region.offset, &[]).ok())?
    }

    /// Traces `work`, which reads only what is known, and runs its steps at once.
    pub fn folded(&mut self, work: impl FnOnce(&mut Self) -> Result<Vec<Symbol>>) -> Result<Vec<Symbol>> {
        let (first, precision) = (self.steps.len(), std::mem::replace(&mut self.precision, Precision::F32));
        let outcome = work(self);
        self.precision = precision;
        let outputs = outcome?;
        self.run_from(first)?;
        Ok(outputs)
    }

    /// What `derive` makes of `inputs`. Of weights it is computed once for the session, and is then a weight itself.
    ///
    /// It must depend on nothing but `inputs` and what `recipe` spells out.
    pub fn once(
        &mut self,
        recipe: &str,
        inputs: &[Symbol],
        derive: impl FnOnce(&mut Self) -> Result<Symbol>,
    ) -> Result<Symbol> {
        if !inputs.iter().all(|input| self.is_known(input)) {
            return derive(self);
        }
        let name = |x: &Symbol| match (&self.buffers[x.region.buffer].origin, self.uniform(x)) {
            (_, Some(value)) => Some(format!("{x} of {:?}", value.as_bytes())),
            (Origin::Known { array, is_lasting: true }, _) => {
                Some(format!("{x} {} at {:p} + {}", x.desc(), array.as_bytes().as_ptr(), x.region.offset))
            }
            _ => None,
        };
        let Some(names) = inputs.iter().map(name).collect::<Option<Vec<_>>>() else {
            return Ok(self.folded(|t| Ok(vec![derive(t)?]))?[0]);
        };
        let key = format!("{recipe} of {names:?}");
        let found = locked(&self.runtime.derived).get(&key).cloned();
        let array = match found {
            Some(array) => array,
            None => {
                let result = self.folded(|t| Ok(vec![derive(t)?]))?[0];
                let array = self.array(result)?;
                locked(&self.runtime.derived).entry(key).or_insert(array).clone()
            }
        };
        self.weight(array)
    }

    /// Runs the steps from `first` on the CPU, and makes their outputs known.
    fn run_from(&mut self, first: usize) -> Result<()> {
        let (steps, cpu) = (self.steps.split_off(first), &self.runtime.cpu);
        let (mut arrays, mut blocks, mut starts) = (Vec::new(), Vec::new(), FxHashMap::default());
        for region in steps.iter().flat_map(|step| step.inputs.iter().chain(&step.outputs)) {
            let buffer = &self.buffers[region.buffer];
            let Entry::Vacant(start) = starts.entry(region.buffer) else { continue };
            if let Origin::Known { array, .. } = &buffer.origin {
                let array = stored(array, buffer.dtype)?;
                start.insert(array.as_bytes().as_ptr().cast_mut());
                arrays.push(array);
            } else {
                let mut block = HostBlock::new(buffer.len * buffer.dtype.size())?;
                start.insert(block.as_mut_slice().as_mut_ptr());
                blocks.push((region.buffer, block));
            }
        }
        let start = |region: &Region| match region.len() {
            0 => std::ptr::null_mut(),
            _ => starts[&region.buffer].wrapping_add(region.offset * region.desc.dtype().size()),
        };
        for step in &steps {
            let plan = step.plan(&Planner { device: cpu, cache: &self.runtime.plans, packs: false })?;
            // SAFETY: a region lies within its buffer, whose memory `arrays` or `blocks` holds until the end.
            let inputs = step.inputs.iter().map(|it| unsafe { View::from_raw(cpu, &it.desc, start(it)) });
            // SAFETY: as above. Steps write only fresh buffers, which are blocks, and never what they read.
            let outputs = step.outputs.iter().map(|it| unsafe { ViewMut::from_raw(cpu, &it.desc, start(it)) });
            let (inputs, mut outputs): (Vec<_>, Vec<_>) =
                (inputs.collect::<Result<_, _>>()?, outputs.collect::<Result<_, _>>()?);
            plan.run(&inputs, &mut outputs, step.scalars())?;
        }
        for (index, block) in blocks {
            let buffer = &mut self.buffers[index];
            buffer.origin = Origin::Known { array: block.into_array(buffer.dtype, &[buffer.len])?, is_lasting: false };
        }
        Ok(())
    }
}
