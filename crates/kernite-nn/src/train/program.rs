//! What a step queues, and its recording.

use std::time::Instant;

use kernite::{Recording, Stream};

use super::Trainer;
use super::profile::Section;
use crate::Result;
use crate::exec::{Mode, Pass, Pool, Tape, stages};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Task {
    /// Both passes over so many examples, and the update too unless updates are deferred.
    Batch(usize),
    Update,
}

pub(super) enum Program {
    Whole(Recording),
    /// For a profile.
    Sections(Vec<(Section, Recording)>),
}

impl Program {
    pub fn replay(&self) -> Result<()> {
        match self {
            Self::Whole(recording) => Ok(recording.replay()?),
            Self::Sections(sections) => sections.iter().try_for_each(|(_, recording)| Ok(recording.replay()?)),
        }
    }
}

/// Records each section by itself for a profile, and otherwise lets its work through to the stream.
struct Recorder(Option<(Stream, Vec<(Section, Recording)>)>);

impl Recorder {
    fn section<T>(&mut self, section: Section, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some((stream, sections)) = &mut self.0 else { return work() };
        let mut result = None;
        sections.push((section, stream.record(|| work().map(|value| result = Some(value)))?));
        Ok(result.expect("the work has run"))
    }
}

impl Trainer {
    /// Finds the memory for these tasks. All are then recorded, since those that it had lie in the old arena.
    pub(super) fn prepare(&mut self, tasks: Vec<Task>) -> Result<()> {
        let mut layouts = self.layouts.clone();
        for task in tasks {
            let layout = Pool::measure(&self.device, |pool| self.queue_in(pool, task, &mut Recorder(None)))?;
            layouts.insert(task, layout);
        }
        self.pool = Some(Pool::new(&self.device, layouts.values())?);
        self.layouts = layouts;
        if self.settings.replay { self.record() } else { Ok(()) }
    }

    /// Plans and compiles every task.
    fn record(&mut self) -> Result<()> {
        let stream = self.device.stream().clone();
        for task in Vec::from_iter(self.layouts.keys().copied()) {
            let program = if self.profile.is_some() {
                let mut recorder = Recorder(Some((stream.clone(), Vec::new())));
                self.queue(task, &mut recorder)?;
                Program::Sections(recorder.0.map(|(_, sections)| sections).unwrap_or_default())
            } else {
                Program::Whole(stream.record(|| self.queue(task, &mut Recorder(None)))?)
            };
            self.programs.insert(task, program);
        }
        Ok(())
    }

    pub(super) fn perform(&mut self, task: Task) -> Result<()> {
        match (self.programs.get(&task), &mut self.profile) {
            (Some(Program::Sections(sections)), Some(profile)) => {
                profile.batches += usize::from(task != Task::Update);
                self.device.stream().synchronize()?;
                sections.iter().try_for_each(|(section, recording)| {
                    let began = Instant::now();
                    recording.replay()?;
                    self.device.stream().synchronize()?;
                    *profile.times.entry(*section).or_default() += began.elapsed();
                    Ok(())
                })
            }
            (Some(program), _) => program.replay(),
            (None, _) => self.queue(task, &mut Recorder(None)),
        }
    }

    /// Those that an epoch has.
    pub(super) fn tasks(&self) -> Vec<Task> {
        let batches = self.feed.sizes().into_iter().filter(|&size| size > 0).map(Task::Batch);
        let mut tasks: Vec<_> = batches.chain(self.settings.defers_updates().then_some(Task::Update)).collect();
        tasks.dedup();
        tasks
    }

    fn queue(&mut self, task: Task, recorder: &mut Recorder) -> Result<()> {
        let mut pool = self.pool.take().expect("the tasks are laid out");
        pool.begin(&self.layouts[&task]);
        let outcome = self.queue_in(&mut pool, task, recorder);
        self.pool = Some(pool);
        outcome
    }

    fn queue_in(&self, pool: &mut Pool, task: Task, recorder: &mut Recorder) -> Result<()> {
        if let Task::Batch(examples) = task {
            self.queue_passes(pool, examples, recorder)?;
        }
        recorder.section(Section::Update, || match task {
            Task::Batch(examples) if self.settings.defers_updates() => {
                self.updater.accumulate(&self.parameters, examples)?;
                self.feed.count(true, false)
            }
            _ => {
                self.updater.apply(&self.parameters)?;
                self.feed.count(task != Task::Update, true)
            }
        })
    }

    fn queue_passes(&self, pool: &mut Pool, examples: usize, recorder: &mut Recorder) -> Result<()> {
        let (graph, mode) = (&self.model.graph, Mode::Training(&self.dropouts));
        let (input, answers) = recorder.section(Section::Input, || self.feed.draw(examples, pool))?;
        let mut pass = Pass::new(&self.device, graph, &self.parameters, self.settings.precision, mode, pool, input);
        let (stages, mut tape) = (stages(graph), Tape::default());
        for index in 0..stages.len() {
            recorder.section(Section::Forward(index), || pass.forward(&stages, index, &mut tape))?;
        }
        recorder.section(Section::Loss, || pass.loss(self.model.loss, &answers, &self.losses))?;
        for (index, stage) in stages.iter().enumerate().rev().filter(|(_, stage)| tape.has(stage)).collect::<Vec<_>>() {
            if let Some(profile) = &self.profile {
                recorder.section(Section::Probe, || match pass.incoming(stage)? {
                    Some(gradient) => pass.add_mean_squares(&gradient, 1.0, &profile.probe(index)?),
                    None => Ok(()),
                })?;
            }
            recorder.section(Section::Backward(index), || pass.backward(stage, &mut tape))?;
        }
        Ok(())
    }
}
