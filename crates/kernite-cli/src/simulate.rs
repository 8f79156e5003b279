//! `kernite simulate`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use indicatif::{HumanCount, ProgressStyle};
use kernite::Device;
use kernite_cells::{Config, Folder, Model, Run};

/// The steps between two updates of the progress bar.
const STRIDE: usize = 64;
const RUNS: &str = "runs";

#[derive(clap::Args)]
pub struct Arguments {
    /// field or cuba [default: as --config says]
    #[arg(long, required_unless_present = "config")]
    model: Option<Model>,
    /// Other sizes keep the mean number of inputs [default: 2500 for field, 4000 for cuba]
    #[arg(long, value_name = "N")]
    cells: Option<usize>,
    /// [default: as --config says, or 1000 for field, 10000 for cuba]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Fixes the network and, on one device, the run [default: as --config says, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// A TOML file of the settings to change. A run's own config.toml repeats it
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
    let model = config.model(arguments.model).map_err(|cause| match &arguments.config {
        Some(file) => format!("{}: {cause}", file.display()),
        None => cause.to_string(),
    })?;
    let cells = if model == Model::Field { &mut config.field.cells } else { &mut config.cuba.cells };
    *cells = arguments.cells.unwrap_or(*cells);
    let steps = arguments.steps.or(config.steps()).unwrap_or(model.usual_steps());
    let seed = arguments.seed.or(config.seed()).unwrap_or(0);
    // A folder that is there is refused before the slow work, and a new one is made only for a run that starts.
    let held = arguments.out.as_ref().is_some_and(|out| out.exists()).then(|| claim(arguments)).transpose()?;
    let device = Device::open(&arguments.device)?;
    let mut run = Run::new(&device, model, &config, steps, seed)?;
    let folder = held.map_or_else(|| claim(arguments), Ok)?;

    // A reader that goes away must not end the run.
    let (say, count) = (|text: String| drop(writeln!(io::stdout(), "{text}")), |count: usize| HumanCount(count as u64));
    let (start, name, model) = (run.summary(), device.name(), device.model());
    say(format!("Simulating {} cells with {} synapses on {name} ({model})", count(start.cells), count(start.synapses)));
    let style = ProgressStyle::with_template("[{bar:30}] {human_pos}/{human_len} steps  {eta} left")?;
    let bar = crate::progress::bar(steps).with_style(style.progress_chars("=> "));
    while bar.position() < steps as u64 {
        bar.inc(run.advance(STRIDE)? as u64);
    }
    bar.finish_and_clear();

    run.save(folder.path())?;
    let end = run.summary();
    let rate = end.mean_rate_hz.map(|rate| format!(", {rate:.2} Hz on average,")).unwrap_or_default();
    let (spikes, fired, steps) = (count(end.spikes), count(end.cells_fired), count(steps));
    say(format!("{spikes} spikes from {fired} cells{rate} in {steps} steps, which took {:.3} s", end.run_seconds));
    say(format!("The spikes, probes and report.html are in {}", folder.path().display()));
    Ok(())
}

/// The chosen folder, or a new one.
fn claim(arguments: &Arguments) -> crate::Result<Folder> {
    let path = arguments.out.clone().map_or_else(|| numbered(Path::new(RUNS)), Ok);
    let path = path.map_err(|cause| format!("cannot write to the folder {RUNS}: {cause}"))?;
    Ok(Folder::claim(path, arguments.overwrite)?)
}

fn numbered(root: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(root)?;
    let folders = (1u64..).map(|number| root.join(format!("simulation-{number}")));
    let mut attempts = folders.map(|folder| fs::create_dir(&folder).map(|()| folder));
    let made = attempts.find(|made| !matches!(made, Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists));
    made.expect("the numbers have no end")
}
