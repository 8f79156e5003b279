//! Folders of pictures, as people have them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::{Dataset, Examples, Formats, in_parallel, picture};
use crate::error::{Result, cannot, ensure, error};
use crate::random::Random;

/// Files that are meant as pictures, so that one that cannot be read deserves a warning.
const EXTENSIONS: [&str; 18] = [
    "avif", "bmp", "gif", "heic", "heif", "jfif", "jpe", "jpeg", "jpg", "pam", "pbm", "pgm", "png", "pnm", "ppm",
    "tif", "tiff", "webp",
];
pub(super) const TRAIN_FOLDERS: [&str; 2] = ["train", "training"];
/// In order of preference.
pub(super) const TEST_FOLDERS: [&str; 5] = ["val", "valid", "validation", "test", "testing"];
/// Beside another of those, these are kept for the end of a run.
pub(super) const FINAL_FOLDERS: [&str; 2] = ["test", "testing"];
/// Alone in a test folder, these hold pictures of every class.
const UNLABELLED_FOLDERS: [&str; 4] = ["images", "unknown", "unlabeled", "unlabelled"];
const HELD_OUT: f64 = 0.2;

/// The readable pictures of each class. Without labels there is one class, with no name.
type Classes = BTreeMap<String, Vec<PathBuf>>;

/// What is in a folder, sorted, without hidden files or the folders that archivers and file servers add.
pub(super) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = listed.map_err(cannot("read the folder", folder))?;
    paths.retain(|path| !name(path).starts_with('.') && !["__MACOSX", "@eaDir"].contains(&&*name(path)));
    paths.sort();
    Ok(paths)
}

/// The first subfolder with one of these names, in any case.
pub(super) fn subfolder(folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let entries = entries(folder).ok()?;
    let named = |wanted| entries.iter().find(|path| name(path).eq_ignore_ascii_case(wanted) && path.is_dir());
    names.iter().find_map(|wanted| named(wanted)).cloned()
}

/// The files at any depth of a folder that are named as pictures, in order, without hidden ones.
pub fn find_pictures(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let mut pictures = Vec::new();
    collect(folder.as_ref(), &mut HashSet::new(), &mut pictures).map(|()| pictures)
}

pub(super) fn open(
    folder: &Path,
    entries: &[PathBuf],
    is_labelled: bool,
    seed: u64,
    formats: Formats,
    warn: &mut dyn FnMut(String),
) -> Result<Dataset> {
    let (train_folder, test_folders) = split(folder, entries, is_labelled, warn)?;
    let mut train = scan(train_folder, is_labelled, formats, warn)?;
    let test = match test_folders.first() {
        Some(test_folder) => scan(test_folder, is_labelled, formats, warn)?,
        None => train.iter_mut().map(|(class, paths)| (class.clone(), hold_out(paths, seed, class))).collect(),
    };
    ensure!(Data: test.values().any(|paths| !paths.is_empty()), "{} has too few pictures to hold any out for testing", folder.display());
    let classes: Vec<_> = train.keys().cloned().collect();
    let examples = |split| {
        let lacking = |class| {
            error!(Data, "the class {class:?} is tested on, but {} has no pictures of it", train_folder.display())
        };
        labelled(split, &classes).map_err(lacking)
    };
    // Earlier releases did not look at this folder, so nothing in it may stop a run.
    let last = test_folders.get(1).map(|last| scan(last, is_labelled, formats, warn).and_then(examples));
    let final_test =
        last.and_then(|last| last.map_err(|fault| warn(format!("leaving out the final test: {fault}"))).ok());
    let (train, test) = (examples(train)?, examples(test)?);
    Ok(Dataset { train, test, final_test, classes: if is_labelled { classes } else { Vec::new() } })
}

/// The folders that are not for training, or else all of it. With no `classes`, pictures need no labels.
pub(super) fn held_out(
    folder: &Path,
    entries: &[PathBuf],
    classes: &[String],
    warn: &mut dyn FnMut(String),
) -> Result<Vec<(PathBuf, Examples)>> {
    let is_labelled = !classes.is_empty();
    let (train, tests) = split(folder, entries, is_labelled, &mut drop)?;
    let read = |part: &Path| {
        let found = scan(part, is_labelled, Formats::All, warn)?;
        let examples = if is_labelled { labelled(found, classes) } else { labelled(found, &[String::new()]) };
        let unknown = |class| {
            let known = classes[..classes.len().min(10)].join(", ") + if classes.len() > 10 { " and more" } else { "" };
            error!(Data, "{} has the class {class:?}, but the model's classes are {known}", part.display())
        };
        Ok((part.into(), examples.map_err(unknown)?))
    };
    if tests.is_empty() { vec![train] } else { tests }.into_iter().map(read).collect()
}

/// The error is a class that is not among `classes`.
fn labelled(split: Classes, classes: &[String]) -> Result<Examples, String> {
    let (mut all, mut labels) = (Vec::new(), Vec::new());
    for (class, paths) in split {
        all.extend(paths);
        labels.resize(all.len(), classes.iter().position(|known| *known == class).ok_or(class)? as i32);
    }
    Ok(Examples { labels: Some(labels.into()), ..Examples::from_files(all) })
}

/// The folder to train on, and those to test on: after each epoch, unless a share is to be held out, and at the end.
fn split<'a>(
    folder: &'a Path,
    entries: &'a [PathBuf],
    is_labelled: bool,
    warn: &mut dyn FnMut(String),
) -> Result<(&'a Path, Vec<&'a Path>)> {
    let folders: Vec<_> = entries.iter().map(PathBuf::as_path).filter(|path| path.is_dir()).collect();
    let named = |wanted: &str| folders.iter().copied().find(|path| name(path).eq_ignore_ascii_case(wanted));
    let Some(train) = TRAIN_FOLDERS.into_iter().find_map(named) else { return Ok((folder, Vec::new())) };
    let tests: Vec<_> = TEST_FOLDERS.into_iter().filter_map(named).collect();
    if tests.is_empty() && folders.len() > 1 {
        // Alone among other folders, `train` is a class, as in a set of vehicles.
        if is_labelled && filled_folders(train)?.len() > 1 {
            warn(format!(
                "taking {} as one class; if its folders are the classes, give it as the data",
                train.display()
            ));
        }
        return Ok((folder, Vec::new()));
    }
    let mut usable = Vec::new();
    for &test in &tests {
        let is_catch_all = |class: &str| {
            let is_named_so = UNLABELLED_FOLDERS.iter().chain([&&*name(test)]).any(|it| class.eq_ignore_ascii_case(it));
            is_named_so && !train.join(class).exists()
        };
        let is_wanted =
            usable.is_empty() || (usable.len() == 1 && FINAL_FOLDERS.contains(&&*name(test).to_lowercase()));
        if is_wanted && (!is_labelled || filled_folders(test)?.iter().any(|class| !is_catch_all(class))) {
            usable.push(test);
        }
    }
    if let Some(test) = tests.first().filter(|_| usable.is_empty()) {
        let (test, train) = (test.display(), train.display());
        warn(format!("{test} has no folders of classes, so a fifth of {train} is held out to test on"));
    }
    Ok((train, usable))
}

/// The names of the subfolders that have pictures.
fn filled_folders(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in entries(folder)?.iter().filter(|entry| entry.is_dir()) {
        names.extend(find_pictures(entry)?.first().map(|_| name(entry)));
    }
    Ok(names)
}

/// Takes a share of a class away, and leaves at least one picture.
pub(super) fn hold_out<T: Ord>(paths: &mut Vec<T>, seed: u64, class: &str) -> Vec<T> {
    Random::new(seed, &format!("split {class}")).shuffle(paths);
    let count = ((paths.len() as f64 * HELD_OUT).round() as usize).max(1).min(paths.len() - 1);
    let mut held = paths.split_off(paths.len() - count);
    held.sort();
    held
}

fn scan(folder: &Path, is_labelled: bool, formats: Formats, warn: &mut dyn FnMut(String)) -> Result<Classes> {
    let (mut found, mut loose) = (Vec::new(), Vec::new());
    for entry in entries(folder)? {
        let mut paths = Vec::new();
        collect(&entry, &mut HashSet::from_iter(folder.canonicalize().ok()), &mut paths)?;
        match (is_labelled, entry.is_dir()) {
            (true, false) => loose.extend(paths),
            (true, true) if paths.is_empty() => warn(format!("skipping {}: it has no pictures", entry.display())),
            _ => found
                .extend(paths.into_iter().map(|path| (if is_labelled { name(&entry) } else { String::new() }, path))),
        }
    }
    ensure!(Data: !found.is_empty() || loose.is_empty(), "the pictures in {} are not in subfolders; a classifier needs one for each class", folder.display());
    loose.iter().for_each(|path| warn(format!("skipping {}: it is in no class's folder", path.display())));

    let mut classes = Classes::new();
    let outcomes = in_parallel(&found, |(_, path)| picture::read(path, formats).map(drop));
    for ((class, path), outcome) in found.into_iter().zip(outcomes) {
        match outcome {
            Ok(()) => classes.entry(class).or_default().push(path),
            Err(error) => warn(format!("skipping {error}")),
        }
    }
    ensure!(Data: !classes.is_empty(), "{} has neither IDX files nor pictures that can be read", folder.display());
    Ok(classes)
}

/// Adds the pictures at or under `path`. `seen` keeps a link from leading round in a circle.
fn collect(path: &Path, seen: &mut HashSet<PathBuf>, pictures: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() {
        let is_picture =
            path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)));
        pictures.extend(is_picture.then(|| path.to_owned()));
    } else if seen.insert(path.canonicalize().map_err(cannot("read the folder", path))?) {
        entries(path)?.iter().try_for_each(|entry| collect(entry, seen, pictures))?;
    }
    Ok(())
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
