//! What is recorded on the device after each step, beyond the spikes.

use kernite::custom::{Custom, Kernel};
use kernite::{DType, Device, Plan, Result, Tensor, TensorDesc, ViewMut};

use super::{field, threads, upload_indices};
use crate::network::starts;

const MEANS: &str = "KERNEL {
  SHARED real sums[THREADS];
  const i32 start = offsets[BLOCK_ID], end = offsets[BLOCK_ID + 1];
  real sum = 0;
  // Sixteen at a time, so that the waits for memory overlap.
  for (i64 at = (i64)start + THREAD_ID; at < end; at += 16 * THREADS) {
    real values[16];
    UNROLL for (int i = 0; i < 16; ++i) values[i] = potentials[members[MIN(at + i * THREADS, (i64)end - 1)]];
    UNROLL for (int i = 0; i < 16; ++i) sum += at + i * THREADS < end ? values[i] : 0;
  }
  sums[THREAD_ID] = sum;
  for (int width = THREADS / 2; width > 0; width /= 2) {
    BARRIER();
    if (THREAD_ID < width) sums[THREAD_ID] += sums[THREAD_ID + width];
  }
  if (THREAD_ID == 0) means[BLOCK_ID] = sums[0] / (end - start);
}";

const FRAME: &str = "KERNEL {
  if (GLOBAL_ID >= count) return;
  const i32 cell = members[GLOBAL_ID];
  frame[GLOBAL_ID] = phases[cell] << 6 | (int)fmin(fmax((potentials[cell] + 0.5f) * 32.0f, 0.0f), 63.0f);
}";

/// The mean potential of each of some sets of cells.
pub(crate) struct Probes {
    pub(super) plan: Plan<Custom>,
    offsets: Tensor,
    members: Tensor,
}

impl Probes {
    /// The sets name places in `potentials`.
    pub fn new(potentials: &Tensor, sets: &[Vec<u32>]) -> Result<Self> {
        let (device, owners) = (potentials.device(), sets.iter().enumerate());
        let offsets =
            upload_indices(device, &starts(sets.len(), owners.flat_map(|(at, set)| set.iter().map(move |_| at))))?;
        let members = upload_indices(device, sets.iter().flatten())?;
        let kernel = Kernel::new("probes", MEANS)
            .input("potentials", potentials.desc())
            .input("offsets", offsets.desc())
            .input("members", members.desc())
            .output("means", &TensorDesc::new(DType::F32, &[sets.len()])?)
            .grid(sets.len(), threads(device));
        // SAFETY: the members were checked against the number of cells, and a block writes one mean.
        let means = unsafe {
            kernel.build(|host| {
                let (potentials, members) = (host.input::<f32>("potentials")?, host.input::<i32>("members")?);
                for (mean, set) in host.output::<f32>("means")?.iter_mut().zip(host.input::<i32>("offsets")?.windows(2))
                {
                    let set = &members[set[0] as usize..set[1] as usize];
                    *mean = (set.iter().map(|&cell| f64::from(potentials[cell as usize])).sum::<f64>()
                        / set.len() as f64) as f32;
                }
                Ok(())
            })?
        };
        Ok(Self { plan: device.plan(&means)?, offsets, members })
    }

    pub fn read(&self, potentials: &Tensor, means: ViewMut<'_>) -> Result<()> {
        self.plan.run(&[potentials.view(), self.offsets.view(), self.members.view()], &mut [means])
    }
}

/// A byte for each of some Field cells: two bits of phase, and then the potential from -0.5 to 1.5 in six.
pub(crate) struct Camera {
    pub(super) plan: Plan<Custom>,
    members: Tensor,
}

impl Camera {
    /// `cells` are places in the state.
    pub fn new(device: &Device, state: &field::State, cells: &[u32]) -> Result<Self> {
        let members = upload_indices(device, cells)?;
        let kernel = Kernel::new("frame", FRAME)
            .input("potentials", state.potentials.desc())
            .input("phases", state.phases.desc())
            .input("members", members.desc())
            .output("frame", &TensorDesc::new(DType::U8, &[cells.len()])?)
            .index("count", cells.len())
            .cover(cells.len(), threads(device));
        // SAFETY: the members are cells of the field, and a thread writes one byte.
        let frame = unsafe {
            kernel.build(|host| {
                let (potentials, phases) = (host.input::<f32>("potentials")?, host.input::<u8>("phases")?);
                for (byte, &cell) in host.output::<u8>("frame")?.iter_mut().zip(host.input::<i32>("members")?) {
                    *byte = phases[cell as usize] << 6 | (((potentials[cell as usize] + 0.5) * 32.0) as u8).min(63);
                }
                Ok(())
            })?
        };
        Ok(Self { plan: device.plan(&frame)?, members })
    }

    pub fn shoot(&self, state: &field::State, frame: ViewMut<'_>) -> Result<()> {
        self.plan.run(&[state.potentials.view(), state.phases.view(), self.members.view()], &mut [frame])
    }
}
