//! The engines on `wgmma` and TMA, and what their launches and cost models share.

mod filter_gradient;
mod gather;
mod halo;
mod halo_filter_gradient;
mod maps;
mod planar_filter_gradient;
mod planar_pointwise;

use crate::DType;
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{BlockCost, Schedule};
use crate::gpu::engines::product::wgmma::{Left, Products};
use crate::gpu::engines::shortlist::declined;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::Launch;
use crate::gpu::recipe::{NARROW_EXTENT, Recipe};
use crate::op::conv::{ConvProblem, Pass};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    if context.device.level < Level::Sm90 || problem.dtype == DType::F64 {
        return Vec::new();
    }
    let geometry = &problem.geometry;
    let pixels = problem.batch * geometry.input_pixels().max(geometry.output_pixels());
    let counts = [pixels, problem.groups * problem.channels.max(problem.filters), problem.channels * geometry.taps()];
    let mut bids = match problem.pass {
        _ if !context.aligned => return declined("wgmma", "needs operands aligned to 16 bytes".into()),
        _ if counts.iter().any(|&count| count > NARROW_EXTENT) => {
            return declined("wgmma", "counts only to 2^30".into());
        }
        Pass::BackwardFilter if problem.dtype == DType::F32 => return planar_filter_gradient::bids(problem, context),
        Pass::BackwardFilter => filter_gradient::bids(problem, context),
        _ => gather::bids(problem, context),
    };
    if geometry.taps() == 1 && problem.dtype == DType::F32 {
        bids.extend(planar_pointwise::bids(problem, context));
    }
    if geometry.taps() > 1 && geometry.stride == [1; 3] {
        let halo = if problem.pass == Pass::BackwardFilter { halo_filter_gradient::bids } else { halo::bids };
        bids.extend(halo(problem, context));
    }
    bids
}

const AXES: [&str; 3] = ["D", "H", "W"];
const LOWERCASE_AXES: [&str; 3] = ["d", "h", "w"];

/// From a kernel's start to its first product.
const START_CYCLES: f64 = 2500.0;

/// The cycles for a unit to load `own` bytes, which few others want, and `common` ones, which the cache serves to many
/// units at once.
fn loading_cycles(own: usize, sharers: usize, common: usize) -> f64 {
    const PORT_BYTES: f64 = 56.0;
    let served = own as f64 / if sharers > 1 { 42.0 } else { 31.0 } + common as f64 / 110.0;
    served.max((own + common) as f64 / PORT_BYTES)
}

/// What one block costs that keeps `products` over a split of the pixels, and then stores them as partial sums.
fn split_cost(products: Products, step: f64) -> BlockCost {
    BlockCost {
        step,
        step_latency: step,
        ends: 300.0 + (products.consumers * 128 * products.sums()) as f64 / 7.0,
        resident: 1,
    }
}

/// How many buffers of `bytes` fit beside `reserved` bytes and the barriers.
fn stages(bytes: usize, reserved: usize, device: &Capabilities) -> usize {
    device.shared.saturating_sub(reserved + BARRIER_BYTES) / bytes
}

const BARRIER_BYTES: usize = 1024;

/// The widths of a chunk of `channels`, in bytes, that are worth trying. `must_divide` rules out a ragged last chunk.
fn row_widths(channels: usize, dtype: DType, must_divide: bool) -> impl Iterator<Item = usize> {
    let bytes = channels * dtype.size();
    let is_useful = move |width: usize| match must_divide {
        true => bytes.is_multiple_of(width),
        false => width == 32 || bytes > width / 2,
    };
    [128, 64, 32].into_iter().filter(move |&width| is_useful(width))
}

/// The widths of a tile that cover `columns` with little waste. A transposed filter comes in whole panels.
fn tile_widths(columns: usize, is_transposed: bool) -> Vec<usize> {
    let round = |width: usize| match width {
        _ if !is_transposed => width.next_multiple_of(16),
        ..=64 => width.next_power_of_two().max(16),
        _ => width.next_multiple_of(64),
    };
    let mut widths = Vec::from([256, 192, 128, 64, 32].map(|most| round(columns.div_ceil(columns.div_ceil(most)))));
    widths.dedup();
    widths
}

/// The cycles for a persistent block to do `jobs`, each of which multiplies and then stores.
fn job_cycles(jobs: usize, teams: usize, multiplying: f64, storing: f64) -> f64 {
    let each =
        if teams == 1 { multiplying + storing } else { (multiplying + 150.0).max((multiplying + storing) / 2.0) };
    START_CYCLES + (jobs - 1) as f64 * each + multiplying + storing
}

/// A filter gradient's output, with filters as rows and each tap's channels in turn as columns.
fn produce_filter(output: &Output, schedule: &Schedule, product: impl FnOnce(&Output) -> Launch) -> Recipe {
    let mut recipe = Recipe::default();
    match output.transposed().filter(|_| schedule.splits == 1) {
        Some(transposed) => recipe.run.push(product(&transposed), schedule.seconds),
        None => output.produce_through_partials(&mut recipe, schedule, |partials| {
            product(&partials.transposed().expect("partial sums have no gaps"))
        }),
    }
    recipe
}

/// The output of a filter gradient, with channels as the innermost digit of its rows.
fn filter_output(problem: &ConvProblem) -> Output {
    let mut output = Output::of(problem, true);
    output.row_sizes.rotate_left(1);
    output.strides.rows.rotate_left(1);
    output
}

/// As `with_fragments` sees a filter gradient, but with vectors that never cross from one tap to the next.
fn within_taps(output: &Output, channels: usize) -> Output {
    Output { aligned: output.aligned && (channels * output.dtype.size()).is_multiple_of(16), ..*output }
}
