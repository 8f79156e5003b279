//! The steps of a trace, with who reads and writes each buffer.

use std::collections::BTreeSet;

use crate::region::Region;
use crate::step::{Buffer, Origin, Step};

pub(super) struct Flow<'a> {
    buffers: &'a mut Vec<Buffer>,
    /// A step keeps its place for as long as it is there.
    steps: Vec<Option<Step>>,
    readers: Vec<BTreeSet<usize>>,
    writers: Vec<BTreeSet<usize>>,
}

impl<'a> Flow<'a> {
    pub fn new(buffers: &'a mut Vec<Buffer>, steps: Vec<Step>) -> Self {
        let none = vec![BTreeSet::new(); buffers.len()];
        let mut flow = Self { buffers, steps: Vec::new(), readers: none.clone(), writers: none };
        flow.steps.resize_with(steps.len(), || None);
        steps.into_iter().enumerate().for_each(|(place, step)| flow.put(place, step));
        flow
    }

    pub fn into_steps(self) -> Vec<Step> {
        self.steps.into_iter().flatten().collect()
    }

    /// Tries `rule` at each step in turn, for as long as it applies there.
    pub fn rewrite(&mut self, rule: fn(&mut Self, usize) -> Option<()>) {
        for place in 0..self.steps.len() {
            while rule(self, place).is_some() {}
        }
    }

    pub fn drop_dead_steps(&mut self) {
        for place in (0..self.steps.len()).rev() {
            let is_unused = |output: &Region| self.is_internal(output) && self.readers[output.buffer].is_empty();
            if self.step(place).is_some_and(|step| step.outputs.iter().all(is_unused)) {
                self.take(place);
            }
        }
    }

    pub fn step(&self, place: usize) -> Option<&Step> {
        self.steps[place].as_ref()
    }

    pub fn take(&mut self, place: usize) -> Option<Step> {
        let step = self.steps[place].take()?;
        for (regions, users) in [(&step.inputs, &mut self.readers), (&step.outputs, &mut self.writers)] {
            regions.iter().for_each(|region| _ = users[region.buffer].remove(&place));
        }
        Some(step)
    }

    /// Puts `step` in the place of whatever was there.
    pub fn put(&mut self, place: usize, step: Step) {
        self.take(place);
        for (regions, users) in [(&step.inputs, &mut self.readers), (&step.outputs, &mut self.writers)] {
            regions.iter().for_each(|region| _ = users[region.buffer].insert(place));
        }
        self.steps[place] = Some(step);
    }

    /// A new buffer for a step to write.
    pub fn fresh(&mut self, desc: kernite::TensorDesc) -> Region {
        self.buffers.push(Buffer { origin: Origin::Computed, dtype: desc.dtype(), len: desc.len() });
        self.readers.push(BTreeSet::new());
        self.writers.push(BTreeSet::new());
        Region { buffer: self.buffers.len() - 1, offset: 0, desc }
    }

    /// Whether only steps see its buffer.
    pub fn is_internal(&self, region: &Region) -> bool {
        matches!(self.buffers[region.buffer].origin, Origin::Computed)
    }

    pub fn is_whole(&self, region: &Region) -> bool {
        region.covers(self.buffers[region.buffer].len)
    }

    /// The step that writes all of this region's buffer and nothing else.
    pub fn writer(&self, region: &Region) -> Option<(usize, &Step)> {
        let place = only(&self.writers[region.buffer])?;
        let step = self.step(place).filter(|step| step.outputs.len() == 1 && self.is_whole(&step.outputs[0]))?;
        Some((place, step))
    }

    /// The one step that sees this region's buffer, but for those that write it.
    pub fn only_reader(&self, region: &Region) -> Option<(usize, &Step)> {
        let place = only(&self.readers[region.buffer])?;
        Some((place, self.step(place).filter(|_| self.is_internal(region))?))
    }

    /// As [`writer`](Self::writer), where just one step reads what it writes.
    pub fn private_writer(&self, region: &Region) -> Option<(usize, &Step)> {
        self.only_reader(region).and_then(|_| self.writer(region))
    }

    /// The places of all steps that read or write a buffer.
    pub fn users(&self, buffer: usize) -> Vec<usize> {
        self.readers[buffer].union(&self.writers[buffer]).copied().collect()
    }
}

fn only(places: &BTreeSet<usize>) -> Option<usize> {
    places.first().copied().filter(|_| places.len() == 1)
}
