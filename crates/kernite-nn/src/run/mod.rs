//! A training run in a folder, with its metrics, checkpoints and report. This is `kernite train`.

mod chart;
mod checkpoint;
mod folder;
mod metrics;
mod overlay;
mod recipe;
mod report;
mod save;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use kernite::Device;
use serde::Serialize;

pub use folder::Destination;
pub use metrics::{FinalTest, Metrics};
pub use recipe::Recipe;

use self::checkpoint::Checkpoint;
use self::folder::{CHECKPOINT_FILE, Folder, METRICS_FILE, RECIPE_FILE, REPORT_FILE};
use self::save::Save;
use crate::error::{Result, ensure, error};
use crate::model::{BEST_FILE, CONFIG_FILE, DESCRIPTION_FILE, WEIGHTS_FILE, is_config};
use crate::peers::share;
use crate::weights::require_room_to_encode;
use crate::{
    Blueprint, Dataset, Epoch, Evaluation, LayerProfile, Model, Peers, Predictor, Progress, Settings, State, Trainer,
    Weights, files, room,
};

/// What a run is made with, beside what decides its result.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Environment {
    /// See [`Settings::peers`]. Rank 0 alone tests, and reads and writes the folder.
    pub peers: Option<Arc<dyn Peers>>,
    /// See [`Settings::profile`].
    pub profile: bool,
}

/// A run that has passed every check, and holds its folder.
#[derive(Debug)]
pub struct Run {
    device: Device,
    recipe: Recipe,
    settings: Settings,
    data: Dataset,
    model: Model,
    trainer: Trainer,
    /// On rank 0.
    folder: Option<Folder>,
    history: Vec<Metrics>,
    /// The best epoch, from 1.
    best: Option<usize>,
    fingerprint: String,
    epochs_done: usize,
    /// Whether its folder is one that timm loads.
    is_for_timm: bool,
}

impl Run {
    /// Reads the data and the model, compiles the step, and only then writes to the folder.
    pub fn open(
        device: &Device,
        recipe: Recipe,
        destination: &Destination,
        environment: &Environment,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self> {
        let peers = environment.peers.as_deref();
        let (is_writer, processes) = peers.map_or((true, 1), |peers| (peers.rank() == 0, peers.count()));
        let mut folder = if is_writer { Folder::inspect(destination)? } else { None };
        let stored = |name: &str| share(peers, || folder.as_ref().map_or(Ok(Vec::new()), |folder| folder.read(name)));
        let (mut recipe, mut resumed) = (recipe.anchored(), None);
        if let Destination::Resume(path) = destination {
            let in_file = |name: &'static str| move |error: crate::Error| error.within(path.join(name).display());
            recipe = recipe
                .continuing(&Recipe::from_bytes(&stored(RECIPE_FILE)?, processes).map_err(in_file(RECIPE_FILE))?)?;
            if let bytes @ [_, ..] = &stored(CHECKPOINT_FILE)?[..] {
                let blueprint = Blueprint::from_toml(&String::from_utf8_lossy(&stored(DESCRIPTION_FILE)?));
                resumed = Some((
                    blueprint.map_err(in_file(DESCRIPTION_FILE))?,
                    Checkpoint::from_bytes(bytes).map_err(in_file(CHECKPOINT_FILE))?,
                ));
            }
        }
        recipe.check()?;

        let (data, mut model, weights) = match &resumed {
            Some((blueprint, checkpoint)) => {
                let data = recipe.same_data(blueprint, &checkpoint.fingerprint, warn)?;
                (data, blueprint.described()?, checkpoint.state.weights.try_clone()?)
            }
            None => recipe.begin(warn)?,
        };
        recipe.adjust(&mut model)?;
        model.check_examples(data.test())?;
        let settings =
            environment.peers.iter().cloned().fold(recipe.settings().profile(environment.profile), Settings::peers);
        let fingerprint = data.fingerprint();
        let on_rank_0 = share(peers, || Ok(fingerprint.clone().into()))?;
        ensure!(Data: on_rank_0 == fingerprint.as_bytes(), "rank {} has other data than rank 0", settings.rank().0);
        let mut trainer = Trainer::new(device, &model, &weights, data.train(), &settings)?;
        drop(weights);
        let (mut history, mut best, is_resumed) = (Vec::new(), None, resumed.is_some());
        if let Some((_, checkpoint)) = resumed {
            let (done, epochs) = (checkpoint.history.len(), recipe.epoch_count());
            ensure!(Settings: done <= epochs, "epochs is {epochs}, but the run has already finished {done}");
            trainer.restore(&checkpoint.state)?;
            // Without its weights, the best epoch is chosen afresh.
            let is_kept = folder.as_ref().is_none_or(|folder| files::is_saved(folder.path(), BEST_FILE));
            (history, best) = (checkpoint.history, checkpoint.best.filter(|_| is_kept));
        }

        let (device, epochs_done) = (device.clone(), history.len());
        let mut run = Self {
            device,
            recipe,
            settings,
            data,
            model,
            trainer,
            folder: None,
            history,
            best,
            fingerprint,
            epochs_done,
            is_for_timm: false,
        };
        run.share_best()?;
        run.rehearse(is_writer)?;
        if is_writer {
            let mut folder = Folder::claim(destination, folder.take())?;
            let config = folder.path().join(CONFIG_FILE);
            run.is_for_timm = if is_resumed { is_config(&config) } else { run.model.timm_config().is_some() };
            if run.is_for_timm && config.exists() && !is_config(&config) {
                warn(format!(
                    "{} is not timm's, so it stays as it is, and timm will not load the run",
                    config.display()
                ));
                run.is_for_timm = false;
            }
            // The options let a run that is killed in its first epoch start again. The folder is tried in any case.
            match folder.has_old_run() {
                true => drop(Save::begin(folder.path(), false)?),
                false => folder.save(false, run.is_for_timm, |save| run.describe(save))?,
            }
            run.folder = Some(folder);
        }
        Ok(run)
    }

    /// The folder, on rank 0.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_ref().map(Folder::path)
    }

    /// Whether the folder still holds the run that this one overwrites, and so nothing of this one.
    pub fn has_earlier_run(&self) -> bool {
        self.folder.as_ref().is_some_and(Folder::has_old_run)
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The data.
    pub fn data(&self) -> &Dataset {
        &self.data
    }

    /// The epochs that are done, and how many there are to be: no more, once it is out of patience.
    pub fn epochs(&self) -> (usize, usize) {
        (self.epochs_done, if self.is_out_of_patience() { self.epochs_done } else { self.recipe.epoch_count() })
    }

    /// The epoch, from 1, whose weights are in `best.safetensors`.
    ///
    /// It has the greatest mean IoU, or mean recall if the classes are balanced, or accuracy; and then the least loss.
    pub fn best_epoch(&self) -> Option<usize> {
        self.best
    }

    /// The name of that file in its folder: `best.tensors` in a run that timm loads.
    pub fn best_file(&self) -> String {
        if self.is_for_timm { files::name_for_timm(BEST_FILE) } else { BEST_FILE.into() }
    }

    /// Whether the best epoch lies [`patience`](Recipe::patience) epochs back.
    pub fn is_out_of_patience(&self) -> bool {
        self.has_waited_enough(self.best, self.epochs_done)
    }

    fn has_waited_enough(&self, best: Option<usize>, done: usize) -> bool {
        best.zip(self.recipe.patience).is_some_and(|(best, patience)| done - best >= patience)
    }

    /// Rank 0 alone tests, but all must stop together.
    fn share_best(&mut self) -> Result<()> {
        let best = share(self.settings.peers.as_deref(), || Ok(to_json(&self.best)?.into()))?;
        self.best = serde_json::from_slice(&best).map_err(|cause| error!(Io, "rank 0 sent no best epoch: {cause}"))?;
        Ok(())
    }

    /// The metrics of each finished epoch, on rank 0.
    pub fn history(&self) -> &[Metrics] {
        &self.history
    }

    /// See [`Trainer::take_profile`].
    pub fn take_profile(&mut self) -> Result<Vec<LayerProfile>> {
        self.trainer.take_profile()
    }

    /// Trains to the end of the epoch, tests, and writes every file. If `watch` breaks, it saves a checkpoint and does too.
    ///
    /// After an error the folder still has its last good checkpoint. Only a whole epoch replaces an
    /// [earlier run](Self::has_earlier_run).
    pub fn epoch(&mut self, watch: &mut dyn FnMut(&Progress) -> ControlFlow<()>) -> Result<ControlFlow<()>> {
        self.train_and_save(watch).map_err(|error| match self.folder.as_ref().and_then(Folder::kept) {
            Some(kept) => crate::Error::new(error.kind(), format_args!("{error}. {kept}")),
            None => error,
        })
    }

    fn train_and_save(&mut self, watch: &mut dyn FnMut(&Progress) -> ControlFlow<()>) -> Result<ControlFlow<()>> {
        let (epoch, state) = (self.trainer.epoch_with(watch)?, self.trainer.state()?);
        check_finite(&state, self.epochs_done + 1)?;
        if let Some(mut folder) = self.folder.take_if(|folder| epoch.is_some() || !folder.has_old_run()) {
            let saved = self.test_and_save(&mut folder, epoch, state);
            self.folder = Some(folder);
            (self.history, self.best) = saved?;
        }
        self.share_best()?;
        self.epochs_done += usize::from(epoch.is_some());
        Ok(epoch.map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(())))
    }

    /// Gives the history and the best epoch that it saved. Within an epoch there is only the checkpoint to save.
    fn test_and_save(
        &self,
        folder: &mut Folder,
        epoch: Option<Epoch>,
        state: State,
    ) -> Result<(Vec<Metrics>, Option<usize>)> {
        let (mut history, mut best, mut report) = (self.history.clone(), self.best, None);
        let is_over = |best, done| done >= self.recipe.epoch_count() || self.has_waited_enough(best, done);
        if let Some(epoch) = epoch {
            let mut predictor = self.predictor(&state.weights)?;
            let (test, number) = (predictor.evaluate(self.data.test())?, self.epochs_done + 1);
            ensure!(
                Diverged: test.loss.is_finite(),
                "the test loss became {} in epoch {number}; a lower rate may help", test.loss
            );
            let mut metrics = Metrics::new(number, &epoch, &test);
            let epoch = best.filter(|best| !metrics.beats(&history[best - 1], self.settings.balance)).unwrap_or(number);
            let details = report::details(self, &test, &predictor)?;
            if let Some(examples) = self.data.final_test().filter(|_| is_over(Some(epoch), number)) {
                if epoch != number {
                    drop(predictor);
                    predictor = self.predictor(&Weights::from_bytes(&folder.read(BEST_FILE)?)?)?;
                }
                let Evaluation { loss, accuracy, mean_iou, .. } = predictor.evaluate(examples)?;
                metrics.final_test = loss.is_finite().then_some(FinalTest { epoch, loss, accuracy, mean_iou });
            }
            history.push(metrics);
            (best, report) = (Some(epoch), Some(report::page(self, &history, epoch, &details)));
        }
        let (is_finished, replaces) = (is_over(best, history.len()), folder.has_old_run());
        let checkpoint = Checkpoint { state, history, best, fingerprint: self.fingerprint.clone() };
        folder.save(is_finished, self.is_for_timm, |save| {
            if replaces {
                self.describe(save)?;
            }
            if let Some(report) = report {
                let weights = checkpoint.state.weights.to_bytes()?;
                save.write(WEIGHTS_FILE, &weights)?;
                if best == Some(checkpoint.history.len()) {
                    save.write(BEST_FILE, &weights)?;
                }
                save.write(METRICS_FILE, lines(&checkpoint.history)?.as_bytes())?;
                save.write(REPORT_FILE, report.as_bytes())?;
            }
            save.write(CHECKPOINT_FILE, &checkpoint.to_bytes()?)
        })?;
        Ok((checkpoint.history, best))
    }

    /// Takes the memory that the end of an epoch will, so that its lack is found before any training.
    fn rehearse(&mut self, is_writer: bool) -> Result<()> {
        let (_margin, state) = (room::margin()?, self.trainer.state()?);
        if is_writer {
            self.predictor(&state.weights)?.require_room()?;
            require_room_to_encode(state.arrays().map(|(_, array)| array))?;
        }
        Ok(())
    }

    fn predictor(&self, weights: &Weights) -> Result<Predictor> {
        let batch = self.settings.batch_size.min(self.data.test().len());
        Predictor::new(&self.device, &self.model, weights, batch, self.settings.precision)
    }

    fn describe(&self, save: &Save<'_>) -> Result<()> {
        match self.model.timm_config() {
            Some(config) if self.is_for_timm => save.write(CONFIG_FILE, config.as_bytes())?,
            None if !self.is_for_timm && is_config(&save.run.join(CONFIG_FILE)) => save.discard(CONFIG_FILE)?,
            _ => {}
        }
        save.write(DESCRIPTION_FILE, self.model.to_toml()?.as_bytes())?;
        save.write(RECIPE_FILE, &self.recipe.to_bytes(self.settings.rank().1)?)
    }
}

/// The last update of an epoch can ruin the weights with no loss to show it.
fn check_finite(state: &State, epoch: usize) -> Result<()> {
    let ruined = state.arrays().find(|(_, array)| !array.values().iter().all(|value| value.is_finite()));
    ruined.map_or(Ok(()), |(name, _)| {
        Err(error!(Diverged, "{name} became NaN or infinite in epoch {epoch}; a lower rate may help"))
    })
}

fn lines(history: &[Metrics]) -> Result<String> {
    history.iter().map(|metrics| Ok(to_json(metrics)? + "\n")).collect()
}

fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|cause| error!(Io, "cannot write JSON: {cause}"))
}

/// Reads JSON whose `version` must be this one, which is checked before the rest.
fn from_json<T: serde::de::DeserializeOwned>(text: &[u8], version: u64) -> Result<T> {
    let damaged = |cause| error!(Settings, "the file is damaged: {cause}");
    let value: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
    ensure!(Settings: value["version"] == version, "version is {}, but this release reads version {version}", value["version"]);
    serde_json::from_value(value).map_err(damaged)
}
