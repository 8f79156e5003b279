//! The vision transformer, with DeiT, DeiT III, and the image towers of CLIP and DINOv2.

use std::num::NonZero;

use serde_json::json;

use super::arguments::Arguments;
use crate::error::{Result, ensure};
use crate::layer::{Conv, Kind, Layer, Linear};

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Distilled,
    Deit3,
    Clip,
    /// With so many registers.
    Dino(u8),
}

/// The form, the size, the patch and the side that a name gives.
fn parse(name: &str) -> Option<(Form, &str, u8, usize)> {
    let (form, size, patch, side) = match name.split('_').collect::<Vec<_>>()[..] {
        ["vit", size @ ("small" | "base" | "large"), patch, "dinov2"] => (Form::Dino(0), size, patch, "518"),
        ["vit", size @ ("small" | "base" | "large"), patch, "reg4", "dinov2"] => (Form::Dino(4), size, patch, "518"),
        ["vit" | "deit", size, patch, side] => (Form::Plain, size, patch, side),
        ["deit3", size, patch, side] => (Form::Deit3, size, patch, side),
        ["deit", size, "distilled", patch, side] => (Form::Distilled, size, patch, side),
        ["vit", size, patch, "clip", side] => (Form::Clip, size, patch, side),
        _ => return None,
    };
    Some((form, size, patch.strip_prefix("patch")?.parse().ok()?, side.parse().ok()?))
}

pub(super) fn layers(name: &str, arguments: &mut Arguments) -> Result<Option<Vec<Layer>>> {
    let Some((form, size, patch, side)) = parse(name) else { return Ok(None) };
    let (width, depth, heads, ratio): (u16, u8, u8, f64) = match size {
        "tiny" => (192, 12, 3, 4.0),
        "xsmall" => (256, 10, 4, 4.0),
        "small" => (384, 12, 6, 4.0),
        "medium" => (512, 12, 8, 4.0),
        "betwixt" => (640, 12, 10, 4.0),
        "base" => (768, 12, 12, 4.0),
        "large" => (1024, 24, 16, 4.0),
        "huge" => (1280, 32, 16, 4.0),
        "giant" => (1408, 40, 16, 48.0 / 11.0),
        _ => return Ok(None),
    };
    let (scale, registers) = match form {
        Form::Deit3 => (Some(1e-6), 0),
        Form::Dino(registers) => (Some(1e-5), registers),
        Form::Plain | Form::Distilled | Form::Clip => (None, 0),
    };
    let (width, heads) =
        (usize::from(arguments.or("embed_dim", width)?), usize::from(arguments.or("num_heads", heads)?));
    let depth = usize::from(arguments.nullable("depth", None)?.map_or(depth, NonZero::get));
    let (patch, hidden) =
        (usize::from(arguments.or("patch_size", patch)?), width as f64 * arguments.or("mlp_ratio", ratio)?);
    let scale = arguments.nullable("init_values", scale)?.filter(|&scale| scale != 0.0);
    let embeds_patches_alone = arguments.or("no_embed_class", form == Form::Deit3 || registers > 0)?;
    let (registers, has_class_token) =
        (usize::from(arguments.or("reg_tokens", registers)?), arguments.or("class_token", true)?);
    let (norms_first, qkv_bias) =
        (arguments.or("pre_norm", form == Form::Clip)?, Some(arguments.or("qkv_bias", true)?));
    let pool = arguments.or("global_pool", String::from("token"))?;
    let (is_pooled, is_distilled) = (pool == "avg", form == Form::Distilled);
    ensure!(
        Model: (pool == "token" && has_class_token) || (is_pooled && !is_distilled),
        "global_pool is {pool:?}; expected avg, or token for a model that has a class token"
    );
    let last_norm = if arguments.or("fc_norm", is_pooled)? { "fc_norm" } else { "norm" };
    let (activation, dropout) = (arguments.activation(Layer::gelu())?, arguments.dropout()?);
    let stochastic_depth = arguments.stochastic_depth(depth - 1)?;
    arguments.finish(&json!({
        "dynamic_img_pad": false, "final_norm": true, "pool_include_prefix": false, "pos_embed": "learn",
        "proj_bias": true, "qk_norm": false, "scale_attn_norm": false, "scale_mlp_norm": false,
    }))?;
    (arguments.side, arguments.pool) = (side, pool);

    let norm = |name: &str| Layer::layer_norm(if form == Form::Clip { 1e-5 } else { 1e-6 }).named(name);
    // Each goes in front of those before it.
    let tokens = [("reg_token", registers), ("dist_token", is_distilled.into()), ("cls_token", has_class_token.into())];
    let mut layers = vec![Conv::new(width, patch).stride(patch).bias(!norms_first).named("patch_embed.proj")];
    layers.extend(tokens.iter().filter(|(_, count)| *count > 0).map(|&(name, count)| Layer::tokens(count).named(name)));
    layers.insert(if embeds_patches_alone { 1 } else { layers.len() }, Layer::position_embedding().named("pos_embed"));
    layers.extend(norms_first.then(|| norm("norm_pre")));
    for block in 0..depth {
        let name = |name: &str| format!("blocks.{block}.{name}");
        let residual = |mut body: Vec<Layer>, scale_name| {
            body.extend(scale.map(|scale| Layer::scale(scale).named(&name(scale_name))));
            body.extend(stochastic_depth(block));
            Layer::sum([Vec::new(), body])
        };
        let attention = Layer::of(Kind::Attention { heads, qkv_bias }).named(&name("attn"));
        layers.push(residual(vec![norm(&name("norm1")), attention], "ls1.gamma"));
        // From here on no position sees another, so those that the classifier does not read can go.
        layers.extend((block + 1 == depth).then(|| match is_pooled {
            true => Layer::select(tokens.iter().map(|(_, count)| count).sum(), None),
            false => Layer::select(0, Some(1 + usize::from(is_distilled))),
        }));
        let linear = |own, features| Linear::new(features).per_position().named(&name(own));
        let (first, second) = (linear("mlp.fc1", hidden as usize), linear("mlp.fc2", width));
        layers.push(residual(vec![norm(&name("norm2")), first, activation.clone(), second], "ls2.gamma"));
    }
    let pool = is_pooled.then(Layer::global_average_pool);
    let ending = if last_norm == "norm" { [Some(norm(last_norm)), pool] } else { [pool, Some(norm(last_norm))] };
    layers.extend(ending.into_iter().flatten());
    if is_distilled {
        let head = |(token, name)| vec![Layer::select(token, Some(1)), Linear::head().named(name)];
        layers.push(Layer::of(Kind::Sum {
            branches: [(0, "head"), (1, "head_dist")].map(head).into(),
            factor: Some(0.5),
        }));
    } else {
        layers.extend(dropout.into_iter().chain([Linear::head().named("head")]));
    }
    Ok(Some(layers))
}
