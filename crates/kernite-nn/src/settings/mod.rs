//! How to train.

mod schedule;

use std::sync::Arc;

use kernite::{DType, op};

pub use schedule::Schedule;

use crate::Peers;
use crate::error::{Result, ensure};

/// The most examples in a batch, and the most batches in an update.
pub(crate) const MAX_BATCH: usize = 1 << 20;
/// Drawing from the beta distribution slows down quickly past this.
const MAX_MIXUP: f64 = 4.0;

/// Defines an enum whose values print as, parse from and are stored as their names.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant,)+
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                match $crate::settings::keyword(text).as_str() {
                    $($text => Ok(Self::$variant),)+
                    _ => Err($crate::error::error!(
                        Settings, "unknown {} {text:?}; expected {}", $what, [$($text),+].join(", ")
                    )),
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::Error;

            fn try_from(text: String) -> $crate::Result<Self> {
                text.parse()
            }
        }
    };
}

pub(crate) use named;

/// A word as it is looked up: in lower case, with hyphens.
pub(crate) fn keyword(text: &str) -> String {
    text.trim().to_lowercase().replace(['_', ' '], "-")
}

named! {
    /// What training minimises. Each is a mean over the batch, and over an example's pixels if it has a mask.
    Loss, "loss" {
        /// Softmax cross-entropy between the outputs and each example's label.
        #[default]
        CrossEntropy = "cross-entropy",
        /// The mean squared difference from each example's target, which is its input unless it has another.
        SquaredError = "squared-error",
        /// Cross-entropy of each output's sigmoid, for its class against the rest. A lone map stands for class 1.
        BinaryCrossEntropy = "binary-cross-entropy",
        /// One less the mean over the classes of Dice's coefficient, between an example's softmax and its mask.
        Dice = "dice",
    }
}

impl Loss {
    /// Whether it compares the outputs with classes: labels, or masks.
    pub fn classifies(self) -> bool {
        self != Self::SquaredError
    }
}

named! {
    /// The arithmetic of a network.
    Precision, "precision" {
        /// Strict single precision.
        #[default]
        F32 = "f32",
        /// f32, with products on tensor cores at 10 bits of fraction where the device has them.
        Tf32 = "tf32",
        /// Activations and gradients in bf16. The master weights, statistics and optimiser state stay f32.
        Bf16 = "bf16",
        /// Double precision, for checking gradients. [`Weights`](crate::Weights) still hold f32.
        F64 = "f64",
    }
}

impl Precision {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Tf32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F64 => DType::F64,
        }
    }
}

named! {
    /// The rule that moves the weights. Each follows PyTorch's, with PyTorch's constants.
    Optimizer, "optimizer" {
        /// Stochastic gradient descent with momentum.
        Sgd = "sgd",
        /// Adam.
        #[default]
        Adam = "adam",
        /// Adam with decoupled weight decay.
        AdamW = "adamw",
        /// Adam that divides by the greatest second moment so far.
        AmsGrad = "amsgrad",
        /// AdaDelta.
        AdaDelta = "adadelta",
    }
}

impl Optimizer {
    /// The rate that suits it when training from scratch.
    pub fn usual_rate(self) -> f64 {
        match self {
            Self::Sgd => 0.01,
            Self::Adam | Self::AdamW | Self::AmsGrad => 0.001,
            Self::AdaDelta => 1.0,
        }
    }
}

/// The settings of a [`Trainer`](crate::Trainer).
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(crate) batch_size: usize,
    pub(crate) seed: u64,
    pub(crate) precision: Precision,
    pub(crate) optimizer: Optimizer,
    rate: Option<f64>,
    pub(crate) momentum: f64,
    weight_decay: Option<f64>,
    schedule: Schedule,
    epochs: usize,
    warmup: f64,
    pub(crate) accumulate: usize,
    pub(crate) augment: Option<bool>,
    pub(crate) crops: bool,
    pub(crate) flips: bool,
    pub(crate) color_jitter: f64,
    pub(crate) mixup: f64,
    pub(crate) label_smoothing: f64,
    pub(crate) balance: bool,
    pub(crate) replay: bool,
    pub(crate) profile: bool,
    pub(crate) peers: Option<Arc<dyn Peers>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}

impl Settings {
    /// Adam at a constant 0.001, on batches of 128 in f32, with seed 0.
    pub fn new() -> Self {
        Self {
            batch_size: 128,
            seed: 0,
            precision: Precision::F32,
            optimizer: Optimizer::Adam,
            rate: None,
            momentum: 0.9,
            weight_decay: None,
            schedule: Schedule::Constant,
            epochs: 1,
            warmup: 0.0,
            accumulate: 1,
            augment: None,
            crops: true,
            flips: true,
            color_jitter: 0.0,
            mixup: 0.0,
            label_smoothing: 0.0,
            balance: false,
            replay: true,
            profile: false,
            peers: None,
        }
    }

    /// The examples in a batch, on each peer. The last batch of an epoch may be shorter.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Fixes the order of the examples, their crops and flips, and dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The arithmetic.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The optimiser of every layer that names none.
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer, ..self }
    }

    /// The learning rate, which each layer multiplies by its own factor. The default is [`Optimizer::usual_rate`].
    pub fn rate(self, rate: f64) -> Self {
        Self { rate: Some(rate), ..self }
    }

    /// SGD's momentum, 0.9 by default.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The pull of every weight towards 0. The default is 0.01 for AdamW and otherwise 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// How the rate changes over a run of `epochs`.
    pub fn schedule(self, schedule: Schedule, epochs: usize) -> Self {
        Self { schedule, epochs, ..self }
    }

    /// Raises the rate from 0 over this many epochs at the start, on top of the schedule.
    pub fn warmup(self, epochs: f64) -> Self {
        Self { warmup: epochs, ..self }
    }

    /// Updates the weights once in so many batches, by the mean gradient of their examples.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { accumulate: batches, ..self }
    }

    /// Whether pictures from files are cropped and flipped at random. They are by default, unless they have
    /// [targets](crate::Examples::with_targets) that cannot move with them.
    pub fn augment(self, augment: bool) -> Self {
        Self { augment: Some(augment), ..self }
    }

    /// Whether [augmenting](Self::augment) crops at random, as by default.
    pub fn crop(self, crops: bool) -> Self {
        Self { crops, ..self }
    }

    /// Whether [augmenting](Self::augment) mirrors half of the pictures, as by default.
    pub fn flip(self, flips: bool) -> Self {
        Self { flips, ..self }
    }

    /// Scales each picture's brightness, contrast and saturation by 1 give or take `strength`, from 0 to 1.
    pub fn color_jitter(self, strength: f64) -> Self {
        Self { color_jitter: strength, ..self }
    }

    /// Mixes each example and its answer with another of its batch, in shares drawn from Beta(`alpha`, `alpha`).
    pub fn mixup(self, alpha: f64) -> Self {
        Self { mixup: alpha, ..self }
    }

    /// Spreads this share of each label evenly over all classes.
    pub fn label_smoothing(self, share: f64) -> Self {
        Self { label_smoothing: share, ..self }
    }

    /// Draws every class equally often, and has a rare one win by a wider margin. With masks it weighs each pixel by
    /// one over the root of its class's size instead.
    pub fn balance(self, balance: bool) -> Self {
        Self { balance, ..self }
    }

    /// Whether a step is recorded once and replayed, as by default, or planned and run anew each time.
    ///
    /// Both give the same bits. A custom layer that works on the host needs the second.
    pub fn replay(self, replay: bool) -> Self {
        Self { replay, ..self }
    }

    /// Waits for each layer in turn, to fill [`Trainer::take_profile`](crate::Trainer::take_profile).
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// Shares each batch among several processes.
    pub fn peers(self, peers: Arc<dyn Peers>) -> Self {
        Self { peers: Some(peers), ..self }
    }

    /// This process's number, and how many there are.
    pub(crate) fn rank(&self) -> (usize, usize) {
        self.peers.as_ref().map_or((0, 1), |peers| (peers.rank(), peers.count()))
    }

    /// Whether gradients are summed, over batches or peers, before the weights move.
    pub(crate) fn defers_updates(&self) -> bool {
        self.accumulate > 1 || self.peers.is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, count) in [("the batch size", self.batch_size), ("accumulate", self.accumulate)] {
            ensure!(Settings: (1..=MAX_BATCH).contains(&count), "{name} is {count}; expected 1 to {MAX_BATCH}");
        }
        let (interval, factor) = match self.schedule {
            Schedule::Step { epochs, factor } => (epochs, factor),
            _ => (1, 1.0),
        };
        ensure!(Settings: self.epochs > 0, "epochs is 0; expected at least 1");
        ensure!(Settings: interval > 0, "the schedule's interval is 0 epochs; expected at least 1");
        ensure!(Settings: (0.0..1.0).contains(&self.momentum), "momentum is {}; expected at least 0 and less than 1", self.momentum);
        ensure!(Settings: self.replay || !self.profile, "a profile times recordings, so it needs replay");
        let limited = [
            ("label smoothing", self.label_smoothing, 1.0),
            ("colour jitter", self.color_jitter, 1.0),
            ("mixup", self.mixup, MAX_MIXUP),
        ];
        for (name, value, most) in limited {
            ensure!(Settings: (0.0..=most).contains(&value), "{name} is {value}; expected 0 to {most}");
        }
        let (rate, decay) = (self.rate.unwrap_or(0.0), self.weight_decay.unwrap_or(0.0));
        [
            ("the rate", rate),
            ("the weight decay", decay),
            ("the warm-up", self.warmup),
            ("the schedule's factor", factor),
        ]
        .into_iter()
        .try_for_each(|(name, value)| not_negative(name, value))
    }

    pub(crate) fn rule(&self, optimizer: Optimizer) -> op::Optimizer {
        let rule = match optimizer {
            Optimizer::Sgd => op::Optimizer::sgd(self.momentum),
            Optimizer::Adam => op::Optimizer::adam(),
            Optimizer::AdamW => op::Optimizer::adamw(),
            Optimizer::AmsGrad => op::Optimizer::amsgrad(),
            Optimizer::AdaDelta => op::Optimizer::adadelta(0.9),
        };
        self.weight_decay.map_or(rule, |decay| rule.weight_decay(decay))
    }

    /// The rate of the update with this number from 0, when an epoch has `per_epoch` of them.
    pub(crate) fn rate_at(&self, update: usize, per_epoch: usize) -> f64 {
        let done = (update as f64 / per_epoch as f64 / self.epochs as f64).min(1.0);
        let scheduled = match self.schedule {
            Schedule::Constant => 1.0,
            Schedule::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * done).cos(),
            Schedule::Linear => 1.0 - done,
            Schedule::Step { epochs, factor } => factor.powf((update / per_epoch / epochs) as f64),
        };
        let warmed = ((update + 1) as f64 / (self.warmup.abs() * per_epoch as f64)).min(1.0);
        self.rate.unwrap_or(self.optimizer.usual_rate()) * scheduled * warmed
    }
}

pub(crate) fn not_negative(name: &str, value: f64) -> Result<()> {
    ensure!(Settings: value >= 0.0 && value.is_finite(), "{name} is {value}; expected a number that is 0 or more");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_give_their_rates() {
        let rates = |schedule: &str, warmup| {
            let settings = Settings::new().rate(8.0).schedule(schedule.parse().unwrap(), 2).warmup(warmup);
            [0, 1, 2, 3].map(|update| (settings.rate_at(update, 2) * 1000.0).round() / 1000.0)
        };
        assert_eq!(rates("constant", 0.0), [8.0; 4]);
        assert_eq!(rates("constant", 1.0), [4.0, 8.0, 8.0, 8.0]);
        assert_eq!(rates("linear", 0.0), [8.0, 6.0, 4.0, 2.0]);
        assert_eq!(rates("Cosine", 0.0), [8.0, 6.828, 4.0, 1.172]);
        assert_eq!(rates("step:1:0.25", 0.0), [8.0, 8.0, 2.0, 2.0]);
    }
}
