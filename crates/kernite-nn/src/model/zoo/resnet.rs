//! ResNet, with its deep stems, its wide form and ResNeXt.

use serde_json::json;

use super::arguments::Arguments;
use crate::error::{Result, ensure};
use crate::layer::{BatchNorm, Conv, Layer, Linear, Pool};

/// What a name says.
struct Size<'a> {
    depths: [u8; 4],
    has_bottlenecks: bool,
    /// The letter for its stem and shortcuts, if any.
    form: &'a str,
    groups: u16,
    /// Of a bottleneck's group, in a stage of 64 channels.
    group_width: u16,
}

fn size(name: &str) -> Option<Size<'_>> {
    let (name, groups, group_width) = match name.split_once('_') {
        None => (name.strip_prefix("resnet")?, 1, 64),
        Some(("resnet50", "gn")) => ("50", 1, 64),
        Some(("wide", rest @ ("resnet50_2" | "resnet101_2"))) => (&rest[6..rest.len() - 2], 1, 128),
        Some((name, width)) => {
            let (groups, width) = width.strip_suffix('d')?.split_once('x')?;
            (name.strip_prefix("resnext")?, groups.parse().ok()?, width.parse().ok()?)
        }
    };
    let (depth, form) = name.split_at(name.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(name.len()));
    let (depths, has_bottlenecks) = match (depth, form) {
        ("10", "t") if groups == 1 => ([1, 1, 1, 1], false),
        ("18", "" | "d") if groups == 1 => ([2, 2, 2, 2], false),
        ("34", "" | "d") if groups == 1 => ([3, 4, 6, 3], false),
        ("14", "t") => ([1, 1, 1, 1], true),
        ("26", "" | "d" | "t") => ([2, 2, 2, 2], true),
        ("50", "" | "c" | "d" | "s" | "t") => ([3, 4, 6, 3], true),
        ("101", "" | "c" | "d" | "s") => ([3, 4, 23, 3], true),
        ("152", "" | "c" | "d" | "s") => ([3, 8, 36, 3], true),
        ("200", "" | "d") => ([3, 24, 36, 3], true),
        _ => return None,
    };
    Some(Size { depths, has_bottlenecks, form, groups, group_width })
}

pub(super) fn layers(name: &str, arguments: &mut Arguments) -> Result<Option<Vec<Layer>>> {
    let Some(Size { depths, has_bottlenecks, form, mut groups, mut group_width }) = size(name) else { return Ok(None) };
    let depths = arguments.or("layers", depths)?.map(usize::from);
    let widths = arguments.or("channels", [64u16, 128, 256, 512])?.map(usize::from);
    if has_bottlenecks {
        (groups, group_width) = (arguments.or("cardinality", groups)?, arguments.or("base_width", group_width)?);
    }
    let stem = match form {
        "" => "",
        "t" => "deep_tiered",
        _ => "deep",
    };
    let stem = arguments.or("stem_type", String::from(stem))?;
    let stem_width = usize::from(arguments.or("stem_width", if ["", "s"].contains(&form) { 64u16 } else { 32 })?);
    let (pools_shortcuts, output_stride) =
        (arguments.or("avg_down", ["d", "t"].contains(&form))?, arguments.or("output_stride", 32usize)?);
    ensure!(Model: [8, 16, 32].contains(&output_stride), "output_stride is {output_stride}; expected 8, 16 or 32");
    ensure!(Model: !pools_shortcuts || output_stride == 32, "with avg_down, output_stride must be 32");
    let norm =
        arguments.or("norm_layer", String::from(if name.ends_with("_gn") { "groupnorm" } else { "batchnorm2d" }))?;
    let is_known = ["batchnorm", "batchnorm2d", "groupnorm"].contains(&&*norm);
    ensure!(Model: is_known, "norm_layer is {norm:?}; expected batchnorm2d or groupnorm");
    let norm = if norm == "groupnorm" { Layer::group_norm(32, 1e-5) } else { BatchNorm::new().into() };
    let normalised =
        |[conv_name, norm_name]: [&str; 2], conv: Conv| [conv.named(conv_name), norm.clone().named(norm_name)];
    let (activation, pool, dropout) =
        (arguments.activation(Layer::relu())?, arguments.global_pool()?, arguments.dropout()?);
    let stochastic_depth = arguments.stochastic_depth(depths.iter().sum::<usize>().saturating_sub(1))?;
    arguments.finish(&json!({
        "base_width": 64, "block_args": {}, "block_reduce_first": 1, "cardinality": 1, "down_kernel_size": 1,
        "replace_stem_pool": false,
    }))?;

    let (mut layers, mut inputs) = (Vec::new(), if stem.contains("deep") { 2 * stem_width } else { 64 });
    if stem.contains("deep") {
        let first = if stem.contains("tiered") { 3 * (stem_width / 4) } else { stem_width };
        for (names, channels, stride) in [(["conv1.0", "conv1.1"], first, 2), (["conv1.3", "conv1.4"], stem_width, 1)] {
            layers.extend(normalised(names, same_size(channels, 3, stride, 1)).into_iter().chain([activation.clone()]));
        }
        layers.extend(normalised(["conv1.6", "bn1"], same_size(inputs, 3, 1, 1)));
    } else {
        layers.extend(normalised(["conv1", "bn1"], same_size(inputs, 7, 2, 1)));
    }
    layers.extend([activation.clone(), Layer::max_pool(Pool::new(3).stride(2).padding(1)).named("maxpool")]);

    let (mut last_dilation, mut number) = (1, 0);
    for (stage, (depth, width)) in depths.into_iter().zip(widths).enumerate() {
        // Past the output stride, stages dilate in place of striding.
        let dilation = (4usize << stage).div_ceil(output_stride);
        for block in 0..depth {
            let stride = if stage > 0 && block == 0 && dilation == 1 { 2 } else { 1 };
            let first = |channels| same_size(channels, 3, stride, last_dilation);
            let (convs, outputs) = if has_bottlenecks {
                let inner = width * usize::from(group_width) / 64 * usize::from(groups);
                let middle = if groups == 1 { first(inner) } else { first(inner).groups(groups.into()) };
                (vec![same_size(inner, 1, 1, 1), middle, same_size(4 * width, 1, 1, 1)], 4 * width)
            } else {
                (vec![first(width), same_size(width, 3, 1, dilation)], width)
            };
            let (mut body, mut shortcut) = (Vec::new(), Vec::new());
            for (place, conv) in (1..).zip(convs) {
                body.extend((place > 1).then(|| activation.clone()));
                body.extend(normalised([&format!("conv{place}"), &format!("bn{place}")], conv));
            }
            body.extend(stochastic_depth(number));
            if (inputs != outputs || stride > 1) && pools_shortcuts {
                shortcut.extend((stride > 1).then(|| Layer::average_pool(Pool::new(2).ceil_mode(true))));
                shortcut.extend(normalised(["downsample.1", "downsample.2"], same_size(outputs, 1, 1, 1)));
            } else if inputs != outputs || stride > 1 {
                shortcut.extend(normalised(["downsample.0", "downsample.1"], same_size(outputs, 1, stride, 1)));
            }
            let block = Layer::residual(body, shortcut).named(&format!("layer{}.{block}", stage + 1));
            layers.extend([block, activation.clone()]);
            (inputs, last_dilation, number) = (outputs, dilation, number + 1);
        }
    }
    layers.extend([pool.named("avgpool")].into_iter().chain(dropout).chain([Linear::head().named("fc")]));
    Ok(Some(layers))
}

fn same_size(channels: usize, kernel: usize, stride: usize, dilation: usize) -> Conv {
    let conv = Conv::new(channels, kernel).stride(stride).padding(kernel / 2 * dilation).bias(false);
    if dilation == 1 { conv } else { conv.dilation(dilation) }
}
