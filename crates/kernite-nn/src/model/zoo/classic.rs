//! The built-in networks that are not timm's. Those that torchvision has carry its names.

use crate::Shape;
use crate::layer::{BatchNorm, Conv, Layer, Linear, Lrn, Pool};

pub fn cnn() -> Vec<Layer> {
    let block = |number: usize, channels| {
        let conv = Conv::new(channels, 3).padding(1).named(&format!("conv{number}"));
        let pool = Layer::max_pool(Pool::new(2)).named(&format!("pool{number}"));
        [conv, BatchNorm::new().named(&format!("bn{number}")), Layer::relu(), pool]
    };
    [&block(1, 32)[..], &block(2, 64), &[Linear::new(128).named("fc1"), Layer::relu(), Linear::head().named("fc2")]]
        .concat()
}

/// torchvision's widths, with the paper's response normalisation.
pub fn alexnet() -> Vec<Layer> {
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
        &[Linear::head().named("classifier.6")],
    ]
    .concat()
}

/// An encoder down to 8 channels at a quarter of each side, and its mirror image in transposed convolutions.
pub fn autoencoder([mut inputs, height, width]: Shape) -> Vec<Layer> {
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

/// A U-Net of four halvings, with batch norms and bilinear enlargement. It takes pictures of any size.
pub fn unet() -> Vec<Layer> {
    let block = |name: &str, channels| {
        let half = |number: usize| {
            let conv = Conv::new(channels, 3).padding(1).bias(false).named(&format!("{name}.conv{number}"));
            let norm = BatchNorm::new().named(&format!("{name}.bn{number}"));
            [conv, norm, Layer::relu().named(&format!("{name}.relu{number}"))]
        };
        [half(1), half(2)].concat()
    };
    let (levels, mut layers) = ([(1, 32), (2, 64), (3, 128), (4, 256)], Vec::new());
    for (level, channels) in levels {
        layers.extend(block(&format!("down{level}"), channels));
        layers.push(Layer::max_pool(Pool::new(2).ceil_mode(true)));
    }
    layers.extend(block("middle", 256));
    for (level, channels) in levels.into_iter().rev() {
        let skip = format!("down{level}.relu2");
        layers.push(Layer::concat([vec![Layer::output_of(&skip)], vec![Layer::resize_like(&skip)]]));
        // Each level hands on as many channels as the next one's skip has.
        layers.extend(block(&format!("up{level}"), (channels / 2).max(32)));
    }
    layers.push(Conv::head().named("head"));
    layers
}
