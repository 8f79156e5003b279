//! The `kernite` program.

fn main() -> std::process::ExitCode {
    kernite_cli::run(std::env::args_os())
}
