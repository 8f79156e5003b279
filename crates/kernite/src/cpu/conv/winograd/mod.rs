//! Winograd's method over the height and the width, with one matrix product for each point of the transform.
//!
//! The fused form takes a block of tiles through every step on one core. The other runs each step over all tiles, so
//! that each transformed value is made once, however the product is shared out.

mod filter_gradient;
mod forward;
mod lines;
mod square;
mod tiles;

use tiles::Tiles;

use super::correlation::Correlation;
use super::{Packing, Setting, Stages};
use crate::Algorithm;
use crate::backend::Offer;
use crate::cpu::cost;
use crate::op::conv::{ConvProblem, Pass};
use crate::winograd::MAX_SIZE;

/// The most tiles that dilation may interleave.
const MAX_PER_CELL: usize = 256;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up the product at one point.
const POINT: f64 = 100.0;
/// The factor on [`traffic`] that a product causes, and partly hides.
const PRODUCT_TRAFFIC: f64 = 0.6;
/// The factor on [`traffic`] for storing an image's points.
const SPREAD_TRAFFIC: f64 = 1.5;
/// The bytes that stay in a core's own cache.
const OWN_CACHE_BYTES: usize = 3 * cost::BUFFER_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Fused,
    Passes,
}

pub(super) fn offers(setting: &Setting, problem: &ConvProblem) -> Vec<Offer> {
    let forward = Correlation::forward(problem);
    let packings = if problem.pass == Pass::BackwardFilter { &[Packing::InTasks][..] } else { &Packing::ALL };
    let mut offers = Vec::new();
    for (algorithm, form) in [(Algorithm::Winograd, Form::Fused), (Algorithm::WinogradNonFused, Form::Passes)] {
        for &packing in packings {
            let plan = |correlation: &Correlation| match problem.pass {
                Pass::BackwardFilter => filter_gradient::plan(setting, transforms(setting, correlation), form),
                _ => forward::plan(setting, transforms(setting, correlation), form, packing),
            };
            let outcome = check(&forward).and_then(|()| {
                let stages = Stages::each(setting, &forward, problem.pass, plan);
                stages.map(|stages| stages.proposal(setting)).ok_or_else(|| "has no transform for this window".into())
            });
            offers.push(Offer { engine: packing.name(&algorithm.to_string()), algorithm: Some(algorithm), outcome });
        }
    }
    offers
}

fn check(forward: &Correlation) -> Result<(), String> {
    let [_, _, height, width] = forward.slides;
    if height.step > 1 || width.step > 1 {
        Err(format!("needs stride 1, but it is {}x{}", height.step, width.step))
    } else if !(2..MAX_SIZE).contains(&height.taps.max(width.taps)) {
        Err(format!("needs a window from 1x2 to {0}x{0}, but it is {1}x{2}", MAX_SIZE - 1, height.taps, width.taps))
    } else if height.dilation * width.dilation > MAX_PER_CELL {
        Err(format!("needs a dilation of at most 16x16, but it is {}x{}", height.dilation, width.dilation))
    } else {
        Ok(())
    }
}

/// The transforms worth considering: for each limit on their size, those with the fewest products.
fn transforms(setting: &Setting, correlation: &Correlation) -> impl Iterator<Item = Tiles> {
    let fewest = |limit: usize, axis: usize| {
        let slide = &correlation.slides[axis];
        tiles::sizes(slide).filter(|&size| size <= limit).min_by_key(|&size| size * tiles::cells(slide, size))
    };
    let mut sizes: Vec<_> =
        lines::SIZES.iter().filter_map(|&limit| Some([fewest(limit, 2)?, fewest(limit, 3)?])).collect();
    sizes.dedup();
    sizes.into_iter().map(|size| Tiles::new(correlation, setting.registers, size))
}

/// The cost of moving `len` elements to or from buffers that hold `held` bytes in all.
fn traffic(tiles: &Tiles, len: usize, held: usize) -> f64 {
    let beyond = |cache: usize| (1.0 - cache as f64 / held as f64).max(0.0);
    let each = cost::OVERLAPPED_MEMORY * (beyond(OWN_CACHE_BYTES) + beyond(cost::SHARED_CACHE_BYTES));
    each * (len / tiles.registers.lanes) as f64
}
