//! `report.html`: one page with no script and no links out.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::chart::chart;
use super::overlay::{colour, overlay};
use super::{Metrics, Run};
use crate::data::{Crop, picture};
use crate::evaluate::best_class;
use crate::{ClassScore, Evaluation, Predictor, Result, Shape};

const MOST_CLASSES: usize = 30;
const MISTAKES: usize = 18;
/// From across the test set, and again from its worst.
const SAMPLES: usize = 6;

/// How the latest weights do on each class, and on some of the examples.
pub(super) fn details(run: &Run, test: &Evaluation, predictor: &Predictor) -> Result<String> {
    let mut worst: Vec<_> = (0..test.verdicts.len()).collect();
    worst.sort_by(|&a, &b| test.verdicts[b].loss.total_cmp(&test.verdicts[a].loss));
    Ok(match (run.model.segments(), run.model.loss.classifies()) {
        (true, _) => classes(run, test) + &overlays(run, test, &worst, predictor)?,
        (_, true) => classes(run, test) + &confusion(run, test) + &mistakes(run, test, &worst)?,
        _ => reconstructions(run, test, &worst, predictor)?,
    })
}

/// The figure that says most.
fn headline(loss: f64, accuracy: Option<f64>, mean_iou: Option<f64>) -> String {
    let share = mean_iou.map(|share| ("mean IoU", share)).or(accuracy.map(|share| ("accuracy", share)));
    share.map_or(format!("loss {loss:.5}"), |(name, share)| format!("{name} {:.1}%", 100.0 * share))
}

/// `history` is not empty, and `best` is one of its epochs.
pub(super) fn page(run: &Run, history: &[Metrics], best: usize, details: &str) -> String {
    let series = |value: fn(&Metrics) -> f64| history.iter().map(value).collect::<Vec<_>>();
    let mut charts =
        chart("Loss", &[("train", series(|line| line.train_loss)), ("test", series(|line| line.test_loss))]);
    let last = &history[history.len() - 1];
    if last.test_mean_iou.is_some() {
        charts += &chart("Mean IoU, %", &[("test", series(|line| 100.0 * line.test_mean_iou.unwrap_or(0.0)))]);
    } else if last.test_accuracy.is_some() {
        charts += &chart("Accuracy, %", &[("test", series(|line| 100.0 * line.test_accuracy.unwrap_or(0.0)))]);
    }
    let [outcome, at_best] =
        [last, &history[best - 1]].map(|line| headline(line.test_loss, line.test_accuracy, line.test_mean_iou));
    let mut best =
        format!("The best epoch is {best}, with {at_best}. Its weights are in <code>{}</code>.", run.best_file());
    if let Some(test) = last.final_test {
        best += &format!(" On the final test they have <b>{}</b>.", headline(test.loss, test.accuracy, test.mean_iou));
    }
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
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title><style>{style}</style>\n<h1>{title}</h1>\n\
         <p><b>Test {outcome}</b> after epoch {epoch} of {epochs}. {parameters} parameters; {trained} training and {tested} test \
         pictures; {speed:.0} pictures a second.</p>\n<p>{best}</p>\n{charts}\n{details}\n\
         <h2>Options</h2><table class=\"options\">{options}</table>{credit}\n</html>\n",
        title = escape(run.recipe.model.as_deref().unwrap_or_default()),
        style = include_str!("report.css"),
        epoch = history.len(),
        epochs = run.recipe.epoch_count(),
        parameters = run.model.parameter_count(),
        trained = run.data.train().len(),
        tested = run.data.test().len(),
        speed = last.images_per_s,
    )
}

fn classes(run: &Run, test: &Evaluation) -> String {
    let mut shown = Vec::from_iter(test.classes.iter().enumerate().filter(|(_, score)| score.iou().is_some()));
    let (count, segments) = (shown.len(), run.model.segments());
    shown.sort_by(|a, b| a.1.recall().unwrap_or(1.0).total_cmp(&b.1.recall().unwrap_or(1.0)));
    shown.truncate(MOST_CLASSES);
    shown.sort_by_key(|&(class, _)| class);
    let row = |&(class, score): &(usize, &ClassScore)| {
        let [red, green, blue] = colour(class);
        let swatch =
            (segments && class > 0).then(|| format!(" <span style=\"color:rgb({red} {green} {blue})\">■</span>"));
        let cell = |share: Option<f64>| share.map_or("<td>–".into(), |share| format!("<td>{:.1}%", 100.0 * share));
        let shares = [score.recall(), score.precision()].into_iter().chain(segments.then(|| score.iou()));
        let (name, shares) = (escape(&run.model.class(class)), String::from_iter(shares.map(cell)));
        format!("\n<tr><th>{name}{}<td>{}{shares}", swatch.unwrap_or_default(), score.actual)
    };
    let cut =
        (shown.len() < count).then(|| format!(" These are the {MOST_CLASSES} of {count} classes with the least."));
    format!(
        "<h2>Classes</h2><p>Recall is the share of a class that was found in the last epoch.{}</p>\
         <table><tr><th>class<th>{}{}</table>",
        cut.unwrap_or_default(),
        if segments { "pixels<th>recall<th>precision<th>IoU" } else { "pictures<th>recall<th>precision" },
        String::from_iter(shown.iter().map(row)),
    )
}

fn overlays(run: &Run, test: &Evaluation, worst: &[usize], predictor: &Predictor) -> Result<String> {
    let (input, output) = (run.model.input, run.model.output());
    let figure = |index: usize| {
        let pixels = pixels(run, index)?;
        let logits = predictor.run_batch(&run.model.preprocess.normalised(&pixels))?;
        let predicted = Vec::from_iter(logits.chunks(output[0]).map(|logits| best_class(logits) as u8));
        let mask = run.data.test().mask(index, output, input, Crop::Central)?;
        let [mask, predicted] = [mask, predicted].map(|mask| overlay(&pixels, input, &mask, output));
        let caption = format!("loss {:.4}", test.verdicts[index].loss);
        figure(run, index, &[("input", pixels), ("mask", mask), ("prediction", predicted)], &caption)
    };
    let key = "Picture, mask and prediction. Class 0 is not tinted, and ignored pixels are white.";
    some_and_the_worst(["Masks", "Worst masks"], key, worst, figure)
}

fn some_and_the_worst(
    titles: [&str; 2],
    key: &str,
    worst: &[usize],
    figure: impl Fn(usize) -> Result<String>,
) -> Result<String> {
    let spread = (0..worst.len()).step_by(worst.len().div_ceil(SAMPLES)).map(&figure).collect::<Result<String>>()?;
    let worst = worst.iter().copied().take(SAMPLES).map(figure).collect::<Result<String>>()?;
    Ok(gallery(titles[0], key, &spread) + &gallery(titles[1], key, &worst))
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
    let key = "Input, output, and twice their difference.";
    some_and_the_worst(["Reconstructions", "Worst reconstructions"], key, worst, figure)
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

/// `pixels` are grey or RGB.
fn png([_, height, width]: Shape, pixels: &[u8]) -> Result<String> {
    Ok(BASE64_STANDARD.encode(picture::png([pixels.len() / (height * width), height, width], pixels)?))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
