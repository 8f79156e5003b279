//! Stepping a network, and collecting what it does.

use std::time::{Duration, Instant};

use kernite::room::has_room;
use kernite::{DType, Device, Element, Recording, Tensor, TensorDesc};

use crate::error::{Result, failure, require};
use crate::field::{Field, Phase};
use crate::kernels::probes::{Camera, Probes};
use crate::kernels::{MOST_STEPS, WORD, field, for_each_spike, lif};
use crate::lif::Lif;
use crate::network::{Network, check_size};

/// The steps in one recording, after which the host collects their spikes. Even, since buffers swap each step.
const BATCH: usize = 64;

/// The steps between two looks at every potential. One that has overflowed never comes back, so none is missed.
const CHECKED_STEPS: usize = 1024;

/// What collecting a batch or reading the potentials takes on the host.
const PASSING_BYTES_PER_CELL: usize = 16;

/// A network that lives on one device, with the spikes and probes of its steps so far.
///
/// On one device, the same network gives the same bits however its steps are divided among calls.
pub struct Simulation {
    device: Device,
    batch: Batch,
    recording: Option<Recording>,
    /// The number of the cell at each place on the device.
    order: Vec<u32>,
    steps: usize,
    spikes: Vec<[u32; 2]>,
    probes: Vec<f32>,
    pub(crate) film: Film,
    pub(crate) device_time: Duration,
}

enum Cells {
    Field(Box<field::State>),
    Lif(Box<lif::State>),
}

/// The cells, and a row for each step of a batch in each of the other tensors.
struct Batch {
    cells: Cells,
    clock: Tensor,
    spikes: Tensor,
    probes: (Probes, Tensor),
    camera: Option<(Camera, Tensor)>,
}

/// The frames of every `interval`th step, for a report. The interval is a power of two.
#[derive(Default)]
pub(crate) struct Film {
    pub cells: usize,
    pub interval: usize,
    pub frames: Vec<u8>,
}

impl Film {
    /// The steps between two shots. Every batch replays the same ones, so a longer interval keeps only some.
    fn shot_interval(&self) -> usize {
        self.interval.clamp(1, BATCH)
    }
}

impl Cells {
    fn potentials(&self) -> &Tensor {
        match self {
            Self::Field(state) => &state.potentials,
            Self::Lif(state) => &state.potentials,
        }
    }
}

impl Batch {
    /// Queues `count` steps, from `first` on.
    fn run(&mut self, first: usize, count: usize, film: &Film) -> kernite::Result<()> {
        for row in 0..count {
            let (now, spikes) = (self.clock.view().narrow(0, row, 1)?, self.spikes.view_mut().narrow(0, row, 1)?);
            match &mut self.cells {
                Cells::Field(state) => state.step(first + row, now, spikes)?,
                Cells::Lif(state) => state.step(first + row, now, spikes)?,
            }
            let (probes, means) = &mut self.probes;
            if !means.desc().is_empty() {
                probes.read(self.cells.potentials(), means.view_mut().narrow(0, row, 1)?)?;
            }
            if let (Cells::Field(state), Some((camera, frames))) = (&self.cells, &mut self.camera)
                && (first + row).is_multiple_of(film.shot_interval())
            {
                camera.shoot(state, frames.view_mut().narrow(0, row, 1)?)?;
            }
        }
        Ok(())
    }
}

impl Simulation {
    /// Puts a field on `device`.
    pub fn field(device: &Device, field: &Field) -> Result<Self> {
        Self::filmed(device, field, Film::default())
    }

    /// Puts leaky integrate-and-fire cells on `device`.
    pub fn lif(device: &Device, lif: &Lif) -> Result<Self> {
        check_size(device, lif.network.cells(), lif.network.synapses() as f64)?;
        Self::new(
            Cells::Lif(lif::State::new(device, lif)?.into()),
            (0..lif.network.cells() as u32).collect(),
            &lif.probes,
        )
    }

    /// A field that also films its first `film.cells` cells, which lie at random.
    pub(crate) fn filmed(device: &Device, field: &Field, film: Film) -> Result<Self> {
        check_size(device, field.network.cells(), field.network.synapses() as f64)?;
        let places = field.places();
        let placed = |cells: &Vec<u32>| cells.iter().map(|&cell| places[cell as usize]).collect();
        let (state, probes) =
            (field::State::new(device, field, &places)?, Vec::from_iter(field.probes.iter().map(placed)));
        let camera = match film.cells {
            0 => None,
            cells => Some((Camera::new(device, &state, &places[..cells])?, rows(device, DType::U8, cells)?)),
        };
        let mut simulation = Self::new(Cells::Field(state.into()), field.order.clone(), &probes)?;
        (simulation.batch.camera, simulation.film) = (camera, film);
        Ok(simulation)
    }

    fn new(cells: Cells, order: Vec<u32>, probes: &[Vec<u32>]) -> Result<Self> {
        let (potentials, device) = (cells.potentials(), cells.potentials().device().clone());
        let batch = Batch {
            clock: rows(&device, DType::I32, 1)?,
            spikes: rows(&device, DType::I32, potentials.desc().len().div_ceil(WORD))?,
            probes: (Probes::new(potentials, probes)?, rows(&device, DType::F32, probes.len())?),
            camera: None,
            cells,
        };
        let (spikes, probes, film, device_time) = Default::default();
        Ok(Self { device, batch, recording: None, order, steps: 0, spikes, probes, film, device_time })
    }

    /// Runs so many more steps. The state stays on the device; only spikes and probes come back.
    ///
    /// Dynamics that make a potential overflow are an error, within 1,024 steps.
    pub fn advance(&mut self, steps: usize) -> Result {
        let end = self.steps.saturating_add(steps);
        require!(end <= MOST_STEPS, "that makes {end} steps; the limit is {MOST_STEPS}");
        while self.steps < end {
            // The recording starts on an even step, and with a shot.
            let period = self.film.shot_interval().max(2);
            let count = if self.steps.is_multiple_of(period) { BATCH } else { period - self.steps % period };
            let count = count.min(end - self.steps);
            self.batch.clock.view_mut().write(&std::array::from_fn::<_, BATCH, _>(|row| (self.steps + row) as i32))?;
            if self.recording.is_none() {
                self.recording = Some(self.device.stream().record(|| self.batch.run(0, BATCH, &self.film))?);
            }
            let start = Instant::now();
            match &self.recording {
                Some(recording) if count == BATCH => recording.replay()?,
                _ => self.batch.run(self.steps, count, &self.film)?,
            }
            self.device.stream().synchronize()?;
            self.device_time += start.elapsed();
            self.collect(count)?;
            if self.steps % CHECKED_STEPS < count {
                self.check_finite()?;
            }
        }
        Ok(())
    }

    pub(crate) fn check_finite(&self) -> Result {
        let potentials = self.batch.cells.potentials().to_vec::<f32>()?;
        let (lost, steps) = (potentials.iter().filter(|potential| !potential.is_finite()).count(), self.steps);
        require!(lost == 0, "the dynamics diverge: after {steps} steps, {lost} potentials are not finite");
        Ok(())
    }

    /// The bytes of the spikes, probes and frames so far.
    pub(crate) fn record_bytes(&self) -> usize {
        size_of_val(&self.spikes[..]) + size_of_val(&self.probes[..]) + self.film.frames.len()
    }

    /// Whether the record can take a batch more, and still leave what the next steps need.
    fn reserve(&mut self, spikes: usize, probes: usize) -> bool {
        let capacities = |it: &Self| [it.spikes.capacity(), it.probes.capacity(), it.film.frames.capacity()];
        let (before, frames) = (capacities(self), BATCH * self.film.cells);
        let grown = self.spikes.try_reserve(spikes).and(self.probes.try_reserve(probes));
        let is_granted = grown.and(self.film.frames.try_reserve(frames)).is_ok();
        let after @ [spikes, probes, frames] = capacities(self);
        let held = spikes * size_of::<[u32; 2]>() + probes * size_of::<f32>() + frames;
        is_granted && (after == before || has_room(self.order.len() * PASSING_BYTES_PER_CELL, held))
    }

    fn collect(&mut self, count: usize) -> Result {
        let (words, means) =
            (first_rows::<i32>(&self.batch.spikes, count)?, first_rows::<f32>(&self.batch.probes.1, count)?);
        let fired = words.iter().filter(|&&word| word != 0).map(|word| word.count_ones() as usize).sum();
        if !self.reserve(fired, means.len()) {
            return Err(failure!(TooLarge, "the host has no room for the record after {} steps", self.steps));
        }
        for (row, step) in words.chunks(words.len() / count).zip(self.steps as u32..) {
            let start = self.spikes.len();
            for_each_spike(row, |place| self.spikes.push([step, self.order[place]]));
            self.spikes[start..].sort_unstable();
        }
        self.probes.extend(means);
        if let Some((_, frames)) = &self.batch.camera {
            let frames = first_rows::<u8>(frames, count)?;
            let kept =
                frames.chunks(self.film.cells).zip(self.steps..).filter(|(_, step)| step % self.film.interval == 0);
            kept.for_each(|(frame, _)| self.film.frames.extend(frame));
        }
        self.steps += count;
        Ok(())
    }

    /// The number of steps so far.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// Each spike so far as `[step, cell]`, in order. Steps count from 0.
    pub fn spikes(&self) -> &[[u32; 2]] {
        &self.spikes
    }

    /// Each probe's value after step 0, then each one's after step 1, and so on.
    pub fn probes(&self) -> &[f32] {
        &self.probes
    }

    /// Each cell's potential now.
    pub fn potentials(&self) -> Result<Vec<f32>> {
        self.by_cell(self.batch.cells.potentials())
    }

    /// Each Field cell's phase now.
    pub fn phases(&self) -> Result<Vec<Phase>> {
        let codes = self.by_cell::<u8>(&self.field_state("phases")?.phases)?;
        Ok(codes.into_iter().map(|code| Phase::ALL[usize::from(code)]).collect())
    }

    /// A field's synapses, with the weights that they have learned, in the order of their sources and then targets.
    pub fn learned(&self) -> Result<Network> {
        Ok(self.field_state("learned weights")?.learned(&self.order)?)
    }

    fn field_state(&self, what: &str) -> Result<&field::State> {
        match &self.batch.cells {
            Cells::Field(state) => Ok(state),
            Cells::Lif(_) => Err(failure!(Settings, "only Field cells have {what}")),
        }
    }

    fn by_cell<T: Element>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        let mut values = vec![T::default(); tensor.desc().len()];
        tensor.to_vec()?.into_iter().zip(&self.order).for_each(|(value, &cell)| values[cell as usize] = value);
        Ok(values)
    }
}

fn rows(device: &Device, dtype: DType, width: usize) -> kernite::Result<Tensor> {
    Tensor::zeros(device, &TensorDesc::new(dtype, &[BATCH, width])?)
}

fn first_rows<T: Element>(tensor: &Tensor, count: usize) -> kernite::Result<Vec<T>> {
    tensor.view().narrow(0, 0, count)?.to_vec()
}
