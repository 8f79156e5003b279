//! Running steps to the end of an epoch, with an eye on the loss.

use std::ops::ControlFlow;
use std::time::Instant;

use kernite::DType;

use super::Trainer;
use crate::error::{Result, ensure};

/// The time between looks at the loss, each of which waits for the device.
const POLL_SECONDS: f64 = 0.1;

/// How far an epoch has come.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The examples that are done or queued.
    pub done: usize,
    /// The examples in an epoch.
    pub total: usize,
    /// Their mean loss at the last look.
    pub loss: f64,
}

/// A finished epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// The mean over the examples, each with the weights that it met.
    pub loss: f64,
    /// On all peers together.
    pub examples_per_second: f64,
}

impl Trainer {
    /// Trains to the end of the epoch. A loss that is no longer a number is an error.
    pub fn epoch(&mut self) -> Result<Epoch> {
        Ok(self.epoch_with(&mut |_| ControlFlow::Continue(()))?.expect("nothing stops it"))
    }

    /// As [`epoch`](Self::epoch), calling `watch` after each update but the last.
    ///
    /// If it breaks, on any peer, the result is `None` and the next call goes on from there.
    pub fn epoch_with(&mut self, watch: &mut dyn FnMut(&Progress) -> ControlFlow<()>) -> Result<Option<Epoch>> {
        let (epoch, total, began) = (self.position.epoch, self.feed.examples_before(usize::MAX), Instant::now());
        let (mut loss, mut polled, mut unpolled) = (0.0, began, 0);
        loop {
            self.step()?;
            if self.position.epoch > epoch {
                break;
            }
            if self.pending.0 > 0 {
                continue;
            }
            let done = self.feed.examples_before(self.position.batch);
            unpolled += 1;
            // Peers must look together, and each update has waited for the device already.
            if unpolled >= self.patience || self.settings.peers.is_some() {
                loss = self.checked_loss(epoch)? / done as f64;
                self.patience = ((unpolled as f64 * POLL_SECONDS / polled.elapsed().as_secs_f64()) as usize).min(4096);
                (polled, unpolled) = (Instant::now(), 0);
            }
            let stops = watch(&Progress { done, total, loss }).is_break();
            if self.summed(f64::from(u8::from(stops)))? > 0.0 {
                self.checked_loss(epoch)?;
                self.position.seconds += began.elapsed().as_secs_f64();
                return Ok(None);
            }
        }
        let loss = self.checked_loss(epoch)? / total as f64;
        let seconds = self.position.seconds + began.elapsed().as_secs_f64();
        Ok(Some(Epoch { loss, examples_per_second: total as f64 / seconds }))
    }

    /// Moves the losses on the device into the position.
    pub(super) fn collect_losses(&mut self) -> Result<()> {
        self.position.loss = self.loss_sum()?;
        self.losses.clear()
    }

    fn checked_loss(&self, epoch: usize) -> Result<f64> {
        let sum = self.loss_sum()?;
        ensure!(Diverged: sum.is_finite(), "the loss became {sum} in epoch {}; a lower rate may help", epoch + 1);
        Ok(sum)
    }

    fn loss_sum(&self) -> Result<f64> {
        let mine = match self.losses.desc.dtype() {
            DType::F64 => self.losses.load::<f64>()?.into_iter().sum(),
            _ => self.losses.download()?.into_iter().map(f64::from).sum(),
        };
        Ok(self.position.loss + self.summed(mine)?)
    }

    /// The sum of each peer's `value`.
    fn summed(&self, value: f64) -> Result<f64> {
        let Some(peers) = &self.settings.peers else { return Ok(value) };
        let mut sum = [value as f32];
        peers.sum(&mut sum)?;
        Ok(sum[0].into())
    }
}
