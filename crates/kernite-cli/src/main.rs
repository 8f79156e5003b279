//! The `kernite` command.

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
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices => devices::run(),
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
