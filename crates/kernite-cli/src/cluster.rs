//! The processes that `mpirun` starts.

use std::env;
use std::sync::Arc;

use kernite::{Device, DeviceKind};
use kernite_nn::Peers;

/// The other processes, if a launcher started several.
pub type Cluster = Option<Arc<dyn Peers>>;

/// A number that Open MPI, MPICH or Slurm sets.
fn from_launcher(names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| env::var(name).ok()?.parse().ok())
}

pub fn join(work: impl FnOnce(Cluster) -> crate::Result) -> crate::Result {
    match from_launcher(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]) {
        Some(2..) => world::run(work),
        _ => work(None),
    }
}

/// Opens the device. Where the name has no number, the processes on one machine take its cards in turn.
pub fn open_device(name: &str) -> crate::Result<Device> {
    let device = Device::open(name)?;
    let local_rank = from_launcher(&["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]).unwrap_or(0);
    if local_rank == 0 || device.kind() != DeviceKind::Cuda || name.contains([':', '@']) {
        return Ok(device);
    }
    let mut cards: Vec<_> =
        Device::list().into_iter().flatten().filter(|card| card.kind() == DeviceKind::Cuda).collect();
    Ok(cards.swap_remove(local_rank % cards.len()))
}

#[cfg(not(feature = "mpi"))]
mod world {
    pub fn run(_work: impl FnOnce(super::Cluster) -> crate::Result) -> crate::Result {
        Err("mpirun started several processes, but this build cannot join them; build with --features mpi".into())
    }
}

#[cfg(feature = "mpi")]
mod world {
    use std::sync::Arc;

    use mpi::collective::SystemOperation;
    use mpi::topology::SimpleCommunicator;
    use mpi::traits::{Communicator, CommunicatorCollectives, Root};

    /// MPI counts elements in an i32.
    const MOST_AT_ONCE: usize = 1 << 28;

    #[derive(Debug)]
    struct World;

    pub fn run(work: impl FnOnce(super::Cluster) -> crate::Result) -> crate::Result {
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).ok_or("MPI did not start")?;
        if let Err(error) = work(Some(Arc::new(World))) {
            // The others may be waiting for this process, and would for ever.
            eprintln!("error on rank {}: {error}", universe.world().rank());
            universe.world().abort(1);
        }
        Ok(())
    }

    impl kernite_nn::Peers for World {
        fn rank(&self) -> usize {
            SimpleCommunicator::world().rank() as usize
        }

        fn count(&self) -> usize {
            SimpleCommunicator::world().size() as usize
        }

        fn sum(&self, values: &mut [f32]) -> kernite_nn::Result<()> {
            for part in values.chunks_mut(MOST_AT_ONCE) {
                let mine = part.to_vec();
                SimpleCommunicator::world().all_reduce_into(&mine[..], part, SystemOperation::sum());
            }
            Ok(())
        }

        fn broadcast(&self, bytes: &mut [u8]) -> kernite_nn::Result<()> {
            let world = SimpleCommunicator::world();
            bytes.chunks_mut(MOST_AT_ONCE).for_each(|part| world.process_at_rank(0).broadcast_into(part));
            Ok(())
        }
    }
}
