//! Running a program in one caller's memory.

#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use kernite::{DType, Device, Launch, Recording, Stream, Tensor, TensorDesc, View, ViewMut, without_subnormals};

use super::{Held, Home, Manner, Operand, Planned, Program};
use crate::error::{Error, Result, error};
use crate::memory::{self, HostBlock};
use crate::region::Region;
use crate::runtime::Runtime;
use crate::step::Label;

/// Results of up to this many elements most likely decide what comes next, which the host must know.
const SMALL: usize = 256;

/// What one caller at a time runs programs with.
pub(crate) struct Run {
    stream: Stream,
    pages: Vec<Tensor>,
    recordings: Recordings,
    /// Filled, if it is there.
    pub timings: Option<Vec<Timing>>,
}

/// The programs that have run in a caller's pages. From its second run on, each has the stretches that are replayed.
type Recordings = Vec<(Weak<Program>, Vec<Recording>)>;

pub(crate) struct Timing {
    pub label: Arc<Label>,
    pub detail: String,
    pub time: Duration,
}

/// Which of a program's results stay on a GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    Nothing,
    Large,
    Everything,
}

/// A program's buffers during one run.
struct Memory<'a> {
    device: &'a Device,
    homes: &'a [Option<Home>],
    pages: &'a [Tensor],
    /// The start of each [`Home::Host`].
    hosted: &'a [*mut u8],
}

/// A region, ready to be viewed.
enum Resolved {
    Alias(Tensor),
    Pointer(TensorDesc, *mut u8),
}

impl Run {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: Stream::new(device)?, pages: Vec::new(), recordings: Vec::new(), timings: None })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The exports of `program`, from its inputs.
    pub fn execute(
        &mut self,
        runtime: &Runtime,
        program: &Arc<Program>,
        inputs: &[&Held],
        keep: Keep,
    ) -> Result<Vec<Held>> {
        self.grow(&runtime.device, &program.pages)?;
        if runtime.is_on_host() {
            self.on_host(runtime, program, inputs)
        } else {
            self.on_gpu(runtime, program, inputs, keep)
        }
    }

    fn grow(&mut self, device: &Device, needed: &[usize]) -> Result<()> {
        for (page, &bytes) in needed.iter().enumerate() {
            let had = self.pages.get(page).map(|tensor| tensor.desc().len());
            if had.is_none_or(|had| had < bytes) {
                // With room to spare, sizes that creep up do not each bring a new arena.
                let roomy = had.map_or(0, |had| had + had / 4).min(device.largest_allocation().unwrap_or(usize::MAX));
                self.recordings.clear();
                self.pages.truncate(page);
                let desc = TensorDesc::new(DType::U8, &[bytes.max(roomy)])?;
                self.pages.push(Tensor::unfilled(device, &desc, Some(&self.stream))?);
            }
        }
        Ok(())
    }

    fn on_host(&mut self, runtime: &Runtime, program: &Arc<Program>, inputs: &[&Held]) -> Result<Vec<Held>> {
        let array = |&(number, _, dtype): &(usize, usize, DType)| {
            memory::stored(inputs[number].clone().into_value(&self.stream)?.array()?, dtype)
        };
        let arrays: Vec<_> = program.inputs.iter().map(array).collect::<Result<_>>()?;
        let blocks = program.exports.iter().map(|(_, region)| HostBlock::for_result(runtime, region.desc.span_bytes()));
        let mut blocks: Vec<_> = blocks.collect::<Result<_>>()?;
        let hosted = arrays.iter().map(|array| array.as_bytes().as_ptr().cast_mut());
        let hosted = Vec::from_iter(hosted.chain(blocks.iter_mut().map(|block| block.as_mut_slice().as_mut_ptr())));
        let memory = Memory { device: &runtime.device, homes: &program.homes, pages: &self.pages, hosted: &hosted };
        memory.perform(program, &mut self.recordings, &self.stream, self.timings.as_mut())?;
        let export = |(block, (element, region)): (HostBlock, &(_, Region))| {
            block.into_array(region.desc.dtype(), region.sizes())?.converted(*element).map(Held::from)
        };
        blocks.into_iter().zip(&program.exports).map(export).collect()
    }

    fn on_gpu(&mut self, runtime: &Runtime, program: &Arc<Program>, inputs: &[&Held], keep: Keep) -> Result<Vec<Held>> {
        let (stream, on) = (&self.stream, (&runtime.device, &runtime.plans));
        let memory = Memory { device: &runtime.device, homes: &program.homes, pages: &self.pages, hosted: &[] };
        for &(number, buffer, dtype) in &program.inputs {
            let desc = TensorDesc::new(dtype, inputs[number].shape().map_or(&[], |(_, sizes)| sizes))?;
            let mut target = memory.resolve(&Region { buffer, offset: 0, desc })?;
            match inputs[number] {
                Held::Host(value) => memory::write(value.array()?, memory.view_mut(&mut target)?, stream)?,
                Held::Device(_, tensor) => memory::copy(tensor.view(), memory.view_mut(&mut target)?, on, stream)?,
            }
        }
        memory.perform(program, &mut self.recordings, stream, self.timings.as_mut())?;
        let export = |&(element, ref region): &(_, Region)| {
            let source = memory.resolve(region)?;
            Ok(match keep == Keep::Everything || (keep == Keep::Large && region.len() > SMALL) {
                true => Held::Device(element, memory::duplicate(memory.view(&source)?, on, stream)?.into()),
                false => {
                    let block = HostBlock::for_result(runtime, region.desc.span_bytes())?;
                    block.filled_from(memory.view(&source)?, element, stream)?.into()
                }
            })
        };
        program.exports.iter().map(export).collect()
    }
}

impl<'a> Memory<'a> {
    fn resolve(&self, region: &Region) -> Result<Resolved> {
        let offset = region.offset * region.desc.dtype().size();
        Ok(match self.homes[region.buffer].ok_or_else(|| error!("a buffer has no memory"))? {
            Home::Arena { page, byte } => {
                // SAFETY: the pages are this caller's alone, and no step writes what it reads by another region.
                Resolved::Alias(unsafe { self.pages[page].alias(&region.desc, byte + offset)? })
            }
            Home::Host(number) => Resolved::Pointer(region.desc, self.hosted[number].wrapping_add(offset)),
        })
    }

    fn view(&self, resolved: &'a Resolved) -> Result<View<'a>> {
        match resolved {
            Resolved::Alias(tensor) => Ok(tensor.view()),
            // SAFETY: the region lies in an array or a block that `on_host` holds until the steps are done.
            Resolved::Pointer(desc, pointer) => Ok(unsafe { View::from_raw(self.device, desc, *pointer)? }),
        }
    }

    fn view_mut(&self, resolved: &'a mut Resolved) -> Result<ViewMut<'a>> {
        match resolved {
            Resolved::Alias(tensor) => Ok(tensor.view_mut()),
            // SAFETY: as for `view`. Steps write no input, so it lies in a block, and only one step writes it.
            Resolved::Pointer(desc, pointer) => Ok(unsafe { ViewMut::from_raw(self.device, desc, *pointer)? }),
        }
    }

    fn perform(
        &self,
        program: &Arc<Program>,
        recordings: &mut Recordings,
        stream: &Stream,
        timings: Option<&mut Vec<Timing>>,
    ) -> Result<()> {
        let Some((_, recorded)) = recordings.iter_mut().find(|(known, _)| known.as_ptr() == Arc::as_ptr(program))
        else {
            recordings.retain(|(known, _)| known.strong_count() > 0);
            recordings.push((Arc::downgrade(program), Vec::new()));
            return self.issue(&program.steps, stream, timings);
        };
        if timings.is_some() {
            return self.issue(&program.steps, stream, timings);
        }
        let mut next = 0;
        for (steps, manner) in &program.stretches {
            let issue = || self.issue(&program.steps[steps.clone()], stream, None);
            if *manner == Manner::Launched {
                issue()?;
                continue;
            }
            if next == recorded.len() {
                recorded.push(stream.record(issue)?);
            }
            let replay = || recorded[next].replay();
            if *manner == Manner::Replayed { replay() } else { without_subnormals(replay) }?;
            next += 1;
        }
        Ok(())
    }

    fn issue(&self, steps: &[Planned], stream: &Stream, mut timings: Option<&mut Vec<Timing>>) -> Result<()> {
        for step in steps {
            let Some(timings) = &mut timings else {
                self.launch(step, stream)?;
                continue;
            };
            stream.synchronize()?;
            let start = Instant::now();
            self.launch(step, stream)?;
            stream.synchronize()?;
            let time = start.elapsed();
            timings.push(Timing { label: step.label.clone(), detail: step.detail(), time });
        }
        Ok(())
    }

    fn launch(&self, step: &Planned, stream: &Stream) -> Result<()> {
        let read: Vec<_> = step.read().map(|region| self.resolve(region)).collect::<Result<_>>()?;
        let mut written: Vec<_> = step.outputs.iter().map(|region| self.resolve(region)).collect::<Result<_>>()?;
        let mut read = read.iter();
        let inputs = step.inputs.iter().filter_map(|input| match input {
            Operand::Weight(tensor) => Some(Ok(tensor.view())),
            Operand::Buffer(_) => read.next().map(|resolved| self.view(resolved)),
        });
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let mut outputs: Vec<_> = written.iter_mut().map(|resolved| self.view_mut(resolved)).collect::<Result<_>>()?;
        let mut run =
            || step.plan.run_packed(Launch::on(stream), step.packed.as_deref(), &inputs, &mut outputs, &step.scalars);
        let outcome = if step.is_product { without_subnormals(run) } else { run() };
        outcome.map_err(|fault| Error::from(fault).within(&step.label))
    }
}
