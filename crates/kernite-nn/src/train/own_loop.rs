//! Training in a loop of the caller's, on batches that it brings.

use super::Trainer;
use super::program::Task;
use crate::settings::not_negative;
use crate::{Examples, Result};

impl Trainer {
    /// Trains on this batch, waits, and gives its mean loss. The trainer's own epoch stays where it is.
    ///
    /// The batch is of the same kind as the examples that the trainer was made with, and no larger than their batches;
    /// one batch will do for those. The first batch of a new size plans the step again. Peers all give the whole batch.
    pub fn step_on(&mut self, batch: &Examples) -> Result<f64> {
        self.model.check_examples(batch)?;
        self.feed.check_batch(&self.model, batch)?;
        self.collect_losses()?;
        self.seed_dropout()?;
        let (own, epochs_loss) = (self.feed.exchange(batch.clone()), std::mem::take(&mut self.position.loss));
        let outcome = self.learn_whole_feed().and_then(|()| self.collect_losses());
        self.feed.exchange(own);
        self.is_begun = false;
        let sum = std::mem::replace(&mut self.position.loss, epochs_loss);
        outcome.map(|()| sum / batch.len() as f64)
    }

    /// Replaces the learning rate from the next update on. The schedule and the warm-up still multiply it.
    pub fn set_rate(&mut self, rate: f64) -> Result<()> {
        not_negative("the rate", rate)?;
        self.settings = self.settings.clone().rate(rate);
        self.updater.forget_rates();
        Ok(())
    }

    fn learn_whole_feed(&mut self) -> Result<()> {
        let mine = self.feed.sizes()[0];
        if mine > 0 && !self.layouts.contains_key(&Task::Batch(mine)) {
            self.prepare(vec![Task::Batch(mine)])?;
        }
        // Counting down keeps these random numbers apart from those of the epochs.
        self.feed.begin(!self.position.given, 0, false)?;
        self.position.given += 1;
        self.learn(0)
    }
}
