//! The `kernite` command, as a function that its program and the Python package both call.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator;
mod bench;
mod cluster;
mod devices;
mod eval;
mod export;
mod interruption;
mod predict;
mod profile;
mod progress;
mod run;
mod segment;
mod simulate;
mod time;
mod train;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use clap::Parser;

/// What a subcommand returns. An error is printed as one line.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Neural networks on the CPU, CUDA and OpenCL.
#[derive(Parser)]
#[command(name = "kernite", version)]
enum Command {
    /// List the devices, and say why a back end is missing
    Devices,
    /// Run an ONNX model, describe it or profile it
    Run(run::Arguments),
    /// Train a network, and write its weights, metrics and report to a folder
    Train(Box<train::Arguments>),
    /// Say what a trained network sees in pictures
    Predict(predict::Arguments),
    /// Score a trained network on pictures with labels or masks
    Eval(eval::Arguments),
    /// Write a trained network as an ONNX file
    Export(export::Arguments),
    /// Time a network's training step or prediction on made-up data
    Time(time::Arguments),
    /// Time each convolution algorithm on one problem, and check it against f64
    Bench(bench::Arguments),
    /// Simulate a network of spiking cells, and write its spikes, probes and report to a folder
    Simulate(simulate::Arguments),
    /// Run a command with Kernite in place of cuDNN (in the Python package)
    Exec(ForPython),
    /// Put Kernite in place of a Python environment's cuDNN, or take it out again (in the Python package)
    Cudnn(ForPython),
}

/// The arguments of a subcommand that the Python package takes before they get here.
#[derive(clap::Args)]
struct ForPython {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Runs a command line, whose first word is the program. It may end the process, and takes over its signals.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    allocator::fit_to_limit();
    let (command, compilations) = (Command::parse_from(arguments), progress::Compilations::watch());
    let outcome = match command {
        Command::Devices => devices::run(),
        Command::Run(arguments) => run::run(&arguments),
        Command::Train(arguments) => cluster::join(|cluster| train::run(*arguments, cluster)),
        Command::Predict(arguments) => predict::run(&arguments),
        Command::Eval(arguments) => eval::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Time(arguments) => time::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Simulate(arguments) => simulate::run(&arguments),
        Command::Exec(_) | Command::Cudnn(_) => {
            Err("only the Python package's `kernite` has this subcommand; see docs/python.md".into())
        }
    };
    drop(compilations);
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
