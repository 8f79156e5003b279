//! The processes that `mpirun` or `srun` starts.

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
    // PMIx tells a process its rank alone. Without it, Slurm's tasks are separate runs.
    let by_pmix =
        || from_launcher(&["PMIX_RANK"]).and_then(|_| from_launcher(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]));
    match from_launcher(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]).or_else(by_pmix) {
        Some(count @ 2..) => world::run(count, work),
        _ => work(None),
    }
}

/// Opens the device. Where the name has no number, the processes on one machine take its cards in turn.
pub fn open_device(name: &str) -> crate::Result<Device> {
    let local_rank = from_launcher(&["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]).unwrap_or(0);
    // Only its own card is opened, since a context takes memory from the rank that trains there.
    let card = own_card(name, local_rank, || Device::count(DeviceKind::Cuda).unwrap_or(0));
    Ok(match card.map(|card| Device::open(&card)) {
        Some(Err(_)) if name.trim().eq_ignore_ascii_case("auto") => Device::open(name)?,
        Some(card) => card?,
        None => Device::open(name)?,
    })
}

fn own_card(name: &str, local_rank: usize, cards: impl FnOnce() -> usize) -> Option<String> {
    let name = name.trim().to_ascii_lowercase();
    let cap = if name == "auto" { "" } else { name.strip_prefix("cuda").filter(|rest| !rest.starts_with(':'))? };
    let index = (local_rank > 0).then(cards).and_then(|cards| local_rank.checked_rem(cards))?;
    (cap.is_empty() || cap.starts_with('@')).then(|| format!("cuda:{index}{cap}"))
}

#[cfg(not(feature = "mpi"))]
mod world {
    pub fn run(count: usize, _work: impl FnOnce(super::Cluster) -> crate::Result) -> crate::Result {
        Err(format!(
            "mpirun or srun started {count} processes, but this build cannot join them; build with --features mpi"
        )
        .into())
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

    pub fn run(count: usize, work: impl FnOnce(super::Cluster) -> crate::Result) -> crate::Result {
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).ok_or("MPI did not start")?;
        // An MPI that does not speak the launcher's protocol leaves each process alone, and all would train as rank 0.
        if universe.world().size() == 1 {
            return Err(format!("{count} processes were started, but MPI has not joined them; try mpirun").into());
        }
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

#[cfg(test)]
mod tests {
    use super::own_card;

    #[test]
    fn ranks_take_the_cards_in_turn() {
        let card = |name, rank, cards| own_card(name, rank, || cards);
        assert_eq!(card("auto", 3, 4).unwrap(), "cuda:3");
        assert_eq!(card("CUDA", 5, 4).unwrap(), "cuda:1");
        assert_eq!(card("cuda@sm80", 2, 4).unwrap(), "cuda:2@sm80");
        for (name, cards) in [("auto", 0), ("cuda:1", 4), ("cpu", 4), ("opencl", 4), ("cudas", 4)] {
            assert_eq!(card(name, 2, cards), None, "{name}");
        }
    }
}
