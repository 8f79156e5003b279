//! `kernite export`.

use std::io::{self, Write};
use std::path::PathBuf;

use kernite_nn::Blueprint;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder or its best.safetensors, a timm model's folder or a Hugging Face id
    #[arg(long)]
    model: String,
    /// The file to write, such as model.onnx
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(Arguments { model, out }: &Arguments) -> crate::Result {
    // A slip of the shell's completion must not cost a run its weights.
    if out.exists() && out.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("onnx")) {
        return Err(format!("{} is there already, and only a .onnx file is replaced", out.display()).into());
    }
    let (model, weights) = Blueprint::find(model)?.load()?;
    model.export(&weights, out)?;
    let [channels, height, width] = model.input();
    Ok(writeln!(io::stdout(), "Wrote {}, which takes [batch, {channels}, {height}, {width}]", out.display())?)
}
