//! `kernite run`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use kernite::{Device, bf16, f16};
use kernite_onnx::{Array, Dimension, ElementType, ModelFile, Precision, Session, StepTime, ValueInfo};

/// The most elements of a made-up input.
const MAX_MADE_UP: usize = 1 << 28;

/// A profile takes each step's best of this many runs.
const PROFILED_RUNS: usize = 7;

#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file
    model: PathBuf,
    /// An input from a .npy file, whose name may be left out if it is the only one. With none, all are made up
    #[arg(long = "input", short, value_name = "NAME=FILE")]
    inputs: Vec<String>,
    /// The sizes of a made-up input, or the size of a named axis such as batch=8. Free axes are 1 by default
    #[arg(long = "shape", value_name = "NAME=N,N,..")]
    shapes: Vec<String>,
    /// Write each output to NAME.npy in this folder
    #[arg(long, short, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Print the inputs, the outputs and anything unsupported, and run nothing
    #[arg(long, conflicts_with_all = ["inputs", "shapes", "out", "profile", "steps"])]
    info: bool,
    /// Print the time by operator
    #[arg(long)]
    profile: bool,
    /// Print the time of each step, with its engine and shapes
    #[arg(long)]
    steps: bool,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// f32, tf32, f16 or bf16
    #[arg(long, default_value = "f32")]
    precision: Precision,
}

pub fn run(arguments: &Arguments) -> crate::Result {
    let (file, mut out) = (ModelFile::open(&arguments.model)?, io::stdout());
    if arguments.info {
        return describe(&file, &mut out);
    }
    let inputs = inputs(arguments, file.inputs())?;
    let feeds = || inputs.iter().map(|(name, array)| (name, array));
    let (device, start) = (Device::open(&arguments.device)?, Instant::now());
    let session = Session::new(&device, file, arguments.precision)?;
    let outputs = session.run(feeds())?;
    let first = start.elapsed().as_secs_f64();
    let files = file_names(session.outputs());
    for ((info, array), file) in session.outputs().iter().zip(&outputs).zip(files) {
        let saved = arguments.out.as_ref().map(|folder| save(array, &folder.join(file))).transpose()?;
        writeln!(out, "{}: {array}{}", info.name.escape_debug(), saved.unwrap_or_default())?;
    }
    writeln!(out, "first answer in {first:.3} s on {}", device.name())?;
    if arguments.profile || arguments.steps {
        let mut steps = session.profile(feeds())?;
        for _ in 1..PROFILED_RUNS {
            steps
                .iter_mut()
                .zip(session.profile(feeds())?)
                .for_each(|(best, next)| best.time = best.time.min(next.time));
        }
        report(&steps, arguments.steps, &mut out)?;
    }
    Ok(())
}

fn describe(file: &ModelFile, out: &mut impl Write) -> crate::Result {
    let metadata = file.metadata();
    writeln!(out, "opset {}, written by {:?}", metadata.opset, metadata.producer)?;
    for (kind, values) in [("input ", file.inputs()), ("output", file.outputs())] {
        values.iter().try_for_each(|info| writeln!(out, "{kind} {}", info.to_string().escape_debug()))?;
    }
    match &file.unsupported_operators()[..] {
        [] => Ok(writeln!(out, "every operator is supported")?),
        lacking => Ok(writeln!(out, "unsupported operators: {}", lacking.join(", ").escape_debug())?),
    }
}

fn inputs(arguments: &Arguments, declared: &[ValueInfo]) -> crate::Result<Vec<(String, Array)>> {
    if arguments.inputs.is_empty() {
        let shapes = shapes(&arguments.shapes, declared)?;
        return declared.iter().map(|info| Ok((info.name.clone(), made_up(info, &shapes)?))).collect();
    }
    if !arguments.shapes.is_empty() {
        return Err("--shape is for made-up inputs, but --input gives real ones".into());
    }
    let read = |given: &String| {
        let named =
            declared.iter().find_map(|info| Some((&*info.name, given.strip_prefix(&info.name)?.strip_prefix('=')?)));
        let (name, path) = match (named, declared, given.split_once('=')) {
            (Some(named), ..) => named,
            (None, [only], split) if split.is_none() || Path::new(given).exists() => (&*only.name, &**given),
            (None, _, split) => split.ok_or_else(|| format!("--input is {given:?}; expected NAME=FILE"))?,
        };
        let bytes = fs::read(path).map_err(|cause| format!("{path}: {cause}"))?;
        Ok((name.into(), Array::from_npy(&bytes).map_err(|cause| format!("{path}: {cause}"))?))
    };
    arguments.inputs.iter().map(read).collect()
}

fn shapes<'a>(given: &'a [String], declared: &[ValueInfo]) -> crate::Result<BTreeMap<&'a str, Vec<usize>>> {
    let parse = |text: &'a String| {
        let malformed = || format!("--shape is {text:?}; expected such as x=1,3,224,224 or batch=8");
        let (name, sizes) = text.rsplit_once('=').ok_or_else(malformed)?;
        let sizes = sizes.trim().trim_matches(['[', ']', '(', ')']).split([',', 'x']).map(|size| size.trim().parse());
        let (name, sizes) = (name.trim(), sizes.collect::<Result<Vec<_>, _>>().map_err(|_| malformed())?);
        let mut axes = declared.iter().flat_map(|info| info.shape.iter().flatten());
        let is_axis = sizes.len() == 1 && axes.any(|axis| *axis == Dimension::Free(name.into()));
        match is_axis || declared.iter().any(|info| info.name == name) {
            true => Ok((name, sizes)),
            false => Err(format!("--shape is {text:?}, but the model has no such input or free axis").into()),
        }
    };
    given.iter().map(parse).collect()
}

/// Reals from 0 to 1, and otherwise ones, which serve as tokens, masks and lengths alike.
fn made_up(info: &ValueInfo, shapes: &BTreeMap<&str, Vec<usize>>) -> crate::Result<Array> {
    let size = |axis: &Dimension| match axis {
        Dimension::Fixed(size) => *size,
        Dimension::Free(name) => shapes.get(name.as_str()).map_or(1, |sizes| sizes[0]),
    };
    let declared = || info.shape.as_ref().map(|shape| shape.iter().map(size).collect());
    let sizes = shapes.get(info.name.as_str()).cloned().or_else(declared);
    let sizes = sizes.ok_or_else(|| format!("the input {:?} may have any shape; give one with --shape", info.name))?;
    let len = sizes.iter().fold(1, |len: usize, &size| len.saturating_mul(size));
    if len > MAX_MADE_UP {
        return Err(format!("{:?} would be {sizes:?}; the limit is {MAX_MADE_UP} made-up values", info.name).into());
    }
    let reals = (0..len as u64)
        .map(|index| (index.wrapping_pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f32 / 16_777_216.0);
    Ok(match info.element_type.unwrap_or(ElementType::F32) {
        ElementType::F16 => Array::from_vec(&sizes, reals.map(f16::from_f32).collect()),
        ElementType::BF16 => Array::from_vec(&sizes, reals.map(bf16::from_f32).collect()),
        ElementType::F32 => Array::from_vec(&sizes, reals.collect()),
        ElementType::F64 => Array::from_vec(&sizes, reals.map(f64::from).collect()),
        other => Array::from_bytes(other, &sizes, 1u64.to_le_bytes()[..other.size()].repeat(len)),
    }?)
}

/// A file for each output. Names lose what a path would read as its own, and stay distinct whatever the case.
fn file_names(outputs: &[ValueInfo]) -> Vec<String> {
    let mut names = Vec::<String>::new();
    for info in outputs {
        let plain = |letter: char| if letter.is_alphanumeric() || "-_.".contains(letter) { letter } else { '_' };
        let stem: String = info.name.trim_start_matches(['.', '/']).chars().take(60).map(plain).collect();
        let numbered = (2..).map(|number| format!("{stem}-{number}.npy"));
        let mut candidates = [format!("{stem}.npy")].into_iter().chain(numbered);
        names.extend(candidates.find(|name| names.iter().all(|taken| taken.to_lowercase() != name.to_lowercase())));
    }
    names
}

/// Replaces the file in one step, and says where it is.
fn save(array: &Array, path: &Path) -> crate::Result<String> {
    let (folder, bytes) = (path.parent().unwrap_or(path), array.to_npy()?);
    let write = || {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(&bytes)?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    write().map_err(|cause| format!("{}: {cause}", path.display()))?;
    Ok(format!(" in {}", path.display()))
}

fn report(steps: &[StepTime], lists_steps: bool, out: &mut impl Write) -> io::Result<()> {
    let (mut operators, ms) = (BTreeMap::<&str, (usize, Duration)>::new(), |time: Duration| time.as_secs_f64() * 1e3);
    for StepTime { operator, node, detail, time, .. } in steps {
        let (count, sum) = operators.entry(operator).or_default();
        (*count, *sum) = (*count + 1, *sum + *time);
        if lists_steps {
            writeln!(out, "{:9.3} ms  {operator} {node:?}  {detail}", ms(*time))?;
        }
    }
    let (mut rows, total) = (Vec::from_iter(operators), steps.iter().map(|step| step.time).sum());
    rows.sort_by_key(|(_, (_, time))| std::cmp::Reverse(*time));
    writeln!(out, "{:24} {:>6} {:>10} {:>6}", "operator", "steps", "ms", "share")?;
    rows.push(("total", (steps.len(), total)));
    rows.into_iter().try_for_each(|(operator, (count, time))| {
        writeln!(out, "{operator:24} {count:6} {:10.3} {:5.1}%", ms(time), 100.0 * ms(time) / ms(total).max(1e-9))
    })
}
