//! Winograd's method over the height and the width, with one matrix product for each point of the transform.
//!
//! The fused form takes a block of tiles through every step on one core. The other runs each step over all tiles, so
//! that each transformed value is made once, however the product is shared out. A strided layer is taken a phase at a
//! time, or with few channels is `folded`.

mod filter_gradient;
mod folded;
mod forward;
mod lines;
mod square;
mod tiles;

use tiles::Tiles;

use super::correlation::Correlation;
use super::direct::{self, Lanes};
use super::{Packing, Setting, Stage, Stages};
use crate::Algorithm;
use crate::backend::Offer;
use crate::cpu::cost;
use crate::op::conv::{ConvProblem, Pass};
use crate::winograd::MAX_SIZE;

/// The most tiles that dilation may interleave.
const MAX_PER_CELL: usize = 256;

/// The phases of a stride that are worth a stage each, and the channels that then are.
const MAX_PHASES: usize = 4;
const LEAST_PHASED: usize = 16;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up the product at one point.
const POINT: f64 = 100.0;
/// On a layer whose phases each pass over the images again: channels-last ones, and planar ones.
const PHASED_FACTORS: [f64; 2] = [1.12, 1.3];
/// The factor on [`traffic`] that a product causes, and partly hides.
const PRODUCT_TRAFFIC: f64 = 0.6;
/// The factor on [`traffic`] for storing an image's points.
const SPREAD_TRAFFIC: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Fused,
    Passes,
}

pub(super) fn offers(setting: &Setting, problem: &ConvProblem) -> Vec<Offer> {
    let (forward, pass) = (Correlation::forward(problem), problem.pass);
    let packings = if pass == Pass::BackwardFilter { &[Packing::InTasks][..] } else { &Packing::ALL };
    let mut offers = Vec::new();
    for (algorithm, form) in [(Algorithm::Winograd, Form::Fused), (Algorithm::WinogradNonFused, Form::Passes)] {
        for &packing in packings {
            let plan = |part: &Correlation| plan(setting, part, pass, form, packing);
            let outcome = check(&forward, pass).and_then(|()| {
                let stages = match pass {
                    _ if folded::applies(&forward) => {
                        let turned =
                            |it: &Correlation| plan(&if pass == Pass::BackwardData { it.phases()[0] } else { *it });
                        folded::plan(setting, &forward, pass, turned).map(Stages::of)
                    }
                    Pass::BackwardData => Stages::each(setting, &forward, pass, plan),
                    _ => Stages::by_source_phases(&forward, pass, plan),
                };
                let mut proposal = stages.ok_or("has no transform for this window")?.proposal(setting);
                if !folded::applies(&forward) && forward.slides[2..].iter().any(|slide| slide.step > 1) {
                    proposal.seconds *= PHASED_FACTORS[usize::from(forward.source.channel != 1)];
                }
                Ok(proposal)
            });
            offers.push(Offer { engine: packing.name(&algorithm.to_string()), algorithm: Some(algorithm), outcome });
        }
    }
    offers
}

/// For a correlation at stride 1.
fn plan(setting: &Setting, part: &Correlation, pass: Pass, form: Form, packing: Packing) -> Option<Box<dyn Stage>> {
    // A phase may be left with one tap, and nothing to save.
    let is_single = part.window()[2..] == [1; 2];
    match pass {
        Pass::BackwardFilter if is_single => {
            Some(direct::filter_gradient::plan(setting, &part.flattened(), Lanes::Filters))
        }
        _ if is_single => Some(direct::forward::plan(setting, &part.flattened(), Lanes::Filters, packing)),
        Pass::BackwardFilter => filter_gradient::plan(setting, transforms(setting, part), form),
        _ => forward::plan(setting, transforms(setting, part), form, packing),
    }
}

fn check(forward: &Correlation, pass: Pass) -> Result<(), String> {
    let [_, _, height, width] = forward.slides;
    let [rows, columns] = [height, width].map(|slide| slide.taps.div_ceil(slide.phases()));
    let is_whole = [height.step, width.step] == [1; 2];
    if !(2..MAX_SIZE).contains(&rows.max(columns)) {
        let each = if is_whole { "" } else { " in each phase of the stride" };
        Err(format!("needs a window from 1x2 to {0}x{0}{each}, but it is {rows}x{columns}", MAX_SIZE - 1))
    } else if height.dilation * width.dilation > MAX_PER_CELL {
        Err(format!("needs a dilation of at most 16x16, but it is {}x{}", height.dilation, width.dilation))
    } else if is_whole || folded::applies(forward) {
        Ok(())
    } else if height.phases() * width.phases() > MAX_PHASES || forward.channels.min(forward.filters) < LEAST_PHASED {
        Err(format!("needs stride 1, or at most {MAX_PHASES} phases with {LEAST_PHASED} channels on each side"))
    } else if pass == Pass::Forward && !forward.is_wide() {
        Err("needs stride 1, or f32 or f64 to add up the phases in".into())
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
    let each = cost::OVERLAPPED_MEMORY * (beyond(cost::own_cache_bytes()) + beyond(cost::SHARED_CACHE_BYTES));
    each * (len / tiles.registers.lanes) as f64
}
