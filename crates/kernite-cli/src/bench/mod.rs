//! `kernite bench`.

mod measure;
mod problem;

use std::io::{self, Write};

use indicatif::HumanBytes;
use kernite::Device;
use serde_json::json;

use self::measure::Row;
use self::problem::Problem;

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(after_help = problem::SYNTAX)]
pub struct Arguments {
    /// The convolution, as described below
    #[arg(required = true)]
    problem: Vec<String>,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// Time every engine, and not only the cost model's choice in each family
    #[arg(long)]
    engines: bool,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> crate::Result {
    let problem: Problem =
        arguments.problem.join(" ").parse().map_err(|reason| format!("{reason} (see `kernite bench --help`)"))?;
    let device = Device::open(&arguments.device)?;
    let rows = measure::rows(&device, &problem, arguments.engines)?;
    // Every family is credited with the operations of the direct method.
    let [_, w, y] = problem.tensors()?;
    let gigaflop = 2e-9 * y.len() as f64 * (w.len() / w.sizes()[0]) as f64;

    let mut out = io::stdout();
    if arguments.json {
        let algorithms = Vec::from_iter(rows.iter().map(|row| as_json(row, gigaflop)));
        let (name, model, problem) = (device.name(), device.model(), problem.to_string());
        let report = json!({"version": JSON_VERSION, "problem": problem, "device": name, "model": model, "algorithms": algorithms});
        return Ok(writeln!(out, "{report:#}")?);
    }
    writeln!(out, "{problem}\non {}, {}\n", device.name(), device.model())?;
    writeln!(out, "  {:<18}{:>10}{:>10}{:>12}{:>9}  engine", "algorithm", "time", "GFLOP/s", "workspace", "error")?;
    for Row { algorithm, outcome } in &rows {
        match outcome {
            Ok(run) => {
                let (mark, rate) = (if run.is_default { '*' } else { ' ' }, gigaflop / run.time.as_secs_f64());
                let (time, workspace) = (format!("{:.2?}", run.time), HumanBytes(run.workspace as u64).to_string());
                let (error, engine) = (run.error, &run.engine);
                writeln!(out, "{mark} {algorithm:<18}{time:>10}{rate:>10.1}{workspace:>12}{error:>9.1e}  {engine}")?;
            }
            Err(reason) => writeln!(out, "  {algorithm:<18}declines: {reason}")?,
        }
    }
    Ok(writeln!(out, "\n* is the default. The error is the largest difference from f64, over the largest output.")?)
}

fn as_json(Row { algorithm, outcome }: &Row, gigaflop: f64) -> serde_json::Value {
    match outcome {
        Ok(run) => json!({
            "algorithm": algorithm.to_string(),
            "engine": run.engine,
            "default": run.is_default,
            "seconds": run.time.as_secs_f64(),
            "estimated_seconds": run.estimate.as_secs_f64(),
            "gflops": gigaflop / run.time.as_secs_f64(),
            "workspace_bytes": run.workspace,
            "error": run.error,
        }),
        Err(reason) => json!({"algorithm": algorithm.to_string(), "declined": reason}),
    }
}
