//! `kernite train`.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use kernite_nn::run::{Destination, Environment, Metrics, Recipe, Run};
use kernite_nn::{Loss, Optimizer, Precision, Progress, Schedule};

use crate::cluster::{self, Cluster};
use crate::interruption::Interruption;
use crate::{profile, progress};

#[derive(clap::Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub struct Arguments {
    /// cnn (the default), alexnet, unet, autoencoder, one of timm's names such as resnet50, a TOML file, a run's
    /// folder or a Hugging Face id
    #[arg(long)]
    model: Option<String>,
    /// A safetensors file to start from
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// A folder of IDX files, of pictures with a subfolder for each class, or of images/ and masks/ [default: a sample of Fashion-MNIST]
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// The folder for the run [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Continue the run in --out, with the options that it began with
    #[arg(long, requires = "out", conflicts_with = "overwrite")]
    resume: bool,
    /// Replace the run in --out
    #[arg(long, requires = "out")]
    overwrite: bool,
    /// Passes over the data [default: 5]
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Examples in a batch, on each process [default: 128, or 32 for pictures]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Fixes the first weights, the split, the order, the crops and dropout [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// f32 (the default), tf32 or bf16
    #[arg(long, value_parser = stored_precision)]
    precision: Option<Precision>,
    /// adam (the default), adamw, amsgrad, sgd or adadelta
    #[arg(long)]
    optimizer: Option<Optimizer>,
    /// The learning rate [default: 0.001, or 0.01 for sgd and 1 for adadelta; half of that from trained weights]
    #[arg(long, alias = "lr")]
    rate: Option<f64>,
    /// A factor on the last layer's rate [default: 10 where it replaces a trained one, else 1]
    #[arg(long, value_name = "FACTOR")]
    head_rate_factor: Option<f64>,
    /// SGD's momentum [default: 0.9]
    #[arg(long)]
    momentum: Option<f64>,
    /// [default: 0.01 for adamw, else 0]
    #[arg(long, value_name = "DECAY")]
    weight_decay: Option<f64>,
    /// constant (the default), cosine, linear or step:EPOCHS:FACTOR
    #[arg(long)]
    schedule: Option<Schedule>,
    /// Raise the rate from 0 over this long at the start
    #[arg(long, value_name = "EPOCHS")]
    warmup: Option<f64>,
    /// Update the weights once in so many batches
    #[arg(long, value_name = "N")]
    accumulate: Option<usize>,
    /// Layers or blocks to keep as they are, such as conv1,bn1,layer1
    #[arg(long, value_name = "LAYERS", value_delimiter = ',')]
    freeze: Option<Vec<String>>,
    /// The side that pictures are brought to [default: the model's own]
    #[arg(long, value_name = "PIXELS")]
    image_size: Option<usize>,
    /// Train on central crops, with no random crop or flip
    #[arg(long)]
    no_augment: bool,
    /// Do not crop at random
    #[arg(long)]
    no_crop: bool,
    /// Do not mirror pictures
    #[arg(long)]
    no_flip: bool,
    /// Scale brightness, contrast and saturation by 1 give or take this, such as 0.4
    #[arg(long, alias = "colour-jitter", value_name = "STRENGTH")]
    color_jitter: Option<f64>,
    /// Mix pairs of examples, in shares drawn from Beta(ALPHA, ALPHA), such as 0.2
    #[arg(long, value_name = "ALPHA")]
    mixup: Option<f64>,
    /// Spread this share of each label over all classes, such as 0.1
    #[arg(long, value_name = "SHARE")]
    label_smoothing: Option<f64>,
    /// Make up for uneven classes: draw each equally often with a margin for rare ones, or weigh their pixels more
    #[arg(long)]
    balance: bool,
    /// cross-entropy, binary-cross-entropy or, with masks, dice [default: the model's own]
    #[arg(long)]
    loss: Option<Loss>,
    /// Stop once so many epochs in a row have not been the best
    #[arg(long, value_name = "EPOCHS")]
    patience: Option<usize>,
    /// Print each layer's time, gradient and weight change after each epoch
    #[arg(long)]
    profile: bool,
}

/// A checkpoint holds f32, so a run in f64 could not resume exactly.
fn stored_precision(text: &str) -> Result<Precision, &'static str> {
    text.parse().ok().filter(|&precision| precision != Precision::F64).ok_or("expected f32, tf32 or bf16")
}

impl Arguments {
    fn destination(&self) -> Destination {
        match self.out.clone() {
            Some(folder) if self.resume => Destination::Resume(folder),
            Some(folder) if self.overwrite => Destination::Overwrite(folder),
            Some(folder) => Destination::New(folder),
            None => Destination::Within("runs".into()),
        }
    }

    fn recipe(self) -> Recipe {
        let mut recipe = Recipe::default();
        macro_rules! copy {
            ($($option:ident),*) => { $(recipe.$option = self.$option;)* };
        }
        copy!(model, weights, data, image_size, epochs, batch_size, seed, precision, optimizer, rate, head_rate_factor);
        copy!(momentum, weight_decay, schedule, warmup, accumulate, freeze);
        copy!(color_jitter, mixup, label_smoothing, loss, patience);
        [recipe.augment, recipe.crop, recipe.flip] =
            [self.no_augment, self.no_crop, self.no_flip].map(|is_off| is_off.then_some(false));
        recipe.balance = self.balance.then_some(true);
        recipe
    }
}

pub fn run(arguments: Arguments, cluster: Cluster) -> crate::Result {
    let interruption = Interruption::watch()?;
    let (device, destination) = (cluster::open_device(&arguments.device)?, arguments.destination());
    let speaks = cluster.as_ref().is_none_or(|peers| peers.rank() == 0);
    let mut environment = Environment::default();
    (environment.peers, environment.profile) = (cluster, arguments.profile);
    // A reader that goes away must not end the training.
    let say = |text: String| drop(speaks.then(|| writeln!(io::stdout(), "{text}")));
    let mut warn = |warning| drop(speaks.then(|| writeln!(io::stderr(), "warning: {warning}")));
    let mut run = Run::open(&device, arguments.recipe(), &destination, &environment, &mut warn)?;

    interruption.defer();
    let folder = run.folder().map(|folder| folder.display().to_string()).unwrap_or_default();
    if let (done, epochs) = run.epochs()
        && done == epochs
    {
        let option = if run.is_out_of_patience() { "--patience" } else { "--epochs" };
        say(format!("The run in {folder} finished with epoch {done}; a greater {option} continues it"));
        return Ok(());
    }
    let [parameters, trained, tested] =
        [run.model().parameter_count(), run.data().train().len(), run.data().test().len()]
            .map(|count| HumanCount(count as u64));
    say(format!(
        "Training {parameters} parameters on {} ({}) with {trained} pictures, and {tested} to test on",
        device.name(),
        device.model()
    ));

    let style = ProgressStyle::with_template("{prefix}  [{bar:30}] {human_pos}/{human_len}  {msg}  {eta} left")?
        .progress_chars("=> ");
    while let (done, epochs) = run.epochs()
        && done < epochs
    {
        let bar = if speaks { progress::bar(run.data().train().len()) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.clone()).with_prefix(format!("epoch {}/{epochs}", done + 1));
        let mut shown = f64::NAN;
        let outcome = run.epoch(&mut |&Progress { done, loss, .. }| {
            if loss != std::mem::replace(&mut shown, loss) {
                bar.set_message(format!("loss {loss:.4}"));
            }
            bar.set_position(done as u64);
            if interruption.has_come() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        bar.finish_and_clear();
        let is_whole = outcome?.is_continue();
        if let Some(metrics) = run.history().last().filter(|_| is_whole) {
            say(format!("{}  {}", bar.prefix(), summary(metrics)));
            if environment.profile {
                say(profile::table(&run.take_profile()?));
            }
        }
        // Peers may stop only together, which the trainer arranges within an epoch.
        let stops_alone = environment.peers.is_none() && interruption.has_come() && done + 1 < run.epochs().1;
        if !is_whole || stops_alone {
            let advice = match run.has_earlier_run() {
                true => format!("interrupted within the first epoch; the earlier run is still in {folder}"),
                false => {
                    format!("interrupted; the run is saved, and `kernite train --resume --out {folder}` continues it")
                }
            };
            return if speaks { Err(advice.into()) } else { Ok(()) };
        }
    }
    if let Some((best, last)) = run.best_epoch().zip(run.history().last()) {
        if best != last.epoch {
            let stop = if run.is_out_of_patience() { "Out of patience. " } else { "" };
            say(format!("{stop}The best epoch was {best}; `--model {folder}/{}` takes its weights", run.best_file()));
        }
        if let Some(test) = last.final_test {
            say(format!("On the final test, epoch {best} has {}", score(test.loss, test.accuracy, test.mean_iou)));
        }
    }
    say(format!("The weights, metrics and report.html are in {folder}"));
    Ok(())
}

fn summary(&Metrics { train_loss, test_loss, test_accuracy, test_mean_iou, images_per_s, .. }: &Metrics) -> String {
    let test = score(test_loss, test_accuracy, test_mean_iou);
    format!("train loss {train_loss:.4}  test {test}  {} images/s", HumanCount(images_per_s.round() as u64))
}

fn score(loss: f64, accuracy: Option<f64>, mean_iou: Option<f64>) -> String {
    let share = mean_iou.map(|share| ("mean IoU", share)).or(accuracy.map(|share| ("accuracy", share)));
    share.map_or(format!("loss {loss:.4}"), |(name, share)| format!("{name} {:.2}%", 100.0 * share))
}
