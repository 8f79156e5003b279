//! `kernite eval`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use kernite::Device;
use kernite_nn::{Blueprint, ClassScore, Dataset, Evaluation, Model, Precision, Predictor};
use serde_json::json;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder or its best.safetensors, a timm model's folder or a Hugging Face id
    #[arg(long)]
    model: String,
    /// A folder as for training. Its val and test folders are scored, or if it has none, all of it
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Print one JSON object for each part that is scored
    #[arg(long)]
    json: bool,
    /// The examples that run together
    #[arg(long, default_value = "32", value_name = "N")]
    batch_size: usize,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// f32, tf32, bf16 or f64
    #[arg(long, default_value = "f32")]
    precision: Precision,
}

pub fn run(arguments: &Arguments) -> crate::Result {
    let (device, (model, weights)) = (Device::open(&arguments.device)?, Blueprint::find(&arguments.model)?.load()?);
    let classes = Vec::from_iter((0..model.class_count()).map(|class| model.class(class)));
    let parts = Dataset::held_out(&arguments.data, &classes, &mut |warning| eprintln!("warning: {warning}"))?;
    let batch = parts.iter().map(|(_, examples)| examples.len()).fold(1, usize::max).min(arguments.batch_size);
    let predictor = Predictor::new(&device, &model, &weights, batch, arguments.precision)?;
    for (path, examples) in &parts {
        let describe = if arguments.json { as_json } else { as_table };
        writeln!(io::stdout(), "{}", describe(&model, path, &predictor.evaluate(examples)?))?;
    }
    Ok(())
}

/// The classes that occur or were predicted.
fn classes<'a>(model: &'a Model, scores: &'a Evaluation) -> impl Iterator<Item = (usize, String, &'a ClassScore)> {
    let each = scores.classes.iter().enumerate().filter(|(_, score)| score.iou().is_some());
    each.map(|(index, score)| (index, model.class(index), score))
}

fn as_json(model: &Model, path: &Path, scores: &Evaluation) -> String {
    let class = |(index, label, score): (usize, String, &ClassScore)| {
        let (recall, precision, iou) = (score.recall(), score.precision(), score.iou());
        json!({ "index": index, "label": label, "count": score.actual, "recall": recall, "precision": precision, "iou": iou })
    };
    let mut object = json!({ "data": path.to_string_lossy(), "examples": scores.verdicts.len(), "loss": scores.loss });
    if let Some(accuracy) = scores.accuracy {
        object["accuracy"] = accuracy.into();
        object["mean_recall"] = scores.mean_recall.into();
        object["classes"] = classes(model, scores).map(class).collect();
    }
    if let Some(mean_iou) = scores.mean_iou {
        object["mean_iou"] = mean_iou.into();
    }
    object.to_string()
}

fn as_table(model: &Model, path: &Path, scores: &Evaluation) -> String {
    let percent = |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.2}%", 100.0 * share));
    let mut text = format!("{}: {} pictures  loss {:.4}", path.display(), scores.verdicts.len(), scores.loss);
    for (name, share) in
        [("accuracy", scores.accuracy), ("mean recall", scores.mean_recall), ("mean IoU", scores.mean_iou)]
    {
        text.extend(share.map(|_| format!("  {name} {}", percent(share))));
    }
    if scores.accuracy.is_none() {
        return text;
    }
    let line = |[count, recall, precision, iou]: [String; 4], class: &str| {
        let iou = if model.segments() { format!("{iou:>9}") } else { String::new() };
        format!("\n{count:>11}{recall:>9}{precision:>11}{iou}  {class}")
    };
    let unit = if model.segments() { "pixels" } else { "pictures" };
    text += &line([unit, "recall", "precision", "IoU"].map(String::from), "class");
    text.extend(classes(model, scores).map(|(_, label, score)| {
        line(
            [score.actual.to_string(), percent(score.recall()), percent(score.precision()), percent(score.iou())],
            &label,
        )
    }));
    text
}
