//! The engines on `mma.sync` that copy each pixel once for all of its taps. Costs are in one unit's cycles.

mod filter_gradient;
mod gather;
mod patch;

use crate::DType;
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::engines::product::mma::{form, sustained_lanes, with_fragments};
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::shortlist::declined;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::op::conv::{ConvProblem, Pass};

const NAME: &str = "mma_halo";

/// The most vectors of 16 bytes in a chunk of a pixel's channels.
const MOST_VECTORS: usize = 16;
/// For a warp to read a fragment of 512 bytes from shared memory, and to copy as much into it.
const FRAGMENT_CYCLES: f64 = 4.0;
const COPY_CYCLES: f64 = 11.0;
/// On a step, when a scheduler has only one warp.
const LONE_WARP_FACTOR: f64 = 1.25;
/// What the driver takes of a unit's shared memory for each further block.
const RESERVED_BYTES: usize = 1024;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let geometry = &problem.geometry;
    // Hopper has the same on `wgmma`.
    let applies = context.device.level == Level::Sm80 && problem.dtype != DType::F64;
    match problem.pass {
        _ if !applies || geometry.taps() == 1 || geometry.stride != [1; 3] => Vec::new(),
        _ if !context.aligned => declined(NAME, "needs operands aligned to 16 bytes".into()),
        Pass::BackwardFilter if problem.dtype == DType::F32 => Vec::new(),
        Pass::BackwardFilter => filter_gradient::bids(problem, context),
        _ => gather::bids(problem, context),
    }
}

/// A block's warps along the rows and along the columns, and the rows and columns of each.
#[derive(Clone, Copy)]
struct Warps {
    across: [usize; 2],
    own: [usize; 2],
}

impl Warps {
    fn rows(&self) -> usize {
        self.across[0] * self.own[0]
    }

    fn columns(&self) -> usize {
        self.across[1] * self.own[1]
    }

    fn count(&self) -> usize {
        self.across[0] * self.across[1]
    }

    fn threads(&self) -> usize {
        32 * self.count()
    }

    /// The blocks whose registers a unit has room for.
    fn most_resident(&self, device: &Capabilities) -> usize {
        let registers = if self.own[0] * self.own[1] / 32 <= 64 { 168 } else { 256 };
        device.resident(self.threads(), registers).max(1)
    }

    /// To multiply `slices` of 32 bytes of depth, while `copied` bytes arrive.
    fn cycles(&self, slices: usize, copied: usize, dtype: DType, device: &Capabilities) -> f64 {
        let products = self.rows() * self.columns() * slices * 32 / dtype.size();
        let fragments = self.count() * slices * (self.own[0] + self.own[1]) / 16;
        let shared = fragments as f64 * FRAGMENT_CYCLES + copied as f64 / 512.0 * COPY_CYCLES;
        let working = overlapped(products as f64 / sustained_lanes(device, dtype.size()), shared);
        overlapped(working, copied as f64 / device.l2_bytes_per_cycle as f64)
    }

    fn latency_factor(&self) -> f64 {
        if self.count() < 8 { LONE_WARP_FACTOR } else { 1.0 }
    }

    fn launch(&self, name: &'static str, text: &'static str, dtype: DType, output: &Output) -> KernelLaunch {
        let launch = KernelLaunch::new(name, text, DType::F32)
            .header(include_str!("../../../kernels/sm80/warp.h"))
            .header(include_str!("../../../kernels/sm80/patch.h"))
            .define("MMA_FORM", form(dtype))
            .define("WARP_M", self.own[0])
            .define("WARP_N", self.own[1])
            .define("TILE_N", self.columns())
            .divisor("column_tiles", output.columns.div_ceil(self.columns()));
        with_fragments(launch, output)
    }
}

/// The bytes of shared memory that each of `resident` blocks may have.
fn room(resident: usize, device: &Capabilities) -> usize {
    ((device.shared + RESERVED_BYTES) / resident).saturating_sub(RESERVED_BYTES)
}

/// The chunks worth trying, in vectors, of a pixel that has so many `vectors`.
fn chunk_widths(vectors: usize) -> impl Iterator<Item = usize> {
    let widths = (1..=MOST_VECTORS).rev().filter(move |&width| vectors.is_multiple_of(width));
    // Shorter ones waste what the cache fetches.
    widths.enumerate().take_while(|&(rank, width)| rank == 0 || width >= 3).map(|(_, width)| width).take(3)
}

/// The size of the fewest even parts of `size` that have `most` or less.
fn even_part(size: usize, most: usize) -> usize {
    size.div_ceil(size.div_ceil(most))
}
