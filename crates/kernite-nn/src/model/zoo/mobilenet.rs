//! MobileNetV2 and V3.

use super::arguments::{Arguments, rounded};
use super::inverted_residual::Form::{Inverted, Plain, Separable};
use super::inverted_residual::{Blocks, Design, blocks};
use crate::Result;
use crate::layer::Layer;

// Each row has the form, the repeats, the kernel, the stride and the channels.
const V2: [&[Blocks]; 7] = [
    &[blocks(Separable, 1, 3, 1, 16)],
    &[blocks(Inverted(6.0), 2, 3, 2, 24)],
    &[blocks(Inverted(6.0), 3, 3, 2, 32)],
    &[blocks(Inverted(6.0), 4, 3, 2, 64)],
    &[blocks(Inverted(6.0), 3, 3, 1, 96)],
    &[blocks(Inverted(6.0), 3, 3, 2, 160)],
    &[blocks(Inverted(6.0), 1, 3, 1, 320)],
];
const V3_SMALL: [&[Blocks]; 6] = [
    &[blocks(Separable, 1, 3, 2, 16).gated().relu()],
    &[blocks(Inverted(4.5), 1, 3, 2, 24).relu(), blocks(Inverted(3.67), 1, 3, 1, 24).relu()],
    &[blocks(Inverted(4.0), 1, 5, 2, 40).gated(), blocks(Inverted(6.0), 2, 5, 1, 40).gated()],
    &[blocks(Inverted(3.0), 2, 5, 1, 48).gated()],
    &[blocks(Inverted(6.0), 3, 5, 2, 96).gated()],
    &[blocks(Plain, 1, 1, 1, 576)],
];
const V3_LARGE: [&[Blocks]; 7] = [
    &[blocks(Separable, 1, 3, 1, 16).relu()],
    &[blocks(Inverted(4.0), 1, 3, 2, 24).relu(), blocks(Inverted(3.0), 1, 3, 1, 24).relu()],
    &[blocks(Inverted(3.0), 3, 5, 2, 40).gated().relu()],
    &[blocks(Inverted(6.0), 1, 3, 2, 80), blocks(Inverted(2.5), 1, 3, 1, 80), blocks(Inverted(2.3), 2, 3, 1, 80)],
    &[blocks(Inverted(6.0), 2, 3, 1, 112).gated()],
    &[blocks(Inverted(6.0), 3, 5, 2, 160).gated()],
    &[blocks(Plain, 1, 1, 1, 960)],
];

fn design(name: &str) -> Option<Design> {
    let (is_tensorflow, name) = name.strip_prefix("tf_").map_or((false, name), |name| (true, name));
    let (family, size) = name.rsplit_once('_')?;
    let (width, depth) = match size {
        "035" | "050" | "075" | "100" | "140" => (size.parse::<f64>().ok()? / 100.0, 1.0),
        "110d" => (1.1, 1.2),
        "120d" => (1.2, 1.4),
        "150d" => (1.5, 1.2),
        _ => return None,
    };
    let scaled = |channels: usize| rounded(channels as f64 * width, 0.9);
    let (v3_stem, has_fixed_ends) =
        (if width < 0.75 { 16 } else { scaled(16) }, family == "mobilenetv2" && depth > 1.0);
    let (stages, ends, activation): (&[_], _, _) = match family {
        "mobilenetv2" if has_fixed_ends => (&V2, [32, 1280], Layer::clipped_relu(6.0)),
        "mobilenetv2" => (&V2, [scaled(32), scaled(1280).max(1280)], Layer::clipped_relu(6.0)),
        "mobilenetv3_small" => (&V3_SMALL, [v3_stem, 1024], Layer::hard_swish()),
        "mobilenetv3_large" => (&V3_LARGE, [v3_stem, 1280], Layer::hard_swish()),
        "mobilenetv3_small_minimal" => (&V3_SMALL, [v3_stem, 1024], Layer::relu()),
        "mobilenetv3_large_minimal" => (&V3_LARGE, [v3_stem, 1280], Layer::relu()),
        _ => return None,
    };
    let mut stages: Vec<_> = stages.iter().map(|rows| rows.to_vec()).collect();
    for row in stages.iter_mut().flatten().filter(|_| family.ends_with("minimal")) {
        (row.kernel, row.is_gated) = (row.kernel.min(3), false);
    }
    let is_v3 = family != "mobilenetv2";
    Some(Design { stages, ends, width, depth, has_fixed_ends, least_share: 0.9, activation, is_v3, is_tensorflow })
}

pub(super) fn layers(name: &str, arguments: &mut Arguments) -> Result<Option<Vec<Layer>>> {
    design(name).map(|design| design.layers(arguments)).transpose()
}
