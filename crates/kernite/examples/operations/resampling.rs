//! Resizing and the grid sampler, with the settings of PyTorch's functions. A gradient asks for the backward pass.

use kernite::op::{AffineGrid, AffineGridBackward, GridPadding, GridSample, Resize, Rounding};
use kernite::{AnyPlan, Device};

use crate::request::{Outcome, Request};

pub fn resize(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let (x, sizes): (_, Vec<usize>) = (request.tensor("x")?, request.setting("size")?);
    let antialias = request.setting("antialias")?;
    let ratios = Vec::from_iter(x.sizes()[2..].iter().zip(&sizes).map(|(&from, &to)| (from as f64 / to as f64, 0.0)));
    let resize = match request.setting::<String>("mode")?.as_str() {
        "nearest" => Resize::nearest(Rounding::Down).coordinates(ratios),
        "nearest-exact" => Resize::nearest(Rounding::HalfUp),
        "linear" | "bilinear" | "trilinear" => Resize::linear(),
        "bicubic" => Resize::cubic(if antialias { -0.5 } else { -0.75 }),
        other => return Err(format!("there is no mode named {other}").into()),
    };
    let align_corners = request.setting::<Option<bool>>("align_corners")?.unwrap_or(false);
    let resize = resize.align_corners(align_corners).antialias(antialias).exclude_outside(antialias);
    match request.optional("dy")? {
        Some(dy) => request.plan(device, &resize.backward(&x, &dy)?),
        None => request.plan(device, &resize.forward(&x, sizes)?),
    }
}

pub fn grid_sample(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let (x, grid) = (request.tensor("x")?, request.tensor("grid")?);
    let padding = match request.setting::<String>("padding_mode")?.as_str() {
        "zeros" => GridPadding::Zeros,
        "border" => GridPadding::Border,
        "reflection" => GridPadding::Reflection,
        other => return Err(format!("there is no padding named {other}").into()),
    };
    let sampler = GridSample::new().align_corners(request.setting("align_corners")?).padding(padding);
    let sampler = sampler.nearest(request.setting::<String>("mode")? == "nearest");
    match request.optional("dy")? {
        Some(dy) => request.plan(device, &sampler.backward(&x, &grid, &dy)?),
        None => request.plan(device, &sampler.forward(&x, &grid)?),
    }
}

pub fn affine_grid(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let align_corners = request.setting("align_corners")?;
    match request.optional("dgrid")? {
        Some(dgrid) => request.plan(device, &AffineGridBackward::new(&dgrid, align_corners)?),
        None => {
            request.plan(device, &AffineGrid::new(&request.tensor("theta")?, request.setting("size")?, align_corners)?)
        }
    }
}
