//! Drawing batches on the device, from a table of all the examples or of the batch that was decoded last.

use std::ops::Range;

use kernite::op::BatchNorm;
use kernite::{DType, Device, TensorDesc};

use super::gather::gather;
use super::soft::{Mixup, Shares};
use crate::data::{Chance, Crop, Inputs, Loader, jitter, len};
use crate::error::{Result, ensure};
use crate::exec::{Answers, CachedPlans, Math, Pool, Slot};
use crate::model::image_desc;
use crate::random::Random;
use crate::{Examples, Loss, Model, Preprocess, Settings, Shape};

/// The places of the two counters, which one launch advances. Each is aligned for the fast engines.
const CURSOR: usize = 0;
const UPDATE: usize = 4;

/// Where the inputs come from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// Bytes that lie on the device.
    Pixels,
    /// Reals that lie on the device.
    Values,
    /// Bytes that the host prepares for each batch.
    Host,
}

/// What the outputs are compared with.
#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Input,
    Labels,
    /// The host brings them to this shape, for each batch.
    Masks(Shape),
    StillTargets(Shape),
    /// They move with their pictures, and so pass through the host too.
    MovingTargets(Shape),
}

/// How a set of examples reaches the device.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    source: Source,
    answer: Answer,
    /// Whether pictures are cropped and flipped at random.
    is_augmented: bool,
}

impl Route {
    fn new(model: &Model, examples: &Examples, settings: &Settings) -> Result<Self> {
        let source = match &examples.inputs {
            Inputs::Pixels(own, _) if *own == model.input && settings.color_jitter == 0.0 => Source::Pixels,
            Inputs::Values(..) => Source::Values,
            _ => Source::Host,
        };
        ensure!(
            Settings: settings.color_jitter == 0.0 || (source == Source::Host && matches!(model.input[0], 1 | 3)),
            "colour jitter needs pictures of 1 or 3 channels"
        );
        let target = model.target_shape(examples);
        let can_move = target.is_none_or(|target| lies_over(target, model.input));
        let is_augmented = examples.shape().is_none() && settings.augment.unwrap_or(can_move);
        let answer = match target {
            Some(target) if is_augmented && can_move => Answer::MovingTargets(target),
            Some(target) => Answer::StillTargets(target),
            None if model.segments() => Answer::Masks(model.output()),
            None if model.loss.classifies() => Answer::Labels,
            None => Answer::Input,
        };
        Ok(Self { source, answer, is_augmented })
    }

    fn crop(self, chance: Chance) -> Crop {
        match self.answer {
            _ if !self.is_augmented => Crop::Central,
            Answer::Masks(_) | Answer::MovingTargets(_) => Crop::Within(chance),
            _ => Crop::Anywhere(chance),
        }
    }
}

pub(super) struct Feed {
    device: Device,
    examples: Examples,
    /// Whether the tables hold those examples.
    is_filled: bool,
    route: Route,
    shape: Shape,
    preprocess: Preprocess,
    settings: Settings,
    /// This peer's examples in this epoch's order. Row `order[cursor + i]` of each table is example `i` of a batch.
    order: Slot,
    /// The same for a table that holds one batch.
    rows: Slot,
    inputs: Slot,
    answers: Option<Slot>,
    /// Unless one label for each example will do.
    shares: Option<Shares>,
    mixup: Option<Mixup>,
    /// A scale, a bias, a mean and a variance for each value in a row of pixels.
    normalisation: Option<Slot>,
    counters: Slot,
    increments: Slot,
    loader: Option<Loader<u8>>,
    mask_loader: Option<Loader<u8>>,
    target_loader: Option<Loader<f32>>,
}

impl Feed {
    pub fn new(device: &Device, model: &Model, examples: &Examples, settings: &Settings) -> Result<Self> {
        let (shape, count, route) = (model.input, examples.len(), Route::new(model, examples, settings)?);
        let batch = settings.batch_size.min(count);
        let inputs = match route.source {
            Source::Pixels => Slot::zeros(device, DType::U8, &[count, len(shape)]),
            Source::Values => Slot::zeros(device, DType::F32, &[count, len(shape)]),
            Source::Host => Slot::zeros(device, DType::U8, &[batch, len(shape)]),
        }?;
        let answers = match route.answer {
            Answer::Input => None,
            Answer::Labels => Some(Slot::zeros(device, DType::I32, &[count])?),
            Answer::Masks([_, height, width]) => Some(Slot::zeros(device, DType::U8, &[batch, height * width])?),
            Answer::StillTargets(target) => Some(Slot::zeros(device, DType::F32, &[count, len(target)])?),
            Answer::MovingTargets(target) => Some(Slot::zeros(device, DType::F32, &[batch, len(target)])?),
        };
        let is_smoothed = settings.label_smoothing > 0.0;
        ensure!(
            Settings: model.loss.classifies() || !(is_smoothed || settings.balance),
            "label smoothing and balancing need classes, but the loss is {}", model.loss
        );
        let mixes = settings.mixup > 0.0;
        let is_soft = model.loss != Loss::CrossEntropy || model.segments() || is_smoothed || mixes || settings.balance;
        let has_shares = is_soft && model.loss.classifies();
        let normalises = model.preprocess.normalises() && route.source != Source::Values;
        let mut increments = [0; 2 * UPDATE];
        (increments[CURSOR], increments[UPDATE]) = (batch as i32, 1);
        let mut feed = Self {
            device: device.clone(),
            examples: examples.clone(),
            is_filled: false,
            route,
            shape,
            preprocess: model.framing(),
            settings: settings.clone(),
            order: Slot::zeros(device, DType::I32, &[count])?,
            rows: Slot::counting(device, batch)?,
            inputs,
            answers,
            shares: has_shares.then(|| Shares::new(device, model, examples, settings)).transpose()?,
            mixup: mixes.then(|| Mixup::new(device, settings.mixup, count, batch)).transpose()?,
            normalisation: normalises.then(|| normalisation(device, model, settings)).transpose()?,
            counters: Slot::zeros(device, DType::I32, &[increments.len()])?,
            increments: Slot::holding(device, &[increments.len()], &increments)?,
            loader: None,
            mask_loader: None,
            target_loader: None,
        };
        feed.fill().map(|()| feed)
    }

    /// Refuses examples that could not stand in for its own, as one batch.
    pub fn check_batch(&self, model: &Model, batch: &Examples) -> Result<()> {
        let (count, most) = (batch.len(), self.examples_before(1));
        ensure!(Data: count <= most, "the batch has {count} examples, but the trainer's own batches have {most}");
        ensure!(
            Data: Route::new(model, batch, &self.settings)? == self.route,
            "the batch must be of the kind that the trainer was made with: pixels, values or files, with the same answers"
        );
        Ok(())
    }

    /// Draws from `examples` from the next [`begin`](Self::begin) on, and gives back those that it had.
    pub fn exchange(&mut self, examples: Examples) -> Examples {
        self.is_filled = false;
        std::mem::replace(&mut self.examples, examples)
    }

    fn fill(&mut self) -> Result<()> {
        match (self.route.source, &self.examples.inputs) {
            (Source::Pixels, Inputs::Pixels(_, pixels)) => self.inputs.store(pixels)?,
            (Source::Values, Inputs::Values(_, values)) => self.inputs.store(values)?,
            _ => {}
        }
        match (self.route.answer, &self.answers, &self.examples.labels) {
            (Answer::Labels, Some(table), Some(labels)) => table.store(labels)?,
            (Answer::StillTargets(shape), Some(table), _) => {
                table.store(&self.examples.targets(0..self.examples.len(), shape)?)?
            }
            _ => {}
        }
        self.is_filled = true;
        Ok(())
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

    /// The most examples that this peer can have in any batch.
    pub fn largest_batch(&self) -> usize {
        self.rows.desc.len()
    }

    /// Shuffles, and makes `batch` the next.
    pub fn begin(&mut self, epoch: usize, batch: usize, balances: bool) -> Result<()> {
        if !self.is_filled {
            self.fill()?;
        }
        let Settings { seed, crops, flips, color_jitter, .. } = self.settings;
        let (random, count) = (|purpose| Random::new(seed, purpose).fork(epoch), self.examples.len());
        let order = self.examples.shuffled(&mut random("order"), balances && self.route.answer == Answer::Labels);
        let batches = (batch..self.batches()).map(|batch| &order[self.share(batch)]).filter(|batch| !batch.is_empty());
        let batches = Vec::from_iter(batches.map(Vec::from));
        let draws = batches.concat();
        self.order.store(&Vec::from_iter(draws.iter().map(|draw| (draw % count) as i32)))?;
        self.counters.store(&[0])?;
        self.mixup.iter().try_for_each(|mixup| mixup.begin(&random("mixup"), &draws))?;

        let (route, shape, places, colours) = (self.route, self.shape, random("crop"), random("colour"));
        let crop = move |draw| route.crop(Chance { random: places.fork(draw), crops, flips });
        let (examples, answer_crop) = (self.examples.clone(), crop.clone());
        match route.answer {
            Answer::MovingTargets(target) => {
                let load = move |index| {
                    Ok(answer_crop(index).of_target(
                        &examples.targets(index..index + 1, target)?,
                        target,
                        target,
                        shape,
                    ))
                };
                self.target_loader = Some(Loader::start(batches.clone(), len(target), load)?);
            }
            Answer::Masks(output) => {
                let load = move |index| examples.mask(index, output, shape, answer_crop(index));
                self.mask_loader = Some(Loader::start(batches.clone(), output[1] * output[2], load)?);
            }
            _ => {}
        }
        if route.source == Source::Host {
            let (examples, preprocess) = (self.examples.clone(), self.preprocess.clone());
            let load = move |draw| {
                let pixels = examples.pixels(draw % count, shape, &preprocess, crop(draw))?;
                Ok(jitter(pixels, shape[0], color_jitter, colours.fork(draw)))
            };
            self.loader = Some(Loader::start(batches, len(shape), load)?);
        }
        Ok(())
    }

    /// Has the device ready to draw `batch`. Gives its examples on all peers, and on this one.
    pub fn advance(&mut self, batch: usize) -> Result<(usize, usize)> {
        let mine = self.share(batch).len();
        if mine > 0 {
            self.loader.iter().try_for_each(|loader| self.inputs.store(&loader.next()?))?;
            if let Some(table) = &self.answers {
                self.mask_loader.iter().try_for_each(|loader| table.store(&loader.next()?))?;
                self.target_loader.iter().try_for_each(|loader| table.store(&loader.next()?))?;
            }
        }
        Ok((self.examples_before(batch + 1) - self.examples_before(batch), mine))
    }

    /// Queues the drawing of the model's input, and of what its loss compares the output with.
    pub fn draw(&self, batch: usize, pool: &mut Pool) -> Result<(Slot, Answers)> {
        let input = self.draw_input(batch, pool)?;
        let mut math = Math { device: &self.device, pool, dtype: self.settings.precision.dtype().accumulator() };
        let answers = match &self.answers {
            None => Answers::Values(input.clone()),
            Some(table) => {
                let dtype = if table.desc.dtype().is_float() { math.dtype } else { DType::I32 };
                let drawn = math.pool.take(&TensorDesc::new(dtype, &[&[batch], &table.desc.sizes()[1..]].concat())?)?;
                let is_one_batch = matches!(self.route.answer, Answer::Masks(_) | Answer::MovingTargets(_));
                self.gather(table, is_one_batch, &drawn, 1.0)?;
                match &self.shares {
                    Some(shares) => shares.of(&drawn, batch, &mut math)?,
                    None if dtype.is_float() => Answers::Values(drawn),
                    None => Answers::Labels(drawn),
                }
            }
        };
        if let Some(mixup) = &self.mixup {
            let slots = match &answers {
                Answers::Shares { shares, weights, .. } => vec![&input, shares, weights],
                Answers::Values(targets) if self.answers.is_some() => vec![&input, targets],
                _ => vec![&input],
            };
            mixup.mix(&slots, batch, &self.counters.part(CURSOR, &[1])?, &mut math)?;
        }
        Ok((input, answers))
    }

    fn draw_input(&self, batch: usize, pool: &mut Pool) -> Result<Slot> {
        let mut input = pool.take(&image_desc(self.settings.precision.dtype(), batch, self.shape)?)?;
        let scale = if self.route.source != Source::Values && self.normalisation.is_none() { 1.0 / 255.0 } else { 1.0 };
        self.gather(&self.inputs, self.route.source == Source::Host, &input.rows(batch)?, scale)?;
        if let Some(table) = &self.normalisation {
            // Whole rows of pixels serve as the channels, since three would not fill a vector.
            let (bytes, width) = (input.rows(batch * self.shape[1])?, table.desc.len() / 4);
            input = pool.take(&input.desc)?;
            let (output, table) = (input.seen_as(bytes.desc), table.read());
            let [scale, bias, mean, variance] = [0, 1, 2, 3].map(|row| table.view().narrow(0, row * width, width));
            let plan = self.device.cached_plan(&BatchNorm::new().epsilon(0.0).inference(&bytes.desc)?)?;
            plan.run(bytes.read().view(), scale?, bias?, (mean?, variance?), None, output.write().view())?;
        }
        Ok(input)
    }

    /// Queues the drawing of a batch from a table of that batch alone, or of all the examples.
    fn gather(&self, table: &Slot, is_one_batch: bool, out: &Slot, scale: f64) -> Result<()> {
        match is_one_batch {
            true => gather(&self.device, table, &self.rows, None, out, scale),
            false => gather(&self.device, table, &self.order, Some(&self.counters.part(CURSOR, &[1])?), out, scale),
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
