//! Layers, data, training and prediction for convolutional networks, on any of Kernite's devices.
//!
//! ```
//! use kernite::Device;
//! use kernite_nn::layer::{Conv, Layer, Linear, Pool};
//! use kernite_nn::{Dataset, Model, Precision, Predictor, Settings, Trainer};
//!
//! let (device, data) = (Device::open("auto")?, Dataset::sample()?);
//! let layers = [Conv::new(8, 3).into(), Layer::relu(), Layer::max_pool(Pool::new(2)), Linear::new(10).into()];
//! let model = Model::new([1, 28, 28], layers)?;
//!
//! let settings = Settings::new().batch_size(32);
//! let mut trainer = Trainer::new(&device, &model, &model.initial_weights(0), data.train(), &settings)?;
//! trainer.epoch()?;
//!
//! let predictor = Predictor::new(&device, &model, &trainer.weights()?, 100, Precision::F32)?;
//! assert!(predictor.evaluate(data.test())?.accuracy > Some(0.6));
//! # Ok::<(), kernite_nn::Error>(())
//! ```

mod data;
mod error;
mod evaluate;
mod exec;
mod files;
mod format;
pub mod layer;
mod model;
mod onnx;
mod peers;
mod predict;
mod random;
mod room;
pub mod run;
mod segment;
mod settings;
mod train;
mod weights;

pub use data::{Dataset, Examples, Interpolation, Preprocess, find_pictures};
pub use error::{Error, ErrorKind, Result};
pub use evaluate::{ClassScore, Evaluation, Verdict};
pub use model::{Blueprint, Model};
pub use peers::Peers;
pub use predict::{Guess, Prediction, Predictor};
pub use segment::Mask;
pub use settings::{Loss, Optimizer, Precision, Schedule, Settings};
pub use train::{Epoch, LayerProfile, Progress, State, Trainer};
pub use weights::{Array, Weights};

/// The channels, height and width of one example. A vector of `n` features is `[n, 1, 1]`.
pub type Shape = [usize; 3];
