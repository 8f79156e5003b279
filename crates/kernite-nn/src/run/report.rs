//! `report.html`: one page with no script and no links out.

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};

use super::chart::chart;
use super::{Metrics, Run};
use crate::data::Crop;
use crate::error::{Result, error};
use crate::{Evaluation, Loss, Predictor, Shape};

const MOST_CLASSES: usize = 30;
const MISTAKES: usize = 18;
/// From across the test set, and again from its worst.
const RECONSTRUCTIONS: usize = 6;

pub(super) fn page(run: &Run, history: &[Metrics], test: &Evaluation, predictor: &Predictor) -> Result<String> {
    let series = |value: fn(&Metrics) -> f64| history.iter().map(value).collect::<Vec<_>>();
    let mut charts =
        chart("Loss", &[("train", series(|line| line.train_loss)), ("test", series(|line| line.test_loss))]);
    let mut outcome = format!("Test loss {:.5}", test.loss);
    if let Some(accuracy) = test.accuracy {
        charts += &chart("Accuracy, %", &[("test", series(|line| 100.0 * line.test_accuracy.unwrap_or(0.0)))]);
        outcome = format!("Test accuracy {:.1}%", 100.0 * accuracy);
    }
    let mut worst: Vec<_> = (0..test.verdicts.len()).collect();
    worst.sort_by(|&a, &b| test.verdicts[b].loss.total_cmp(&test.verdicts[a].loss));
    let details = match run.model.loss {
        Loss::CrossEntropy => confusion(run, test) + &mistakes(run, test, &worst)?,
        Loss::SquaredError => reconstructions(run, test, &worst, predictor)?,
    };
    let plain = |value: serde_json::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let options = run.recipe.options().into_iter().map(|(name, value)| (name.replace('_', " "), plain(value)));
    let device = ("device".into(), format!("{} ({})", run.device.name(), run.device.model()));
    let options: String =
        options.chain([device]).map(|(name, value)| format!("<tr><th>{name}<td>{}", escape(&value))).collect();
    let credit = if run.recipe.data.is_none() {
        "<p><small>Pictures: Fashion-MNIST, © 2017 Zalando SE, MIT licence.</small>"
    } else {
        ""
    };
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title><style>{style}</style>\n<h1>{title}</h1>\n\
         <p><b>{outcome}</b> after epoch {epoch} of {epochs}. {parameters} parameters; {trained} training and {tested} test \
         pictures; {speed:.0} pictures a second.</p>\n{charts}\n{details}\n\
         <h2>Options</h2><table class=\"options\">{options}</table>{credit}\n</html>\n",
        title = escape(run.recipe.model.as_deref().unwrap_or_default()),
        style = include_str!("report.css"),
        epoch = history.len(),
        epochs = run.recipe.epoch_count(),
        parameters = run.model.parameter_count(),
        trained = run.data.train().len(),
        tested = run.data.test().len(),
        speed = history.last().map_or(0.0, |line| line.images_per_s),
    ))
}

fn confusion(run: &Run, test: &Evaluation) -> String {
    let pairs =
        || test.verdicts.iter().filter_map(|verdict| verdict.classified).map(|(label, guess)| (label, guess.index));
    let mut totals = vec![(0, 0); run.model.output()[0]];
    for (label, guess) in pairs() {
        totals[label].0 += 1;
        [label, guess].into_iter().for_each(|class| totals[class].1 += usize::from(label != guess));
    }
    let mut shown: Vec<_> = (0..totals.len()).collect();
    shown.sort_by_key(|&class| std::cmp::Reverse(totals[class].1));
    shown.truncate(MOST_CLASSES);
    shown.sort_unstable();
    let mut counts = vec![vec![0; shown.len()]; shown.len()];
    for (label, guess) in pairs() {
        if let (Ok(row), Ok(column)) = (shown.binary_search(&label), shown.binary_search(&guess)) {
            counts[row][column] += 1;
        }
    }

    let cut = if shown.len() < totals.len() {
        format!(" These are the {MOST_CLASSES} most confused of {} classes.", totals.len())
    } else {
        String::new()
    };
    let mut html =
        format!("<h2>Confusion matrix</h2><p>Rows are true classes and columns are predicted ones.{cut}</p>");
    html += "<div class=\"scroll\"><table class=\"matrix\"><thead><tr><th>";
    html.extend(shown.iter().map(|&class| format!("<th><span>{}</span>", escape(&run.model.class(class)))));
    html += "<tbody>";
    for (&label, counts) in shown.iter().zip(counts) {
        html += &format!("\n<tr><th>{}", escape(&run.model.class(label)));
        html.extend(shown.iter().zip(counts).map(|(&guess, count)| {
            let (hue, share) = (
                if guess == label { "31 111 178" } else { "209 102 15" },
                f64::from(count) / f64::from(totals[label].0),
            );
            if count == 0 {
                "<td>".into()
            } else {
                format!("<td style=\"background:rgb({hue}/{:.2})\">{count}", 0.6 * share.sqrt())
            }
        }));
    }
    html + "</table></div>"
}

fn mistakes(run: &Run, test: &Evaluation, worst: &[usize]) -> Result<String> {
    let classified = worst.iter().filter_map(|&index| Some((index, test.verdicts[index].classified?)));
    let figures =
        classified.filter(|(_, (label, guess))| *label != guess.index).take(MISTAKES).map(|(index, (label, guess))| {
            let [label, guessed] = [label, guess.index].map(|class| escape(&run.model.class(class)));
            figure(
                run,
                index,
                &[("input", pixels(run, index)?)],
                &format!("<b>{label}</b>, taken for {guessed} ({:.0}%)", 100.0 * guess.probability),
            )
        });
    let figures = figures.collect::<Result<String>>()?;
    Ok(gallery(
        "Worst mistakes",
        if figures.is_empty() { "There are none." } else { "The greatest loss comes first." },
        &figures,
    ))
}

fn reconstructions(run: &Run, test: &Evaluation, worst: &[usize], predictor: &Predictor) -> Result<String> {
    let figure = |index: usize| {
        let (input, preprocess) = (pixels(run, index)?, &run.model.preprocess);
        let output = preprocess.restore(&predictor.run_batch(&preprocess.normalised(&input))?);
        let error =
            input.iter().zip(&output).map(|(input, output)| input.abs_diff(*output).saturating_mul(2)).collect();
        figure(
            run,
            index,
            &[("input", input), ("output", output), ("error", error)],
            &format!("squared error {:.5}", test.verdicts[index].loss),
        )
    };
    let spread =
        (0..worst.len()).step_by(worst.len().div_ceil(RECONSTRUCTIONS)).map(figure).collect::<Result<String>>()?;
    let worst = worst.iter().copied().take(RECONSTRUCTIONS).map(figure).collect::<Result<String>>()?;
    let key = "Input, output, and twice their difference.";
    Ok(gallery("Reconstructions", key, &spread) + &gallery("Worst reconstructions", key, &worst))
}

fn gallery(title: &str, key: &str, figures: &str) -> String {
    format!("<h2>{title}</h2><p>{key}</p><div class=\"gallery\">{figures}</div>")
}

fn pixels(run: &Run, index: usize) -> Result<Vec<u8>> {
    run.data.test().pixels(index, run.model.input, &run.model.preprocess, Crop::Central)
}

fn figure(run: &Run, index: usize, pictures: &[(&str, Vec<u8>)], caption: &str) -> Result<String> {
    let image = |(name, pixels): &(&str, Vec<u8>)| {
        Ok(format!("<img alt=\"{name}\" src=\"data:image/png;base64,{}\">", png(run.model.input, pixels)?))
    };
    let (images, name) =
        (pictures.iter().map(image).collect::<Result<String>>()?, escape(&run.data.test().name(index)));
    Ok(format!("\n<figure><div>{images}</div><figcaption>{caption}<br><small>{name}</small></figcaption></figure>"))
}

fn png([channels, height, width]: Shape, pixels: &[u8]) -> Result<String> {
    let (mut bytes, color) = (Vec::new(), if channels == 3 { ExtendedColorType::Rgb8 } else { ExtendedColorType::L8 });
    let written = PngEncoder::new(&mut bytes).write_image(pixels, width as u32, height as u32, color);
    written.map_err(|cause| error!(Io, "cannot encode a picture for the report: {cause}"))?;
    Ok(BASE64_STANDARD.encode(bytes))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
