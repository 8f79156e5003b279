//! Folders of pictures and their masks, which pair by name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{FINAL_FOLDERS, TEST_FOLDERS, TRAIN_FOLDERS, hold_out, subfolder};
use super::masks::{Histogram, IGNORED, Masks, Store, histogram};
use super::{Dataset, Examples, Formats, find_pictures, in_parallel, picture};
use crate::error::{Result, ensure, error};

/// A folder of pictures, and that of their masks.
struct Part {
    images: PathBuf,
    masks: PathBuf,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    picture: PathBuf,
    mask: PathBuf,
    counts: Histogram,
}

impl Part {
    fn within(folder: &Path) -> Option<Self> {
        Some(Self { images: subfolder(folder, &["images"])?, masks: subfolder(folder, &["masks"])? })
    }

    /// As `train/images` or as `images/train`.
    fn named(folder: &Path, names: &[&str]) -> Option<Self> {
        subfolder(folder, names).and_then(|part| Self::within(&part)).or_else(|| {
            let Self { images, masks } = Self::within(folder)?;
            Some(Self { images: subfolder(&images, names)?, masks: subfolder(&masks, names)? })
        })
    }

    /// Decodes every picture and mask, so that a fault is found before training.
    fn scan(&self, warn: &mut dyn FnMut(String)) -> Result<Vec<Pair>> {
        let (mut masks, mut found, mut lacking) = (by_name(&self.masks)?, Vec::new(), Vec::new());
        for (name, picture) in by_name(&self.images)? {
            let mut with_suffix = name.clone().into_os_string();
            with_suffix.push("_mask");
            match masks.remove(&name).or_else(|| masks.remove(Path::new(&with_suffix))) {
                Some(mask) => found.push((picture, mask)),
                None => lacking.push(picture),
            }
        }
        if let [first, others @ ..] = &lacking[..] {
            let others = Vec::from_iter(others.iter().take(5).map(|path| format!(", nor has {}", path.display())));
            let all = if lacking.len() > 6 { format!("; {} lack one in all", lacking.len()) } else { String::new() };
            let (first, masks) = (first.display(), self.masks.display());
            return Err(error!(Data, "{first} has no mask of its name in {masks}{}{all}", others.concat()));
        }
        masks.values().for_each(|mask| warn(format!("skipping {}: no picture has its name", mask.display())));
        let check = |(picture, mask): &(PathBuf, PathBuf)| {
            let [_, height, width] = match picture::read(picture, Formats::All) {
                Ok(picture) => picture.shape,
                Err(unreadable) => return Ok(Err(unreadable)),
            };
            let picture::Picture { shape: [_, rows, columns], pixels } = picture::read_mask(mask)?;
            ensure!(
                Data: (rows, columns) == (height, width),
                "the mask {} is {columns} x {rows}, but {} is {width} x {height}", mask.display(), picture.display()
            );
            Ok(Ok(Pair { picture: picture.clone(), mask: mask.clone(), counts: histogram(&pixels) }))
        };
        let mut pairs = Vec::new();
        for outcome in in_parallel(&found, check) {
            pairs.extend(outcome?.map_err(|unreadable| warn(format!("skipping {unreadable}"))));
        }
        ensure!(Data: !pairs.is_empty(), "{} has no pictures that can be read", self.images.display());
        Ok(pairs)
    }
}

/// The pictures of a folder, by their paths within it less the extension.
fn by_name(folder: &Path) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let mut named = BTreeMap::new();
    for path in find_pictures(folder)? {
        if let Some(other) = named.insert(path.strip_prefix(folder).unwrap_or(&path).with_extension(""), path.clone()) {
            return Err(error!(Data, "{} and {} have the same name; keep one", other.display(), path.display()));
        }
    }
    Ok(named)
}

/// The part to train on, and those to test on: after each epoch, and at the end.
fn parts(folder: &Path) -> Option<(Part, Option<Part>, Option<Part>)> {
    let Some(train) = Part::named(folder, &TRAIN_FOLDERS) else { return Some((Part::within(folder)?, None, None)) };
    let test = TEST_FOLDERS.iter().find_map(|name| Part::named(folder, &[name]));
    let last =
        Part::named(folder, &FINAL_FOLDERS).filter(|last| test.as_ref().is_some_and(|test| test.images != last.images));
    Some((train, test, last))
}

fn total<'a>(pairs: impl IntoIterator<Item = &'a Pair>) -> Histogram {
    pairs.into_iter().fold([0; 256], |sums, pair| std::array::from_fn(|value| sums[value] + pair.counts[value]))
}

fn is_binary(counts: &Histogram) -> bool {
    counts[1..IGNORED.into()].iter().all(|&count| count == 0)
}

/// Whether dozens of values, up to nearly white, together have fewer pixels than white alone.
fn has_soft_edges(counts: &Histogram) -> bool {
    let greys = &counts[1..IGNORED.into()];
    greys.iter().filter(|&&count| count > 0).count() >= 24
        && greys[240..].iter().any(|&count| count > 0)
        && greys.iter().sum::<u64>() < counts[usize::from(IGNORED)]
}

/// Refuses a class number of `classes` or more.
fn examples(pairs: &[Pair], is_binary: bool, classes: usize) -> Result<Examples> {
    for Pair { mask, counts, .. } in pairs {
        if let Some(class) = (classes..IGNORED.into()).find(|&class| counts[class] > 0) {
            let (mask, last) = (mask.display(), classes - 1);
            return Err(error!(Data, "the mask {mask} has class {class}, but the classes trained on go up to {last}"));
        }
    }
    let (pictures, masks) = pairs.iter().map(|pair| (pair.picture.clone(), pair.mask.clone())).unzip();
    let masks = Masks::new(Store::Files(masks), &total(pairs), is_binary);
    Ok(Examples { masks: Some(Arc::new(masks)), ..Examples::from_files(pictures) })
}

/// The data set, unless the folder has no pictures with masks.
pub(super) fn open(folder: &Path, seed: u64, warn: &mut dyn FnMut(String)) -> Result<Option<Dataset>> {
    let Some((train, test, last)) = parts(folder) else { return Ok(None) };
    let mut train = train.scan(warn)?;
    let test = test.map(|test| test.scan(warn)).transpose()?;
    let counts = total(train.iter().chain(test.iter().flatten()));
    let test = test.unwrap_or_else(|| hold_out(&mut train, seed, "masks"));
    ensure!(Data: !test.is_empty(), "{} has too few pictures to hold any out for testing", folder.display());
    let is_binary = is_binary(&counts);
    let classes = Masks::new(Store::Files(Vec::new()), &counts, is_binary).class_sizes.len();
    ensure!(Data: classes > 1, "the masks in {} show no class but 0", folder.display());
    let last = last.map(|last| examples(&last.scan(warn)?, is_binary, classes)).transpose()?;
    let (train, test) = (examples(&train, is_binary, classes)?, examples(&test, is_binary, classes)?);
    let sizes = train.class_sizes();
    if has_soft_edges(&counts) {
        warn(format!(
            "the masks look black and white with soft edges, but each grey counts as one of {classes} classes, and \
             white is ignored; for two classes, keep only 0 and 255"
        ));
    } else if let absent @ [first, ..] =
        &Vec::from_iter((0..classes).filter(|&class| sizes.get(class).is_none_or(|&size| size == 0)))[..]
    {
        warn(format!(
            "the masks number {classes} classes, but {} of them, from class {first} on, have no pixel to train on",
            absent.len()
        ));
    }
    Ok(Some(Dataset { train, test, final_test: last, classes: (0..classes).map(|class| class.to_string()).collect() }))
}

/// The parts that are not for training, or else all of it. Nothing, if the folder has no pictures with masks.
pub(super) fn held_out(
    folder: &Path,
    classes: usize,
    warn: &mut dyn FnMut(String),
) -> Result<Option<Vec<(PathBuf, Examples)>>> {
    let Some((train, test, last)) = parts(folder) else { return Ok(None) };
    let read = |part: Part| {
        let pairs = part.scan(warn)?;
        Ok((part.images, examples(&pairs, classes == 2 && is_binary(&total(&pairs)), classes)?))
    };
    [test.unwrap_or(train)].into_iter().chain(last).map(read).collect::<Result<_>>().map(Some)
}
