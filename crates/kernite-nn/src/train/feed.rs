//! Drawing batches on the device, from a table of all the examples or of the batch that was decoded last.

use std::ops::Range;

use kernite::op::{BatchNorm, Gather};
use kernite::{DType, Device};

use crate::data::{Inputs, Loader, len};
use crate::exec::{Pool, Slot};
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
    /// Labels or targets, for all the examples.
    answers: Option<Slot>,
    /// A scale, a bias, a mean and a variance for each value in a row of pixels.
    normalisation: Option<Slot>,
    counters: Slot,
    increments: Slot,
    /// For inputs that pass through the host: the rows of a table that holds one batch.
    rows: Option<Slot>,
    loader: Option<Loader<u8>>,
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
        let answers = match (&examples.labels, examples.targets(model)) {
            (Some(labels), _) if model.loss == Loss::CrossEntropy => Some(Slot::holding(device, &[count], labels)?),
            (_, targets) => {
                targets.map(|targets| Slot::holding(device, &[count, len(model.output())], &targets)).transpose()?
            }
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
            loader: None,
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
        if self.rows.is_some() {
            let (examples, shape, preprocess) = (self.examples.clone(), self.shape, self.preprocess.clone());
            let crops = self.settings.augment.then(|| Random::new(self.settings.seed, "crop").fork(epoch));
            let load =
                move |index| examples.pixels(index, shape, &preprocess, crops.as_ref().map(|crops| crops.fork(index)));
            self.loader = Some(Loader::start(batches.map(Vec::from).collect(), load));
        }
        Ok(())
    }

    /// Has the device ready to draw `batch`. Gives its examples on all peers, and on this one.
    pub fn advance(&mut self, batch: usize) -> Result<(usize, usize)> {
        let mine = self.share(batch).len();
        if let Some(loader) = self.loader.as_ref().filter(|_| mine > 0) {
            self.inputs.store(&loader.next()?)?;
        }
        Ok((self.examples_before(batch + 1) - self.examples_before(batch), mine))
    }

    /// Queues the drawing of the model's input, and of what its loss compares the output with.
    pub fn draw(&self, batch: usize, pool: &mut Pool) -> Result<(Slot, Slot)> {
        let (dtype, cursor) = (self.settings.precision.dtype(), self.counters.part(CURSOR, &[1])?);
        let mut input = pool.take(&image_desc(dtype, batch, self.shape)?)?;
        let scale =
            if self.inputs.desc.dtype() == DType::U8 && self.normalisation.is_none() { 1.0 / 255.0 } else { 1.0 };
        match &self.rows {
            Some(rows) => gather(&self.device, &self.inputs, rows, None, &input.rows(batch)?, scale)?,
            None => gather(&self.device, &self.inputs, &self.order, Some(&cursor), &input.rows(batch)?, scale)?,
        }
        if let Some(table) = &self.normalisation {
            // Whole rows of pixels serve as the channels, since three would not fill a vector.
            let (bytes, width) = (input.rows(batch * self.shape[1])?, table.desc.len() / 4);
            input = pool.take(&input.desc)?;
            let (output, table) = (input.seen_as(bytes.desc), table.read());
            let [scale, bias, mean, variance] = [0, 1, 2, 3].map(|row| table.view().narrow(0, row * width, width));
            let plan = self.device.plan(&BatchNorm::new().epsilon(0.0).inference(&bytes.desc)?)?;
            plan.run(bytes.read().view(), scale?, bias?, (mean?, variance?), None, output.write().view())?;
        }
        let Some(table) = &self.answers else { return Ok((input.clone(), input)) };
        let dtype = if table.desc.dtype().is_float() { dtype.accumulator() } else { table.desc.dtype() };
        let answers = pool.take(&kernite::TensorDesc::new(dtype, &[&[batch], &table.desc.sizes()[1..]].concat())?)?;
        gather(&self.device, table, &self.order, Some(&cursor), &answers, 1.0)?;
        Ok((input, answers))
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
    let plan = device.plan(&if start.is_some() { operation.with_start()? } else { operation })?;
    let start = start.map(Slot::read);
    let start = start.as_ref().map(|start| start.view());
    Ok(plan.run(table.read().view(), indices.read().view(), start, out.write().view().blend(scale, 0.0))?)
}
