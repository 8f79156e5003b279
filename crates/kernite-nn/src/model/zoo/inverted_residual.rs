//! The blocks of MobileNet and EfficientNet, and how a table of them is scaled.

use serde_json::json;

use super::arguments::{Arguments, rounded};
use crate::error::{Result, ensure};
use crate::layer::{BatchNorm, Conv, Layer, Linear};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// One convolution.
    Plain,
    /// A depthwise convolution, and a 1x1 one.
    Separable,
    /// A 1x1 convolution that widens by this factor, and then as `Separable`.
    Inverted(f64),
    /// A dense convolution that widens by this factor, and a 1x1 one.
    Fused(f64),
}

/// Some blocks in a row.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    form: Form,
    repeats: usize,
    pub kernel: usize,
    /// Of the first.
    stride: usize,
    channels: usize,
    /// Whether they have squeeze-and-excitation.
    pub is_gated: bool,
    /// Whether they have a ReLU in place of the network's activation.
    has_relu: bool,
}

pub(super) const fn blocks(form: Form, repeats: usize, kernel: usize, stride: usize, channels: usize) -> Blocks {
    Blocks { form, repeats, kernel, stride, channels, is_gated: false, has_relu: false }
}

impl Blocks {
    pub const fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    pub const fn relu(self) -> Self {
        Self { has_relu: true, ..self }
    }
}

pub(super) struct Design {
    pub stages: Vec<Vec<Blocks>>,
    /// The channels of the first convolution and of the last.
    pub ends: [usize; 2],
    /// The factors on the blocks' channels and on their number.
    pub width: f64,
    pub depth: f64,
    /// Whether the first and the last stage keep their depth.
    pub has_fixed_ends: bool,
    /// How far a number of channels may be rounded down.
    pub least_share: f64,
    pub activation: Layer,
    /// Whether it has MobileNetV3's gates, and pools before its last convolution.
    pub is_v3: bool,
    /// Whether it pads and normalises as TensorFlow does.
    pub is_tensorflow: bool,
}

/// What all the layers of a network share.
struct Style {
    norm: BatchNorm,
    pads_same: bool,
    is_v3: bool,
}

impl Design {
    pub fn layers(self, arguments: &mut Arguments) -> Result<Vec<Layer>> {
        let last = self.stages.len() - 1;
        let depth = |stage| if self.has_fixed_ends && [0, last].contains(&stage) { 1.0 } else { self.depth };
        let stages: Vec<_> = self.stages.iter().enumerate().map(|(stage, rows)| deepened(rows, depth(stage))).collect();
        let norm = BatchNorm::new().epsilon(arguments.or("bn_eps", if self.is_tensorflow { 1e-3 } else { 1e-5 })?);
        let padding = arguments.or("pad_type", String::from(if self.is_tensorflow { "same" } else { "" }))?;
        ensure!(Model: ["", "same"].contains(&&*padding), "pad_type is {padding:?}; expected same, or none");
        let norm = norm.momentum(arguments.or("bn_momentum", 0.1)?);
        let style = Style { norm, pads_same: padding == "same", is_v3: self.is_v3 };
        let (activation, pool) = (arguments.activation(self.activation.clone())?, arguments.global_pool()?);
        let (dropout, stochastic_depth) =
            (arguments.dropout()?, arguments.stochastic_depth(stages.iter().map(Vec::len).sum())?);
        arguments.finish(&json!({"output_stride": 32}))?;

        let ([mut inputs, features], mut number) = (self.ends, 0);
        let mut layers = style.normalised("", ["conv_stem", "bn1"], style.conv(inputs, 3, 2)).to_vec();
        layers.push(activation.clone());
        for (stage, row) in stages.into_iter().enumerate() {
            for (place, block) in row.into_iter().enumerate() {
                let channels = rounded(block.channels as f64 * self.width, self.least_share);
                let block = Blocks { channels, stride: if place == 0 { block.stride } else { 1 }, ..block };
                let activation = if block.has_relu { Layer::relu() } else { activation.clone() };
                let mut body = style.block(&format!("blocks.{stage}.{place}."), block, inputs, &activation);
                // MobileNetV3's last stage has no shortcut, however deep it is.
                let may_skip = !self.is_v3 || block.form != Form::Plain;
                if may_skip && block.stride == 1 && inputs == channels {
                    body.extend(stochastic_depth(number));
                    body = vec![Layer::sum([Vec::new(), body])];
                }
                layers.extend(body);
                (inputs, number) = (channels, number + 1);
            }
        }
        if self.is_v3 {
            layers.extend([pool, Conv::new(features, 1).named("conv_head"), activation]);
        } else {
            layers.extend(style.normalised("", ["conv_head", "bn2"], style.conv(features, 1, 1)));
            layers.extend([activation, pool]);
        }
        layers.extend(dropout.into_iter().chain([Linear::head().named("classifier")]));
        Ok(layers)
    }
}

/// A stage's blocks one by one, `factor` times as many. Later rows take their share first.
fn deepened(rows: &[Blocks], factor: f64) -> Vec<Blocks> {
    let mut old: usize = rows.iter().map(|row| row.repeats).sum();
    let (mut new, mut result) = ((old as f64 * factor).ceil(), Vec::new());
    for &row in rows.iter().rev() {
        let share = (row.repeats as f64 / old as f64 * new).round_ties_even().max(1.0);
        result.splice(0..0, std::iter::repeat_n(row, share as usize));
        (old, new) = (old - row.repeats, new - share);
    }
    result
}

impl Style {
    fn conv(&self, channels: usize, kernel: usize, stride: usize) -> Conv {
        let conv = Conv::new(channels, kernel).stride(stride).bias(false);
        if self.pads_same && stride > 1 { conv.same_padding() } else { conv.padding(kernel / 2) }
    }

    fn normalised(&self, prefix: &str, names: [&str; 2], conv: Conv) -> [Layer; 2] {
        let [conv_name, norm_name] = names.map(|name| format!("{prefix}{name}"));
        [conv.named(&conv_name), self.norm.clone().named(&norm_name)]
    }

    /// Without its shortcut.
    fn block(&self, prefix: &str, block: Blocks, inputs: usize, activation: &Layer) -> Vec<Layer> {
        let Blocks { form, kernel, stride, channels, .. } = block;
        let (inner, expansion) = match form {
            Form::Plain | Form::Separable => (inputs, 1.0),
            Form::Inverted(factor) | Form::Fused(factor) => (rounded(inputs as f64 * factor, 0.9), factor),
        };
        let depthwise = self.conv(inner, kernel, stride).groups(inner);
        let (widening, narrowing) = match form {
            Form::Plain => (vec![(["conv", "bn1"], self.conv(channels, kernel, stride))], None),
            Form::Separable => (vec![(["conv_dw", "bn1"], depthwise)], Some(["conv_pw", "bn2"])),
            Form::Inverted(_) => (
                vec![(["conv_pw", "bn1"], self.conv(inner, 1, 1)), (["conv_dw", "bn2"], depthwise)],
                Some(["conv_pwl", "bn3"]),
            ),
            Form::Fused(_) => {
                (vec![(["conv_exp", "bn1"], self.conv(inner, kernel, stride))], Some(["conv_pwl", "bn2"]))
            }
        };
        let mut layers = Vec::new();
        for (names, conv) in widening {
            layers.extend(self.normalised(prefix, names, conv).into_iter().chain([activation.clone()]));
        }
        if block.is_gated {
            let (squeezed, between, gate) = match self.is_v3 {
                true => (rounded(inner as f64 / 4.0, 0.9), Layer::relu(), Layer::hard_sigmoid(1.0 / 6.0)),
                false => (
                    (inner as f64 * (0.25 / expansion)).round_ties_even() as usize,
                    activation.clone(),
                    Layer::sigmoid(),
                ),
            };
            let conv = |name, channels| Conv::new(channels, 1).named(&format!("{prefix}se.{name}"));
            let (reduce, expand) = (conv("conv_reduce", squeezed), conv("conv_expand", inner));
            layers
                .push(Layer::product([Vec::new(), vec![Layer::global_average_pool(), reduce, between, expand, gate]]));
        }
        layers
            .extend(narrowing.into_iter().flat_map(|names| self.normalised(prefix, names, self.conv(channels, 1, 1))));
        layers
    }
}
