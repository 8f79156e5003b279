//! Drawing batches on the device, from a table of all the examples or of the batch that was decoded last.

use std::ops::Range;

use kernite::op::{BatchNorm, Gather};
use kernite::{DType, Device};

use crate::data::{Crop, Inputs, Loader, len};
use crate::exec::{CachedPlans, Pool, Slot};
use crate::model::image_desc;
use crate::random::Random;
use crate::{Examples, Loss, Model, Preprocess, Result, Settings, Shape};

/// The places of the two counters, which one launch advances. Each is aligned for the fast engines.
const CURSOR: usize = 0;
const UPDATE: usize = 4;

pub(super) struct Feed {
    device: Device,
    examples: Examples,
    shape: Shape,
    preprocess: Preprocess,
    settings: Settings,
    /// This peer's examples in this epoch's order. Row `order[cursor + i]` of each table is example `i` of a batch.
    order: Slot,
    inputs: Slot,
    /// Labels or targets, for all the examples unless they move with their pictures.
    answers: Option<Slot>,
    /// A scale, a bias, a mean and a variance for each value in a row of pixels.
    normalisation: Option<Slot>,
    counters: Slot,
    increments: Slot,
    /// For inputs that pass through the host: the rows of a table that holds one batch.
    rows: Option<Slot>,
    /// How a picture from a file is cropped, given its random numbers.
    crop: fn(Random) -> Crop,
    /// The shape of targets that move with their pictures, and so pass through the host too.
    moving_target: Option<Shape>,
    loader: Option<Loader<u8>>,
    target_loader: Option<Loader<f32>>,
}

impl Feed {
    pub fn new(device: &Device, model: &Model, examples: &Examples, settings: &Settings) -> Result<Self> {
        let (shape, count) = (model.input, examples.len());
        let batch = settings.batch_size.min(count);
        let (inputs, rows) = match &examples.inputs {
            Inputs::Pixels(own, pixels) if *own == shape => {
                (Slot::holding(device, &[count, len(shape)], pixels)?, None)
            }
            Inputs::Values(_, values) => (Slot::holding(device, &[count, len(shape)], values)?, None),
            _ => (Slot::zeros(device, DType::U8, &[batch, len(shape)])?, Some(Slot::counting(device, batch)?)),
        };
        let target = model.target_shape(examples);
        let can_move = target.is_some_and(|target| lies_over(target, shape));
        let augments = examples.shape().is_none() && settings.augment.unwrap_or(target.is_none() || can_move);
        let moving_target = target.filter(|_| augments && can_move);
        let crop: fn(Random) -> Crop = match moving_target {
            Some(_) => Crop::Within,
            None if augments => Crop::Anywhere,
            None => |_| Crop::Central,
        };
        let answers = match (&examples.labels, target) {
            (Some(labels), _) if model.loss == Loss::CrossEntropy => Some(Slot::holding(device, &[count], labels)?),
            (_, Some(target)) => {
                let rows = if moving_target.is_some() { batch } else { count };
                Some(Slot::holding(device, &[rows, len(target)], &examples.targets(0..rows, target)?)?)
            }
            _ => None,
        };
        let normalises = model.preprocess.normalises() && inputs.desc.dtype() == DType::U8;
        let mut increments = [0; 2 * UPDATE];
        (increments[CURSOR], increments[UPDATE]) = (batch as i32, 1);
        Ok(Self {
            device: device.clone(),
            examples: examples.clone(),
            shape,
            preprocess: model.preprocess.clone(),
            settings: settings.clone(),
            order: Slot::zeros(device, DType::I32, &[count])?,
            inputs,
            answers,
            normalisation: normalises.then(|| normalisation(device, model, settings)).transpose()?,
            counters: Slot::zeros(device, DType::I32, &[increments.len()])?,
            increments: Slot::holding(device, &[increments.len()], &increments)?,
            rows,
            crop,
            moving_target,
            loader: None,
            target_loader: None,
        })
    }

    /// The batches in an epoch.
    pub fn batches(&self) -> usize {
        self.examples.len().div_ceil(self.settings.batch_size * self.settings.rank().1)
    }

    /// The examples, on all peers, in the batches before this one.
    pub fn examples_before(&self, batch: usize) -> usize {
        batch.saturating_mul(self.settings.batch_size * self.settings.rank().1).min(self.examples.len())
    }

    /// This peer's part of a batch, as places in the epoch's order.
    fn share(&self, batch: usize) -> Range<usize> {
        let (start, end, (rank, peers)) =
            (self.examples_before(batch), self.examples_before(batch + 1), self.settings.rank());
        start + (end - start) * rank / peers..start + (end - start) * (rank + 1) / peers
    }

    /// The sizes of this peer's first and last batch. The others are as the first.
    pub fn sizes(&self) -> [usize; 2] {
        [0, self.batches() - 1].map(|batch| self.share(batch).len())
    }

    /// Shuffles, and makes `batch` the next.
    pub fn begin(&mut self, epoch: usize, batch: usize) -> Result<()> {
        let order = self.examples.shuffled(&mut Random::new(self.settings.seed, "order").fork(epoch));
        let batches = (batch..self.batches()).map(|batch| &order[self.share(batch)]).filter(|batch| !batch.is_empty());
        self.order.store(&batches.clone().flatten().map(|&index| index as i32).collect::<Vec<_>>())?;
        self.counters.store(&[0])?;
        let (crop, shape, batches) = (self.crop, self.shape, Vec::from_iter(batches.map(Vec::from)));
        let crops = Random::new(self.settings.seed, "crop").fork(epoch);
        if let Some(target) = self.moving_target {
            let (examples, crops) = (self.examples.clone(), crops.clone());
            let load = move |index| {
                Ok(crop(crops.fork(index)).of_target(examples.targets(index..index + 1, target)?, target, shape))
            };
            self.target_loader = Some(Loader::start(batches.clone(), len(target), load)?);
        }
        if self.rows.is_some() {
            let (examples, preprocess) = (self.examples.clone(), self.preprocess.clone());
            let load = move |index| examples.pixels(index, shape, &preprocess, crop(crops.fork(index)));
            self.loader = Some(Loader::start(batches, len(shape), load)?);
        }
        Ok(())
    }

    /// Has the device ready to draw `batch`. Gives its examples on all peers, and on this one.
    pub fn advance(&mut self, batch: usize) -> Result<(usize, usize)> {
        let mine = self.share(batch).len();
        if let Some(loader) = self.loader.as_ref().filter(|_| mine > 0) {
            self.inputs.store(&loader.next()?)?;
            if let Some((loader, answers)) = self.target_loader.as_ref().zip(self.answers.as_ref()) {
                answers.store(&loader.next()?)?;
            }
        }
        Ok((self.examples_before(batch + 1) - self.examples_before(batch), mine))
    }

    /// Queues the drawing of the model's input, and of what its loss compares the output with.
    pub fn draw(&self, batch: usize, pool: &mut Pool) -> Result<(Slot, Slot)> {
        let dtype = self.settings.precision.dtype();
        let mut input = pool.take(&image_desc(dtype, batch, self.shape)?)?;
        let scale =
            if self.inputs.desc.dtype() == DType::U8 && self.normalisation.is_none() { 1.0 / 255.0 } else { 1.0 };
        self.gather(&self.inputs, true, &input.rows(batch)?, scale)?;
        if let Some(table) = &self.normalisation {
            // Whole rows of pixels serve as the channels, since three would not fill a vector.
            let (bytes, width) = (input.rows(batch * self.shape[1])?, table.desc.len() / 4);
            input = pool.take(&input.desc)?;
            let (output, table) = (input.seen_as(bytes.desc), table.read());
            let [scale, bias, mean, variance] = [0, 1, 2, 3].map(|row| table.view().narrow(0, row * width, width));
            let plan = self.device.cached_plan(&BatchNorm::new().epsilon(0.0).inference(&bytes.desc)?)?;
            plan.run(bytes.read().view(), scale?, bias?, (mean?, variance?), None, output.write().view())?;
        }
        let Some(table) = &self.answers else { return Ok((input.clone(), input)) };
        let dtype = if table.desc.dtype().is_float() { dtype.accumulator() } else { table.desc.dtype() };
        let answers = pool.take(&kernite::TensorDesc::new(dtype, &[&[batch], &table.desc.sizes()[1..]].concat())?)?;
        self.gather(table, self.moving_target.is_some(), &answers, 1.0)?;
        Ok((input, answers))
    }

    /// Queues the drawing of a batch from a table of that batch alone, or of all the examples.
    fn gather(&self, table: &Slot, is_one_batch: bool, out: &Slot, scale: f64) -> Result<()> {
        match self.rows.as_ref().filter(|_| is_one_batch) {
            Some(rows) => gather(&self.device, table, rows, None, out, scale),
            None => gather(&self.device, table, &self.order, Some(&self.counters.part(CURSOR, &[1])?), out, scale),
        }
    }

    /// Queues a move to the next batch, or to the next update, or both.
    pub fn count(&self, batch: bool, update: bool) -> Result<()> {
        let (start, end) = (if batch { CURSOR } else { UPDATE }, if update { 2 * UPDATE } else { UPDATE });
        self.counters.part(start, &[end - start])?.add(&self.increments.part(start, &[end - start])?)
    }

    pub fn update_counter(&self) -> Result<Slot> {
        self.counters.part(UPDATE, &[1])
    }
}

/// Whether a target is a map of the whole input. One that unpadded convolutions have trimmed is not.
fn lies_over(target: Shape, input: Shape) -> bool {
    let is_to_scale =
        |axis: usize| target[axis].is_multiple_of(input[axis]) || input[axis].is_multiple_of(target[axis]);
    [1, 2].into_iter().all(|axis| target[axis] > 1 && is_to_scale(axis))
}

fn normalisation(device: &Device, model: &Model, settings: &Settings) -> Result<Slot> {
    let width = model.input[0] * model.input[2];
    let (means, variances): (Vec<_>, Vec<_>) =
        model.preprocess.statistics().take(width).map(|(mean, std)| (mean, std * std)).unzip();
    let table = Slot::zeros(device, settings.precision.dtype().accumulator(), &[4 * width])?;
    table.upload(&[vec![1.0; width], vec![0.0; width], means, variances].concat())?;
    Ok(table)
}

/// Queues `out[i] = scale * table[indices[start + i]]`.
pub(super) fn gather(
    device: &Device,
    table: &Slot,
    indices: &Slot,
    start: Option<&Slot>,
    out: &Slot,
    scale: f64,
) -> Result<()> {
    let operation = Gather::new(&table.desc, &indices.desc, &out.desc)?;
    let plan = device.cached_plan(&if start.is_some() { operation.with_start()? } else { operation })?;
    let start = start.map(Slot::read);
    let start = start.as_ref().map(|start| start.view());
    Ok(plan.run(table.read().view(), indices.read().view(), start, out.write().view().blend(scale, 0.0))?)
}
