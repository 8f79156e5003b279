//! What a run measures, and which epoch that makes the best.

use serde::{Deserialize, Serialize};

use crate::{Epoch, Evaluation};

/// One line of `metrics.jsonl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// From 1.
    pub epoch: usize,
    /// The mean loss over the epoch's training examples.
    pub train_loss: f64,
    /// The mean loss on the held-out examples, after the epoch.
    pub test_loss: f64,
    /// From 0 to 1: see [`Evaluation::accuracy`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_accuracy: Option<f64>,
    /// Training alone, without compiling, testing or saving.
    pub images_per_s: f64,
    /// See [`Evaluation::mean_iou`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_mean_iou: Option<f64>,
    /// See [`Evaluation::mean_recall`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_mean_recall: Option<f64>,
    /// After a run's last epoch, if its data has a [final test](crate::Dataset::final_test).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_test: Option<FinalTest>,
}

/// How the best epoch's weights do on examples that had no part in choosing them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FinalTest {
    /// That epoch, from 1.
    pub epoch: usize,
    /// See [`Evaluation::loss`].
    pub loss: f64,
    /// See [`Evaluation::accuracy`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// See [`Evaluation::mean_iou`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_iou: Option<f64>,
}

impl Metrics {
    pub(super) fn new(number: usize, epoch: &Epoch, test: &Evaluation) -> Self {
        Self {
            epoch: number,
            train_loss: epoch.loss,
            test_loss: test.loss,
            test_accuracy: test.accuracy,
            images_per_s: epoch.examples_per_second,
            test_mean_iou: test.mean_iou,
            test_mean_recall: test.mean_recall,
            final_test: None,
        }
    }

    /// Accuracy would hardly notice a rare class, so a balanced run goes by recall. The loss breaks a tie.
    pub(super) fn beats(&self, other: &Self, is_balanced: bool) -> bool {
        let rank = |line: &Self| {
            (
                line.test_mean_iou.or(line.test_mean_recall.filter(|_| is_balanced)).or(line.test_accuracy),
                -line.test_loss,
            )
        };
        rank(self) > rank(other)
    }
}
