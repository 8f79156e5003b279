//! The `kernite` command.

mod bench;
mod devices;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// What a subcommand returns. An error is printed as one line.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Convolutional networks on the CPU, CUDA and OpenCL.
#[derive(Parser)]
#[command(name = "kernite", version)]
enum Command {
    /// List the devices, and say why a back end is missing
    Devices,
    /// Time each convolution algorithm on one problem, and check it against f64
    Bench(bench::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices => devices::run(),
        Command::Bench(arguments) => bench::run(&arguments),
    };
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
