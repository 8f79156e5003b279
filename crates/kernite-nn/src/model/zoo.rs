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

/// A residual network, with the settings that timm gives one.
pub(super) struct ResNet {
    /// The blocks in each stage, and their channels.
    pub depths: [u8; 4],
    pub widths: [u16; 4],
    pub bottleneck: Option<Bottleneck>,
    /// Past it, stages dilate in place of striding.
    pub output_stride: usize,
    pub activation: Layer,
    pub pool: Layer,
    /// Before the last layer.
    pub dropout: f64,
}

/// The 3x3 convolution in the middle of a block of three.
#[derive(Clone, Copy)]
pub(super) struct Bottleneck {
    pub groups: u16,
    /// In a stage of 64 channels.
    pub group_width: u16,
}

impl ResNet {
    pub fn named(name: &str) -> Option<Self> {
        let (depths, has_bottlenecks) = match name {
            "resnet18" => ([2, 2, 2, 2], false),
            "resnet34" => ([3, 4, 6, 3], false),
            "resnet50" => ([3, 4, 6, 3], true),
            "resnet101" => ([3, 4, 23, 3], true),
            "resnet152" => ([3, 8, 36, 3], true),
            _ => return None,
        };
        Some(Self {
            depths,
            widths: [64, 128, 256, 512],
            bottleneck: has_bottlenecks.then_some(Bottleneck { groups: 1, group_width: 64 }),
            output_stride: 32,
            activation: Layer::relu(),
            pool: Layer::global_average_pool(),
            dropout: 0.0,
        })
    }

    pub fn layers(&self) -> Vec<Layer> {
        let mut layers = normalised(["conv1", "bn1"], same_size(64, 7, 2, 1)).to_vec();
        layers.extend([self.activation.clone(), Layer::max_pool(Pool::new(3).stride(2).padding(1)).named("maxpool")]);
        let (mut inputs, mut last_dilation) = (64, 1);
        for (stage, (depth, width)) in self.depths.into_iter().zip(self.widths.map(usize::from)).enumerate() {
            let dilation = (4usize << stage).div_ceil(self.output_stride);
            for block in 0..depth {
                let stride = if stage > 0 && block == 0 && dilation == 1 { 2 } else { 1 };
                let first = |channels| same_size(channels, 3, stride, last_dilation);
                let convs = match self.bottleneck {
                    Some(Bottleneck { groups, group_width }) => {
                        let inner = width * usize::from(group_width) / 64 * usize::from(groups);
                        let middle = if groups == 1 { first(inner) } else { first(inner).groups(groups.into()) };
                        vec![same_size(inner, 1, 1, 1), middle, same_size(4 * width, 1, 1, 1)]
                    }
                    None => vec![first(width), same_size(width, 3, 1, dilation)],
                };
                let (mut body, outputs) = (Vec::new(), convs[convs.len() - 1].channels);
                for (number, conv) in (1..).zip(convs) {
                    body.extend((number > 1).then(|| self.activation.clone()));
                    body.extend(normalised([&format!("conv{number}"), &format!("bn{number}")], conv));
                }
                let shortcut = (inputs != outputs || stride > 1)
                    .then(|| normalised(["downsample.0", "downsample.1"], same_size(outputs, 1, stride, 1)));
                let block =
                    Layer::residual(body, shortcut.into_iter().flatten()).named(&format!("layer{}.{block}", stage + 1));
                layers.extend([block, self.activation.clone()]);
                (inputs, last_dilation) = (outputs, dilation);
            }
        }
        layers.push(self.pool.clone().named("avgpool"));
        layers.extend((self.dropout != 0.0).then(|| Layer::dropout(self.dropout)));
        layers.push(head("fc"));
        layers
    }
}

fn same_size(channels: usize, kernel: usize, stride: usize, dilation: usize) -> Conv {
    let conv = Conv::new(channels, kernel).stride(stride).padding(kernel / 2 * dilation).bias(false);
    if dilation == 1 { conv } else { conv.dilation(dilation) }
}

fn normalised([conv_name, norm_name]: [&str; 2], conv: Conv) -> [Layer; 2] {
    [conv.named(conv_name), BatchNorm::new().named(norm_name)]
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
