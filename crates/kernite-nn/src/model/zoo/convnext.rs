//! ConvNeXt.

use serde_json::json;

use super::arguments::{Arguments, rounded};
use crate::error::{Result, error};
use crate::layer::{Conv, Layer, Linear};

pub(super) fn layers(name: &str, arguments: &mut Arguments) -> Result<Option<Vec<Layer>>> {
    let Some(name) = name.strip_prefix("convnext_") else { return Ok(None) };
    let (size, form) = name.split_once('_').unwrap_or((name, ""));
    let (depths, width): ([u8; 4], u16) = match (size, form) {
        ("atto", "" | "ols") => ([2, 2, 6, 2], 40),
        ("femto", "" | "ols") => ([2, 2, 6, 2], 48),
        ("pico", "" | "ols") => ([2, 2, 6, 2], 64),
        ("nano", "" | "ols") => ([2, 2, 8, 2], 80),
        ("tiny", "" | "hnf") => ([3, 3, 9, 3], 96),
        ("small", "") => ([3, 3, 27, 3], 96),
        ("base", "") => ([3, 3, 27, 3], 128),
        ("large", "" | "mlp") => ([3, 3, 27, 3], 192),
        ("xlarge", "") => ([3, 3, 27, 3], 256),
        ("xxlarge", "") => ([3, 4, 30, 3], 384),
        _ => return Ok(None),
    };
    let stem = match (size, form) {
        ("nano", "ols") => "overlap",
        (_, "ols") => "overlap_tiered",
        _ => "patch",
    };
    let depths = arguments.or("depths", depths)?.map(usize::from);
    let widths = arguments.or("dims", [1, 2, 4, 8].map(|factor| factor * width))?.map(usize::from);
    let (kernel, patch) =
        (usize::from(arguments.or("kernel_sizes", 7u8)?), usize::from(arguments.or("patch_size", 4u8)?));
    // The two forms differ only in the sizes of their weights.
    let has_conv_weights = arguments.or("conv_mlp", width < 96 || form == "hnf")?;
    let (stem, norms_first) =
        (arguments.or("stem_type", String::from(stem))?, arguments.or("head_norm_first", form == "hnf")?);
    let hidden = arguments.nullable("head_hidden_size", (form == "mlp").then_some(1536u16))?.filter(|&size| size > 0);
    let scale = arguments.nullable("ls_init_value", Some(1e-6))?;
    let norm = Layer::layer_norm(arguments.or("norm_eps", if size == "xxlarge" { 1e-5 } else { 1e-6 })?);
    let norm = |name: &str| norm.clone().named(name);
    let (activation, pool, dropout) =
        (arguments.activation(Layer::gelu())?, arguments.global_pool()?, arguments.dropout()?);
    let stochastic_depth = arguments.stochastic_depth(depths.iter().sum::<usize>().saturating_sub(1))?;
    arguments.finish(&json!({"conv_bias": true, "norm_layer": "layernorm", "output_stride": 32, "use_grn": false}))?;

    let halving = |name, channels| Conv::new(channels, 3).stride(2).padding(1).named(name);
    let mut layers = match &*stem {
        "patch" if patch > 2 => vec![Conv::new(widths[0], patch).stride(patch).named("stem.0"), norm("stem.1")],
        "patch" => return Err(error!(Model, "patch_size is {patch}; expected at least 3")),
        "overlap" | "overlap_tiered" => {
            let first = if stem == "overlap" { widths[0] } else { rounded((widths[0] / 2) as f64, 0.9) };
            vec![halving("stem.0", first), halving("stem.1", widths[0]), norm("stem.2")]
        }
        other => return Err(error!(Model, "stem_type is {other:?}; expected patch, overlap or overlap_tiered")),
    };
    let mut number = 0;
    for (stage, (depth, width)) in depths.into_iter().zip(widths).enumerate() {
        if stage > 0 {
            let name = |index: usize| format!("stages.{stage}.downsample.{index}");
            layers.extend([norm(&name(0)), Conv::new(width, 2).stride(2).named(&name(1))]);
        }
        for block in 0..depth {
            let name = |name: &str| format!("stages.{stage}.blocks.{block}.{name}");
            let linear = |own, features| match has_conv_weights {
                true => Conv::new(features, 1).named(&name(own)),
                false => Linear::new(features).per_position().named(&name(own)),
            };
            let mut body = vec![
                Conv::new(width, kernel).padding(kernel.saturating_sub(1) / 2).groups(width).named(&name("conv_dw")),
                norm(&name("norm")),
                linear("mlp.fc1", 4 * width),
                activation.clone(),
                linear("mlp.fc2", width),
            ];
            body.extend(scale.map(|scale| Layer::scale(scale).named(&name("gamma"))));
            body.extend(stochastic_depth(number));
            layers.push(Layer::sum([Vec::new(), body]));
            number += 1;
        }
    }
    layers.extend(if norms_first { [norm("norm_pre"), pool] } else { [pool, norm("head.norm")] });
    if let Some(hidden) = hidden {
        layers.extend([Linear::new(hidden.into()).named("head.pre_logits.fc"), Layer::gelu()]);
    }
    layers.extend(dropout.into_iter().chain([Linear::head().named("head.fc")]));
    Ok(Some(layers))
}
