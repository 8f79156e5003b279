//! The built-in networks. Those that torchvision has carry its names.

use crate::Shape;
use crate::layer::{BatchNorm, Conv, Layer, Linear, Lrn, Pool};

/// A classifier's last layer, as wide as the data has classes.
fn head(name: &str) -> Layer {
    Linear { features: None, bias: None }.named(name)
}

pub(super) fn cnn() -> Vec<Layer> {
    let block = |number: usize, channels| {
        let conv = Conv::new(channels, 3).padding(1).named(&format!("conv{number}"));
        let pool = Layer::max_pool(Pool::new(2)).named(&format!("pool{number}"));
        [conv, BatchNorm::new().named(&format!("bn{number}")), Layer::relu(), pool]
    };
    [&block(1, 32)[..], &block(2, 64), &[Linear::new(128).named("fc1"), Layer::relu(), head("fc2")]].concat()
}

/// torchvision's widths, with the paper's response normalisation.
pub(super) fn alexnet() -> Vec<Layer> {
    let conv = |index: usize, conv: Conv| [conv.named(&format!("features.{index}")), Layer::relu()];
    let hidden =
        |index: usize| [Layer::dropout(0.5), Linear::new(4096).named(&format!("classifier.{index}")), Layer::relu()];
    let normalise_and_pool = [Lrn::default().into(), Layer::max_pool(Pool::new(3).stride(2))];
    [
        &conv(0, Conv::new(64, 11).stride(4).padding(2))[..],
        &normalise_and_pool,
        &conv(3, Conv::new(192, 5).padding(2)),
        &normalise_and_pool,
        &conv(6, Conv::new(384, 3).padding(1)),
        &conv(8, Conv::new(256, 3).padding(1)),
        &conv(10, Conv::new(256, 3).padding(1)),
        &normalise_and_pool[1..],
        &hidden(1),
        &hidden(4),
        &[head("classifier.6")],
    ]
    .concat()
}

pub(super) fn resnet(name: &str) -> Option<Vec<Layer>> {
    let (depths, has_bottlenecks) = match name {
        "resnet18" => ([2, 2, 2, 2], false),
        "resnet34" => ([3, 4, 6, 3], false),
        "resnet50" => ([3, 4, 6, 3], true),
        "resnet101" => ([3, 4, 23, 3], true),
        "resnet152" => ([3, 8, 36, 3], true),
        _ => return None,
    };
    let mut layers = normalised(["conv1", "bn1"], (64, 7, 2)).to_vec();
    layers.extend([Layer::relu(), Layer::max_pool(Pool::new(3).stride(2).padding(1)).named("maxpool")]);
    let mut inputs = 64;
    for (stage, depth) in depths.into_iter().enumerate() {
        for block in 0..depth {
            let (width, stride) = (64 << stage, if stage > 0 && block == 0 { 2 } else { 1 });
            let (convs, outputs) = match has_bottlenecks {
                true => (vec![(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)], 4 * width),
                false => (vec![(width, 3, stride), (width, 3, 1)], width),
            };
            let mut body = Vec::new();
            for (number, conv) in (1..).zip(convs) {
                body.extend((number > 1).then(Layer::relu));
                body.extend(normalised([&format!("conv{number}"), &format!("bn{number}")], conv));
            }
            let shortcut =
                (inputs != outputs).then(|| normalised(["downsample.0", "downsample.1"], (outputs, 1, stride)));
            let name = format!("layer{}.{block}", stage + 1);
            layers.extend([Layer::residual(body, shortcut.into_iter().flatten()).named(&name), Layer::relu()]);
            inputs = outputs;
        }
    }
    layers.extend([Layer::global_average_pool().named("avgpool"), head("fc")]);
    Some(layers)
}

fn normalised([conv, norm]: [&str; 2], (channels, kernel, stride): (usize, usize, usize)) -> [Layer; 2] {
    [
        Conv::new(channels, kernel).stride(stride).padding(kernel / 2).bias(false).named(conv),
        BatchNorm::new().named(norm),
    ]
}

/// An encoder down to 8 channels at a quarter of each side, and its mirror image in transposed convolutions.
pub(super) fn autoencoder([mut inputs, height, width]: Shape) -> Vec<Layer> {
    let (mut encoder, mut decoder, mut sides) = (Vec::new(), Vec::new(), [height, width]);
    let stages = [(32, 2), (64, 2), (8, 1)];
    for (number, (outputs, stride)) in (1..).zip(stages) {
        let conv = |channels, bias| Conv::new(channels, 3).stride(stride).padding(1).bias(bias);
        let activate = |half: &str| vec![BatchNorm::new().named(&format!("{half}.bn{number}")), Layer::relu()];
        let (is_first, is_code) = (number == 1, number == stages.len());
        encoder.push(conv(outputs, is_code).named(&format!("encoder.conv{number}")));
        encoder.extend(if is_code { Vec::new() } else { activate("encoder") });

        let lost = sides.map(|side| side.saturating_sub(1) % stride);
        let mirror = conv(inputs, is_first).transposed(lost).named(&format!("decoder.conv{number}"));
        let after = if is_first { vec![Layer::sigmoid()] } else { activate("decoder") };
        decoder.splice(0..0, [mirror].into_iter().chain(after));
        (inputs, sides) = (outputs, sides.map(|side| side.div_ceil(stride)));
    }
    [encoder, decoder].concat()
}
