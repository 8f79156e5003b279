//! MNIST's IDX files, gzipped or not.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use super::{Dataset, Examples, Inputs};
use crate::error::{Result, cannot, ensure, error};
use crate::room::has_room;

const MAX_BYTES: usize = 1 << 31;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

const FASHION_CLASSES: [&str; 10] =
    ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"];

struct Idx {
    name: String,
    sizes: Vec<usize>,
    bytes: Vec<u8>,
}

pub(super) fn sample() -> Result<Dataset> {
    macro_rules! built_in {
        ($($name:literal),+) => { [$(read($name, &include_bytes!(concat!("../../data/", $name))[..])?),+] };
    }
    let data = join(built_in!(
        "train-images-idx3-ubyte.gz",
        "train-labels-idx1-ubyte.gz",
        "t10k-images-idx3-ubyte.gz",
        "t10k-labels-idx1-ubyte.gz"
    ))?;
    Ok(Dataset { classes: FASHION_CLASSES.map(String::from).into(), ..data })
}

/// The data set among a folder's entries, unless none of them is an IDX file.
pub(super) fn open(folder: &Path, entries: &[PathBuf]) -> Result<Option<Dataset>> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_idx = |path: &&PathBuf| path.is_file() && name(path).trim_end_matches(".gz").ends_with("ubyte");
    // An archive beside what was unpacked from it is the same file.
    let is_unpacked = |path: &PathBuf| name(path).ends_with(".gz") && path.with_extension("").is_file();
    let files: Vec<_> = entries.iter().filter(is_idx).filter(|path| !is_unpacked(path)).collect();
    if files.is_empty() {
        return Ok(None);
    }
    let find = |parts: &[&str], content: &str| {
        let fits = |name: String| name.contains(content) && parts.iter().any(|part| name.contains(part));
        match files.iter().filter(|path| fits(name(path))).collect::<Vec<_>>()[..] {
            [path] => read(path.display(), BufReader::new(File::open(path).map_err(cannot("read", path))?)),
            [] => Err(error!(
                Data,
                "{} has no {}-{content}-idx{}-ubyte",
                folder.display(),
                parts[0],
                if content == "images" { 3 } else { 1 }
            )),
            [first, second, ..] => Err(error!(
                Data,
                "both {} and {} could be the {} {content}; keep one",
                first.display(),
                second.display(),
                parts[0]
            )),
        }
    };
    let (train, test) = (["train"], ["t10k", "test"]);
    join([find(&train, "images")?, find(&train, "labels")?, find(&test, "images")?, find(&test, "labels")?]).map(Some)
}

fn read(name: impl Display, mut file: impl BufRead) -> Result<Idx> {
    let is_gzipped = file.fill_buf().is_ok_and(|start| start.starts_with(&GZIP_MAGIC));
    let mut file: Box<dyn Read> = if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    // The buffer grows with what is there, not with what the header claims.
    let mut next = |most: usize| {
        let mut bytes = Vec::new();
        let read = file.by_ref().take(most as u64).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|cause| error!(Data, "{name} is truncated or damaged: {cause}"))
    };
    let [0, 0, 8, rank @ 1..=4] = next(4)?[..] else {
        return Err(error!(Data, "{name} is not an IDX file of unsigned bytes"));
    };
    let sizes: Vec<_> =
        next(4 * usize::from(rank))?.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    ensure!(Data: sizes.len() == usize::from(rank), "{name} is truncated within its header");
    let len = sizes.iter().copied().fold(1, usize::saturating_mul);
    ensure!(Data: (1..=MAX_BYTES).contains(&len), "{name} has sizes {sizes:?}; expected 1 to {MAX_BYTES} values");
    // The buffer may have doubled when its values are copied out of it.
    ensure!(Data: has_room(3 * len as u64), "the host has no room to read the {len} values of {name}");
    let bytes = next(len + 1)?;
    ensure!(Data: bytes.len() >= len, "{name} is truncated: it has {} of {len} values", bytes.len());
    ensure!(Data: bytes.len() == len, "{name} has more than the {len} values that its header states");
    Ok(Idx { name: name.to_string(), sizes, bytes })
}

fn join([train, train_labels, test, test_labels]: [Idx; 4]) -> Result<Dataset> {
    let names = [&train.name, &test.name].map(String::clone);
    let (train, test) = (labelled(train, &train_labels)?, labelled(test, &test_labels)?);
    let [ours, theirs] = [&train, &test].map(|examples| examples.shape().unwrap_or_default());
    ensure!(Data: ours == theirs, "{} holds pictures of {theirs:?}, but {} of {ours:?}", names[1], names[0]);
    let [last, tested] = [&train_labels, &test_labels].map(|labels| labels.bytes.iter().copied().max().unwrap_or(0));
    ensure!(Data: tested <= last, "{} has the label {tested}, but {} goes up to {last}", test_labels.name, train_labels.name);
    Ok(Dataset { train, test, final_test: None, classes: (0..=last).map(|label| label.to_string()).collect() })
}

fn labelled(images: Idx, labels: &Idx) -> Result<Examples> {
    let Idx { name, sizes, bytes } = images;
    let (count, shape) = match sizes[..] {
        [count, height, width] => (count, [1, height, width]),
        [count, height, width, channels @ (1 | 3)] => (count, [channels, height, width]),
        _ => {
            return Err(error!(
                Data,
                "{name} has sizes {sizes:?}; expected pictures, rows, columns and perhaps 3 colours"
            ));
        }
    };
    ensure!(Data: labels.sizes == [count], "{} has sizes {:?}, but {name} holds {count} pictures", labels.name, labels.sizes);
    Examples::of(Inputs::Pixels(shape, bytes.into()))
        .with_labels(&labels.bytes.iter().map(|&label| label.into()).collect::<Vec<_>>())
}
