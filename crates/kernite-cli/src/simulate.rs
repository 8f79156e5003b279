//! `kernite simulate`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use kernite::Device;
use kernite_cells::{Config, Model, Run};

/// The steps between two updates of the progress bar.
const STRIDE: usize = 64;

#[derive(clap::Args)]
pub struct Arguments {
    /// field or cuba
    #[arg(long)]
    model: Model,
    /// Other sizes keep the mean number of inputs [default: 2500 for field, 4000 for cuba]
    #[arg(long, value_name = "N")]
    cells: Option<usize>,
    /// [default: 1000 for field, 10000 for cuba]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Fixes the network and, on one device, the run
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// A TOML file of the constants to change. Each run writes them all as config.toml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the results go [default: a new folder in runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace an earlier simulation in --out
    #[arg(long, requires = "out")]
    overwrite: bool,
}

pub fn run(arguments: &Arguments) -> crate::Result {
    let mut config = arguments.config.as_ref().map_or_else(|| Ok(Config::default()), Config::load)?;
    let cells = if arguments.model == Model::Field { &mut config.field.cells } else { &mut config.cuba.cells };
    *cells = arguments.cells.unwrap_or(*cells);
    if let Some(file) = arguments.out.iter().flat_map(|out| results(out)).next().filter(|_| !arguments.overwrite) {
        return Err(format!("{} is already there; choose another --out, or pass --overwrite", file.display()).into());
    }
    let (device, steps) = (Device::open(&arguments.device)?, arguments.steps.unwrap_or(arguments.model.usual_steps()));
    let mut run = Run::new(&device, arguments.model, &config, steps, arguments.seed)?;
    let folder = claim(arguments.out.as_deref())?;

    // A reader that goes away must not end the run.
    let (say, count) = (|text: String| drop(writeln!(io::stdout(), "{text}")), |count: usize| HumanCount(count as u64));
    let (start, name, model) = (run.summary(), device.name(), device.model());
    say(format!("Simulating {} cells with {} synapses on {name} ({model})", count(start.cells), count(start.synapses)));
    let style = ProgressStyle::with_template("[{bar:30}] {human_pos}/{human_len} steps  {eta} left")?;
    let bar = ProgressBar::new(steps as u64).with_style(style.progress_chars("=> "));
    while bar.position() < steps as u64 {
        bar.inc(run.advance(STRIDE)? as u64);
    }
    bar.finish_and_clear();

    results(&folder).try_for_each(fs::remove_file).map_err(|cause| cannot_write(&folder, &cause))?;
    run.save(&folder)?;
    let end = run.summary();
    let rate = end.mean_rate_hz.map(|rate| format!(", {rate:.2} Hz on average,")).unwrap_or_default();
    let (spikes, fired, steps) = (count(end.spikes), count(end.cells_fired), count(steps));
    say(format!("{spikes} spikes from {fired} cells{rate} in {steps} steps, which took {:.3} s", end.run_seconds));
    say(format!("The spikes, probes and report.html are in {}", folder.display()));
    Ok(())
}

/// The files of an earlier run.
fn results(folder: &Path) -> impl Iterator<Item = PathBuf> {
    Run::FILES.iter().map(|name| folder.join(name)).filter(|file| file.exists())
}

/// A folder that can be written: the chosen one, or a new one.
fn claim(chosen: Option<&Path>) -> crate::Result<PathBuf> {
    let root = chosen.unwrap_or(Path::new("runs"));
    fs::create_dir_all(root).and_then(|()| tempfile::tempfile_in(root)).map_err(|cause| cannot_write(root, &cause))?;
    if chosen.is_some() {
        return Ok(root.into());
    }
    let folders = (1u64..).map(|number| root.join(format!("simulation-{number}")));
    let mut attempts = folders.map(|folder| fs::create_dir(&folder).map(|()| folder));
    let made = attempts.find(|made| !matches!(made, Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists));
    Ok(made.expect("the numbers have no end").map_err(|cause| cannot_write(root, &cause))?)
}

fn cannot_write(folder: &Path, cause: &io::Error) -> String {
    format!("cannot write to the folder {}: {cause}", folder.display())
}
