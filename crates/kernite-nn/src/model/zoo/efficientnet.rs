//! EfficientNet, with its Lite and V2 forms.

use super::arguments::{Arguments, rounded};
use super::inverted_residual::Form::{Fused, Inverted, Plain, Separable};
use super::inverted_residual::{Blocks, Design, blocks};
use crate::Result;
use crate::layer::Layer;

/// The factors on the width and the depth of B0 to B8.
const SCALES: [(f64, f64); 9] =
    [(1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2.0, 3.1), (2.2, 3.6)];

/// Each stage has the form, the repeats, the kernel, the stride and the channels.
const B0: [Blocks; 7] = [
    blocks(Separable, 1, 3, 1, 16),
    blocks(Inverted(6.0), 2, 3, 2, 24),
    blocks(Inverted(6.0), 2, 5, 2, 40),
    blocks(Inverted(6.0), 3, 3, 2, 80),
    blocks(Inverted(6.0), 3, 5, 1, 112),
    blocks(Inverted(6.0), 4, 5, 2, 192),
    blocks(Inverted(6.0), 1, 3, 1, 320),
];

/// V2's stages, from the repeats and the channels of each.
fn v2(sizes: &[(usize, usize)]) -> Vec<Blocks> {
    let (four, six) = (Inverted(4.0), Inverted(6.0));
    let forms = [(Plain, 1), (Fused(4.0), 2), (Fused(4.0), 2), (four, 2), (six, 1), (six, 2), (six, 1)];
    let stage = |((form, stride), &(repeats, channels))| {
        let row = blocks(form, repeats, 3, stride, channels);
        if matches!(form, Inverted(_)) { row.gated() } else { row }
    };
    forms.into_iter().zip(sizes).map(stage).collect()
}

fn design(name: &str) -> Option<Design> {
    let (is_tensorflow, name) = name.strip_prefix("tf_").map_or((false, name), |name| (true, name));
    let (family, size) = name.split_once('_')?;
    let (form, (width, depth)) = match size.as_bytes() {
        [.., digit @ b'0'..=b'8'] => (&size[..size.len() - 1], SCALES[usize::from(digit - b'0')]),
        _ => (size, SCALES[0]),
    };
    let least_share = if (family, form) == ("efficientnetv2", "b") { 0.0 } else { 0.9 };
    let scaled = [32.0, 1280.0].map(|channels| rounded(channels * width, least_share));
    let (stages, ends) = match (family, form) {
        ("efficientnet", "b") if size != "b" => (B0.map(Blocks::gated).to_vec(), scaled),
        ("efficientnet", "lite") if size != "lite" => (B0.to_vec(), [32, 1280]),
        ("efficientnetv2", "b") if size != "b" => {
            (v2(&[(1, 16), (2, 32), (2, 48), (3, 96), (5, 112), (8, 192)]), scaled)
        }
        ("efficientnetv2", _) => match size {
            "s" => (v2(&[(2, 24), (4, 48), (4, 64), (6, 128), (9, 160), (15, 256)]), [24, 1280]),
            "m" => (v2(&[(3, 24), (5, 48), (5, 80), (7, 160), (14, 176), (18, 304), (5, 512)]), [24, 1280]),
            "l" => (v2(&[(4, 32), (7, 64), (7, 96), (10, 192), (19, 224), (25, 384), (7, 640)]), [32, 1280]),
            _ => return None,
        },
        _ => return None,
    };
    let (stages, has_fixed_ends) = (stages.into_iter().map(|row| vec![row]).collect(), form == "lite");
    let activation = if form == "lite" { Layer::clipped_relu(6.0) } else { Layer::silu() };
    Some(Design { stages, ends, width, depth, has_fixed_ends, least_share, activation, is_v3: false, is_tensorflow })
}

pub(super) fn layers(name: &str, arguments: &mut Arguments) -> Result<Option<Vec<Layer>>> {
    design(name).map(|design| design.layers(arguments)).transpose()
}
