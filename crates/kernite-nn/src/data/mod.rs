//! Examples to learn from: arrays in memory, or pictures that are decoded as they are needed.

mod folder;
mod idx;
mod jitter;
mod loader;
mod masks;
mod pairs;
pub(crate) mod picture;
mod preprocess;
mod resample;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

pub use folder::find_pictures;
pub(crate) use jitter::jitter;
pub(crate) use loader::{Loader, in_parallel};
pub(crate) use masks::IGNORED;
pub(crate) use picture::Formats;
pub use preprocess::Preprocess;
pub(crate) use preprocess::{Chance, Crop};
pub use resample::Interpolation;

use self::masks::{Masks, Store};
use crate::error::{Result, ensure};
use crate::random::Random;
use crate::weights::transposed;
use crate::{Loss, Shape, room};

/// Inputs, with a label, a mask or a target for each. Clones share their memory.
#[derive(Clone)]
pub struct Examples {
    pub(crate) inputs: Inputs,
    pub(crate) labels: Option<Arc<Vec<i32>>>,
    masks: Option<Arc<Masks>>,
    targets: Option<Arc<Vec<f32>>>,
}

/// Arrays are channels-last.
#[derive(Clone)]
pub(crate) enum Inputs {
    Pixels(Shape, Arc<Vec<u8>>),
    Values(Shape, Arc<Vec<f32>>),
    Files(Arc<Vec<PathBuf>>),
}

impl Examples {
    /// Pictures of one shape, as `[example, channel, row, column]`. The model's [`Preprocess`] applies to them.
    pub fn from_pixels(shape: Shape, pixels: &[u8]) -> Result<Self> {
        Ok(Self::of(Inputs::Pixels(shape, channels_last(shape, pixels)?.into())))
    }

    /// Inputs of the model's own shape, as `[example, channel, row, column]`. It takes them as they are.
    pub fn from_values(shape: Shape, values: &[f32]) -> Result<Self> {
        Ok(Self::of(Inputs::Values(shape, channels_last(shape, values)?.into())))
    }

    /// Picture files, which are decoded at each use.
    pub fn from_files(paths: Vec<PathBuf>) -> Self {
        Self::of(Inputs::Files(paths.into()))
    }

    /// Gives each example the index of its class, for [`Loss::CrossEntropy`].
    pub fn with_labels(self, labels: &[usize]) -> Result<Self> {
        ensure!(Data: labels.len() == self.len(), "there are {} labels for {} examples", labels.len(), self.len());
        let labels: Vec<_> = labels.iter().map(|&label| label.try_into().unwrap_or(i32::MAX)).collect();
        Ok(Self { labels: Some(labels.into()), ..self })
    }

    /// Gives each pixel of each example its class, as `[example, row, column]`. A pixel of 255 is ignored.
    ///
    /// A mask of `[height, width]` covers all of its picture, and is scaled to the model's output.
    pub fn with_masks(self, size: [usize; 2], masks: &[u8]) -> Result<Self> {
        let (count, pixels) = (self.len(), len([1, size[0], size[1]]));
        ensure!(
            Data: pixels > 0 && pixels.checked_mul(count) == Some(masks.len()),
            "there are {} mask values; expected {size:?} for each of {count} examples", masks.len()
        );
        room::require(masks.len(), "a copy of the masks")?;
        let masks = Masks::new(Store::Values(size, masks.into()), &masks::histogram(masks), false);
        Ok(Self { masks: Some(masks.into()), ..self })
    }

    pub(crate) fn has_masks(&self) -> bool {
        self.masks.is_some()
    }

    /// One more than the greatest class of a mask or a label.
    pub(crate) fn classes_needed(&self) -> usize {
        let of_labels =
            || self.labels.as_ref().and_then(|labels| labels.iter().max()).map_or(0, |&last| last as usize + 1);
        self.masks.as_ref().map_or_else(of_labels, |masks| masks.class_sizes.len())
    }

    /// The pixels of each class, or without masks its examples.
    pub(crate) fn class_sizes(&self) -> Vec<u64> {
        if let Some(masks) = &self.masks {
            return masks.class_sizes.clone();
        }
        let mut sizes = vec![0; self.classes_needed()];
        self.labels.iter().flat_map(|labels| labels.iter()).for_each(|&label| sizes[label as usize] += 1);
        sizes
    }

    /// The part of an example's mask that lies over this crop of an `input`, with the sides of `output`.
    pub(crate) fn mask(&self, index: usize, output: Shape, input: Shape, crop: Crop) -> Result<Vec<u8>> {
        let mask = self.masks.as_ref().expect("the examples were checked against the model").get(index)?;
        Ok(crop.of_target(&mask.pixels, mask.shape, output, input))
    }

    /// A random order in which each class is spread evenly, so that no batch pulls the model towards a few.
    ///
    /// If it `balances`, each class has an equal part. An example's second draw is its index plus the number of
    /// examples, and so on, so that each draw has random numbers of its own.
    pub(crate) fn shuffled(&self, random: &mut Random, balances: bool) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.len()).collect();
        random.shuffle(&mut order);
        let Some(labels) = &self.labels else { return order };
        order.sort_by_key(|&example| labels[example]);
        let mut placed = Vec::with_capacity(order.len());
        let classes = Vec::from_iter(order.chunk_by(|&a, &b| labels[a] == labels[b]));
        for (index, class) in classes.iter().enumerate() {
            let draws = if balances { (order.len() + index) / classes.len() } else { class.len() };
            let draw = |rank: usize| class[rank % class.len()] + rank / class.len() * order.len();
            placed.extend((0..draws).map(|rank| ((rank as f64 + random.between(0.0, 1.0)) / draws as f64, draw(rank))));
        }
        placed.sort_by(|a, b| a.0.total_cmp(&b.0));
        placed.into_iter().map(|(_, example)| example).collect()
    }

    /// Gives each example an output to aim for, in row-major order, for [`Loss::SquaredError`].
    ///
    /// For a picture file, a target with rows and columns lies over the central crop, as a mask does. If its sides are
    /// whole multiples or fractions of the input's, it is cropped and flipped with the picture, to the nearest value.
    /// With other targets, such as coordinates, pictures stay still unless [`augment`](crate::Settings::augment) is
    /// set.
    #[must_use]
    pub fn with_targets(self, targets: Vec<f32>) -> Self {
        Self { targets: Some(targets.into()), ..self }
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        match &self.inputs {
            Inputs::Pixels(shape, pixels) => pixels.len() / len(*shape),
            Inputs::Values(shape, values) => values.len() / len(*shape),
            Inputs::Files(paths) => paths.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shape of each, unless they are files.
    pub fn shape(&self) -> Option<Shape> {
        match self.inputs {
            Inputs::Pixels(shape, _) | Inputs::Values(shape, _) => Some(shape),
            Inputs::Files(_) => None,
        }
    }

    fn of(inputs: Inputs) -> Self {
        Self { inputs, labels: None, masks: None, targets: None }
    }

    /// Refuses examples that cannot become inputs of this shape.
    pub(crate) fn check_inputs(&self, input: Shape) -> Result<()> {
        let count = self.len();
        ensure!(Data: (1..1 << 30).contains(&count), "there are {count} examples; expected 1 to 2^30");
        match self.inputs {
            Inputs::Values(shape, _) => {
                ensure!(Data: shape == input, "the examples are {shape:?}, but the model takes {input:?}")
            }
            Inputs::Pixels(shape, _) if shape == input => {}
            _ => self.shape().into_iter().chain([input]).try_for_each(picture::check_channels)?,
        }
        Ok(())
    }

    pub(crate) fn has_targets(&self) -> bool {
        self.targets.is_some()
    }

    /// Refuses targets of another shape.
    pub(crate) fn check_targets(&self, shape: Shape) -> Result<()> {
        let (count, Some(values)) = (self.len(), self.targets.as_ref().map(|all| all.len())) else { return Ok(()) };
        ensure!(
            Data: values == count * len(shape),
            "there are {values} target values; expected {shape:?} for each of {count} examples"
        );
        Ok(())
    }

    /// The targets of these examples, channels-last.
    pub(crate) fn targets(&self, examples: Range<usize>, shape: Shape) -> Result<Vec<f32>> {
        let all = self.targets.as_deref().map_or(&[][..], Vec::as_slice);
        channels_last(shape, &all[examples.start * len(shape)..examples.end * len(shape)])
    }

    /// One example as a channels-last picture of the model's input shape. Only one from a file takes the `crop`.
    pub(crate) fn pixels(&self, index: usize, shape: Shape, preprocess: &Preprocess, crop: Crop) -> Result<Vec<u8>> {
        match &self.inputs {
            Inputs::Pixels(own, pixels) if *own == shape => Ok(row(pixels, shape, index).into()),
            Inputs::Pixels(own, pixels) => {
                let picture = picture::Picture { shape: *own, pixels: row(pixels, *own, index).into() };
                Ok(preprocess.fit(&picture, shape, Crop::Central))
            }
            Inputs::Files(paths) => Ok(preprocess.fit(&picture::read(&paths[index], Formats::All)?, shape, crop)),
            Inputs::Values(_, values) => Ok(preprocess.restore(row(values, shape, index))),
        }
    }

    /// One example as the model's channels-last input.
    pub(crate) fn input(&self, index: usize, shape: Shape, preprocess: &Preprocess) -> Result<Vec<f32>> {
        match &self.inputs {
            Inputs::Values(_, values) => Ok(row(values, shape, index).into()),
            _ => Ok(preprocess.normalised(&self.pixels(index, shape, preprocess, Crop::Central)?)),
        }
    }

    /// The file's name with that of its folder, or the example's number.
    pub(crate) fn name(&self, index: usize) -> String {
        let Inputs::Files(paths) = &self.inputs else { return format!("example {index}") };
        let path = &paths[index];
        path.ancestors().nth(2).and_then(|above| path.strip_prefix(above).ok()).unwrap_or(path).display().to_string()
    }

    fn hash(&self, hash: &mut Xxh3) {
        match &self.inputs {
            Inputs::Pixels(_, pixels) => hash.update(pixels),
            Inputs::Values(_, values) => hash.update(bytemuck::cast_slice(values)),
            Inputs::Files(paths) => hash_files(paths, hash),
        }
        if let Some(masks) = &self.masks {
            masks.class_sizes.iter().for_each(|size| hash.update(&size.to_le_bytes()));
            match &masks.store {
                Store::Values(_, values) => hash.update(values),
                Store::Files(paths) => hash_files(paths, hash),
            }
        }
        self.labels.iter().flat_map(|labels| labels.iter()).for_each(|label| hash.update(&label.to_le_bytes()));
    }
}

fn hash_files(paths: &[PathBuf], hash: &mut Xxh3) {
    for path in paths {
        hash.update(path.file_name().unwrap_or_default().as_encoded_bytes());
        hash.update(&path.metadata().map_or(0, |file| file.len()).to_le_bytes());
    }
}

impl fmt::Debug for Examples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Examples({})", self.len())
    }
}

/// The values in one example.
pub(crate) fn len(shape: Shape) -> usize {
    shape.into_iter().fold(1, usize::saturating_mul)
}

fn row<T>(all: &[T], shape: Shape, index: usize) -> &[T] {
    &all[index * len(shape)..][..len(shape)]
}

pub(crate) fn channels_last<T: Copy>(shape: Shape, values: &[T]) -> Result<Vec<T>> {
    ensure!(Data: len(shape) > 0 && values.len().is_multiple_of(len(shape)), "{} values are not a whole number of {shape:?}", values.len());
    room::require(size_of_val(values), "a copy of the examples")?;
    Ok(transposed(values, shape[0], len(shape) / shape[0]).into())
}

/// Examples to train on, others held out to test on, and the names of their classes.
#[derive(Clone, Debug)]
pub struct Dataset {
    train: Examples,
    test: Examples,
    final_test: Option<Examples>,
    classes: Vec<String>,
}

impl Dataset {
    /// Your own examples.
    pub fn new(train: Examples, test: Examples, classes: Vec<String>) -> Self {
        Self { train, test, final_test: None, classes }
    }

    /// 3,400 training and 1,000 test pictures of [Fashion-MNIST](https://github.com/zalandoresearch/fashion-mnist),
    /// copyright 2017 Zalando SE, under the MIT licence.
    pub fn sample() -> Result<Self> {
        idx::sample()
    }

    /// Reads a folder of MNIST-style IDX files, of pictures with a subfolder for each class, or of `images` and `masks`.
    ///
    /// For [`Loss::SquaredError`] the pictures need no subfolders. Without `train` and `val` or `test` folders, `seed`
    /// picks a fifth of each class to test on. Each picture is decoded once here; `warn` hears of those left out.
    pub fn open(folder: impl AsRef<Path>, loss: Loss, seed: u64, warn: &mut dyn FnMut(String)) -> Result<Self> {
        Self::read(folder.as_ref(), loss, seed, Formats::All, warn)
    }

    pub(crate) fn read(
        folder: &Path,
        loss: Loss,
        seed: u64,
        formats: Formats,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self> {
        let entries = folder::entries(folder)?;
        if let Some(data) = idx::open(folder, &entries)? {
            return Ok(data);
        }
        let pairs = if loss.classifies() { pairs::open(folder, seed, warn)? } else { None };
        pairs.map_or_else(|| folder::open(folder, &entries, loss.classifies(), seed, formats, warn), Ok)
    }

    /// The examples to score a model of these `classes` on, each with where they lie.
    ///
    /// They are the parts of a folder that [`open`](Self::open) would test on, or all of one that has no such parts.
    /// Subfolders go by the classes' names, and IDX labels and masks by their numbers.
    pub fn held_out(
        folder: impl AsRef<Path>,
        classes: &[String],
        warn: &mut dyn FnMut(String),
    ) -> Result<Vec<(PathBuf, Examples)>> {
        let (folder, entries) = (folder.as_ref(), folder::entries(folder.as_ref())?);
        if let Some(data) = idx::open(folder, &entries)? {
            return Ok(vec![(folder.into(), data.test)]);
        }
        let pairs = if classes.is_empty() { None } else { pairs::held_out(folder, classes.len(), warn)? };
        pairs.map_or_else(|| folder::held_out(folder, &entries, classes, warn), Ok)
    }

    /// The examples to train on.
    pub fn train(&self) -> &Examples {
        &self.train
    }

    /// The examples to test on.
    pub fn test(&self) -> &Examples {
        &self.test
    }

    /// Those of a `test` folder beside a `val` one, which a run scores only at its end.
    pub fn final_test(&self) -> Option<&Examples> {
        self.final_test.as_ref()
    }

    /// The name of each label.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Tells whether a resumed run has the data that it began with, wherever that now lies.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        [&self.train, &self.test].into_iter().for_each(|examples| examples.hash(&mut hash));
        format!("{:016x}", hash.digest())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_has_each_example_once_and_spreads_each_class_evenly() -> Result<()> {
        let labels = Vec::from_iter((0..400).map(|example| usize::from(example >= 300)));
        let examples = Examples::from_values([1, 1, 1], &[0.0; 400])?.with_labels(&labels)?;
        let [mut order, other] = [0, 1].map(|seed| examples.shuffled(&mut Random::new(seed, "order"), false));
        assert_ne!(order, other);
        for batch in order.chunks(40) {
            assert_eq!(batch.iter().filter(|&&example| labels[example] == 1).count(), 10);
        }
        order.sort_unstable();
        assert!(order.into_iter().eq(0..400));

        let draws = examples.shuffled(&mut Random::new(0, "order"), true);
        assert!(draws.chunks(40).all(|batch| batch.iter().map(|draw| labels[draw % 400]).sum::<usize>() == 20));
        assert_eq!(std::collections::HashSet::<_>::from_iter(draws).len(), 400);
        Ok(())
    }
}
