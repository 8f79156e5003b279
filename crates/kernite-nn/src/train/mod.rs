//! The trainer.

mod epoch;
mod feed;
mod gather;
mod own_loop;
mod profile;
mod program;
mod soft;
mod update;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use kernite::{DType, Device, DeviceKind};
use serde::{Deserialize, Serialize};

pub use epoch::{Epoch, Progress};
pub use profile::LayerProfile;

use self::feed::Feed;
use self::profile::Profile;
use self::program::{Program, Task};
use self::update::Updater;
use crate::error::{Result, ensure};
use crate::exec::{Layout, Parameters, Pool, Slot};
use crate::layer::Kind;
use crate::random::Random;
use crate::weights::BATCH_COUNT;
use crate::{Array, Examples, Model, Settings, Weights};

/// Trains one model on one set of examples.
///
/// Everything is planned, compiled, allocated and recorded when it is made. Weights stay on the device, as do examples
/// that are in memory, so a step is one replay that does not wait for the host.
pub struct Trainer {
    device: Device,
    model: Model,
    settings: Settings,
    parameters: Parameters,
    /// Lent to each pass in turn.
    pool: Option<Pool>,
    layouts: HashMap<Task, Layout>,
    feed: Feed,
    updater: Updater,
    /// The random state of each layer that draws, by its output.
    dropouts: HashMap<usize, Slot>,
    /// The sum of the losses at each place in a batch, since they were last moved to the tally.
    losses: Slot,
    programs: HashMap<Task, Program>,
    profile: Option<Profile>,
    position: Position,
    /// Whether the device is set up for the rest of this epoch.
    is_begun: bool,
    /// The batches, and their examples on all peers, whose gradients wait for an update.
    pending: (usize, usize),
    /// How many updates pass between looks at the loss.
    patience: usize,
}

/// How far training has come. All random numbers follow from this and the seed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub epoch: usize,
    pub batch: usize,
    updates: usize,
    /// The batches that the caller gave, which are no part of any epoch.
    #[serde(default)]
    given: usize,
    /// The sum of the losses of this epoch's examples, and the time that they took.
    loss: f64,
    seconds: f64,
}

/// All that a [`Trainer`] needs to go on exactly as another would have: weights, optimiser state and position.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub(crate) weights: Weights,
    /// Each row of the optimisers' state.
    pub(crate) moments: [Weights; 3],
    pub(crate) position: Position,
}

impl State {
    pub(crate) fn arrays(&self) -> impl Iterator<Item = (&str, &Array)> {
        [&self.weights].into_iter().chain(&self.moments).flat_map(Weights::iter)
    }
}

impl Trainer {
    /// A trainer at the start of its first epoch.
    pub fn new(
        device: &Device,
        model: &Model,
        weights: &Weights,
        examples: &Examples,
        settings: &Settings,
    ) -> Result<Self> {
        settings.check()?;
        let weights = &*model.adopt(Cow::Borrowed(weights))?;
        model.check_examples(examples)?;
        ensure!(Model: model.graph.nodes.iter().any(|node| node.learns()), "no layer learns: each is frozen or has no weights");
        let parameters = Parameters::new(device, &model.graph, settings.precision, weights)?;
        let feed = Feed::new(device, model, examples, settings)?;
        let dropouts = model.graph.nodes.iter().filter(|node| node.kind.is_random());
        let mut trainer = Self {
            updater: Updater::new(device, &parameters, settings, feed.batches(), feed.update_counter()?)?,
            dropouts: dropouts
                .map(|node| Ok((node.output, Slot::zeros(device, DType::I64, &[2])?)))
                .collect::<Result<_>>()?,
            losses: Slot::zeros(device, settings.precision.dtype().accumulator(), &[feed.largest_batch()])?,
            profile: settings.profile.then(|| Profile::new(device, model, weights)).transpose()?,
            device: device.clone(),
            model: model.clone(),
            settings: settings.clone(),
            parameters,
            pool: None,
            layouts: HashMap::new(),
            feed,
            programs: HashMap::new(),
            position: Position::default(),
            is_begun: false,
            pending: (0, 0),
            patience: 1,
        };
        trainer.prepare(trainer.tasks())?;
        // Drivers finish compiling a kernel, and upload a graph, at its first launch.
        if device.kind() != DeviceKind::Cpu {
            trainer.programs.values().try_for_each(Program::replay)?;
            trainer.parameters.set(weights)?;
            trainer.updater.restore(&trainer.parameters, None)?;
            trainer.clear_sums()?;
        }
        Ok(trainer)
    }

    /// Queues the next batch, and an update if one is due. The last batch of an epoch always brings one.
    pub fn step(&mut self) -> Result<()> {
        if !self.is_begun {
            self.begin()?;
        }
        self.learn(self.position.batch)?;
        self.position.batch += 1;
        if self.position.batch == self.feed.batches() {
            self.flush()?;
            (self.position.epoch, self.position.batch, self.is_begun) = (self.position.epoch + 1, 0, false);
        }
        Ok(())
    }

    /// Queues this batch of the feed, and an update unless more batches are to be summed first.
    fn learn(&mut self, batch: usize) -> Result<()> {
        let (everyone, mine) = self.feed.advance(batch)?;
        let is_deferred = self.settings.defers_updates();
        if !is_deferred {
            self.updater.prepare(self.position.updates, 1.0, &self.settings)?;
            self.position.updates += 1;
        }
        if mine > 0 {
            self.perform(Task::Batch(mine))?;
        }
        if is_deferred {
            self.pending = (self.pending.0 + 1, self.pending.1 + everyone);
        }
        if self.pending.0 == self.settings.accumulate { self.flush() } else { Ok(()) }
    }

    /// Updates the weights now, by the mean gradient of the examples since the last update, if there are any.
    pub fn flush(&mut self) -> Result<()> {
        let (_, examples @ 1..) = std::mem::take(&mut self.pending) else { return Ok(()) };
        if let Some(peers) = &self.settings.peers {
            self.updater.sum_over(&**peers)?;
        }
        self.updater.prepare(self.position.updates, 1.0 / examples as f64, &self.settings)?;
        self.position.updates += 1;
        self.perform(Task::Update)
    }

    /// The weights as they are, on the host.
    pub fn weights(&self) -> Result<Weights> {
        let mut weights = self.parameters.export(|group| Some(&group.master))?;
        for node in self.model.graph.nodes.iter().filter(|node| matches!(node.kind, Kind::BatchNorm(_))) {
            let count = if node.learns() { self.batches_done() } else { 0 };
            weights.insert(&format!("{}.{BATCH_COUNT}", node.name), Array::new(&[], vec![count as f32])?);
        }
        Ok(weights)
    }

    /// Replaces the weights, and nothing else.
    pub fn set_weights(&mut self, weights: &Weights) -> Result<()> {
        self.parameters.set(&*self.model.adopt(Cow::Borrowed(weights))?)
    }

    /// The gradient of the last batch's mean loss, for each parameter that learns.
    pub fn gradients(&self) -> Result<Weights> {
        self.parameters.export(|group| group.gradient.as_ref())
    }

    /// A copy of the state, on the host. Gradients that wait for an update are [flushed](Self::flush) first.
    pub fn state(&mut self) -> Result<State> {
        self.flush()?;
        self.collect_losses()?;
        Ok(State {
            weights: self.weights()?,
            moments: self.updater.moments(&self.parameters)?,
            position: self.position,
        })
    }

    /// Goes on from the state of a trainer with the same model, examples and settings.
    pub fn restore(&mut self, state: &State) -> Result<()> {
        let (batch, batches) = (state.position.batch, self.feed.batches());
        ensure!(Settings: batch < batches, "the state is at batch {batch}, but an epoch has {batches}");
        let (done, updates) =
            ((state.position.epoch * batches + batch).saturating_add(state.position.given), state.position.updates);
        ensure!(Settings: updates <= done, "the state has {updates} updates, which {done} batches cannot have made");
        self.set_weights(&state.weights)?;
        self.updater.restore(&self.parameters, Some(&state.moments))?;
        if let Some(profile) = &mut self.profile {
            profile.weights = state.weights.try_clone()?;
        }
        (self.position, self.is_begun, self.pending) = (state.position, false, (0, 0));
        self.clear_sums()
    }

    /// What each layer did since the last call, or nothing unless [`Settings::profile`] is on.
    pub fn take_profile(&mut self) -> Result<Vec<LayerProfile>> {
        let weights = self.profile.is_some().then(|| self.weights()).transpose()?;
        self.profile
            .as_mut()
            .zip(weights)
            .map_or(Ok(Vec::new()), |(profile, weights)| profile.take(&self.model, weights))
    }

    fn batches_done(&self) -> usize {
        self.position.epoch * self.feed.batches() + self.position.batch + self.position.given
    }

    fn begin(&mut self) -> Result<()> {
        if self.position.batch == 0 {
            (self.position.loss, self.position.seconds) = (0.0, 0.0);
            self.losses.clear()?;
        }
        self.seed_dropout()?;
        self.feed.begin(self.position.epoch, self.position.batch, self.settings.balance)?;
        self.is_begun = true;
        Ok(())
    }

    fn seed_dropout(&self) -> Result<()> {
        for (&output, state) in &self.dropouts {
            let seed = Random::new(self.settings.seed, "dropout").fork(output).fork(self.settings.rank().0).bits();
            state.store(&[seed as i64, self.batches_done() as i64])?;
        }
        Ok(())
    }

    fn clear_sums(&mut self) -> Result<()> {
        self.profile.iter().try_for_each(|profile| profile.squares.clear())?;
        self.losses.clear()?;
        Ok(self.device.stream().synchronize()?)
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trainer(epoch {}, batch {}, on {})", self.position.epoch, self.position.batch, self.device.name())
    }
}
