//! Networks of spiking cells that step together on the CPU, CUDA or OpenCL.
//!
//! There are two models, the [`field`] and leaky integrate-and-fire cells ([`lif`]), over one [`Network`] type.
//!
//! ```
//! use kernite::Device;
//! use kernite_cells::{Network, Simulation, lif::{Dynamics, Lif}};
//!
//! // Both cells drift up to the threshold. Cell 0 starts nearer, and its spike holds cell 1 back.
//! let network = Network::from_edges(2, [(0, 1, -30.0)])?;
//! let cells = Lif::new(network, Dynamics::default(), vec![-50.5, -55.0])?;
//! let mut simulation = Simulation::lif(&Device::open("auto")?, &cells)?;
//! simulation.advance(500)?;
//! assert_eq!(simulation.spikes(), [[81, 0]]);
//! # Ok::<(), kernite_cells::Error>(())
//! ```

mod config;
mod diagonals;
mod error;
pub mod field;
mod folder;
mod kernels;
pub mod lif;
mod model;
mod network;
mod parameters;
mod random;
mod report;
mod run;
mod simulation;
mod summary;

pub use config::Config;
pub use error::{Error, ErrorKind, Result};
pub use folder::Folder;
pub use model::Model;
pub use network::Network;
pub use run::Run;
pub use simulation::Simulation;
pub use summary::Summary;
