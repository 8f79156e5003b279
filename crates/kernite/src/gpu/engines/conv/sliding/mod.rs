//! The forward pass and the data gradient with the whole filter in shared memory, one line of the source at a time.
//! Costs are in one unit's cycles.

mod operands;

use operands::Operands;

use crate::DType;
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::engines::product::mma::{form, sustained_lanes, with_vectors};
use crate::gpu::engines::product::output::Access;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::product::wgmma::{CYCLES_PER_COLUMN, with_wgmma};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::walk::dividing;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, Pass};

const NAME: &str = "sliding";

/// The most products in a step, which are all unrolled.
const MOST_PRODUCTS: usize = 96;
/// For a thread's addresses and counters.
const OTHER_REGISTERS: usize = 24;

/// What shared memory and the first-level cache move in a cycle.
const PORT_BYTES: f64 = 128.0;
/// For a warp to load one element in each lane.
const ELEMENT_LOAD_CYCLES: f64 = 2.0;
/// For each element that is stored into its stride phase.
const UNFOLDING_CYCLES: f64 = 0.3;
/// For each element that is stored into planes: by itself, and in a vector.
const TURNING_CYCLES: [f64; 2] = [0.2, 0.12];
/// From a team's last product to its next, without the storing.
const TURN_CYCLES: f64 = 400.0;
/// From asking for a line to having it.
const LINE_LATENCY_CYCLES: f64 = 1400.0;
/// From a kernel's start to its first product, and what each sector of the filter adds.
const START_CYCLES: f64 = 3000.0;
const FILTER_SECTOR_CYCLES: f64 = 1.2;
/// What the first-level cache has beyond the most shared memory, and the steps in which it gives that up.
const LEAST_CACHE_BYTES: usize = 28 << 10;
const CARVE_OUT_BYTES: usize = 32 << 10;
/// For so long a load holds its lines of that cache.
const CACHE_HOLDING_CYCLES: f64 = 2200.0;
/// On the memory's time.
const MEMORY_FACTOR: f64 = 1.15;
/// Each run that is stored into a plane costs as much as this many more bytes, and more where strips cut the rows.
const RUN_BYTES: [f64; 2] = [130.0, 340.0];
/// The same for each group's part of a pixel.
const SHARED_LINE_BYTES: f64 = 14.0;

#[derive(Clone, Copy)]
struct Tiling {
    teams: usize,
    /// In pixels.
    line: usize,
    columns: usize,
    /// The warps of a team that share each pixel, and divide the columns.
    warps_across: usize,
    row_bytes: usize,
    /// Whether no image is cut between two strips, which would share lines of memory but reach them at different times.
    keeps_rows: bool,
}

struct Choice<'a> {
    operands: &'a Operands,
    device: &'a Capabilities,
    tiling: Tiling,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let geometry = &problem.geometry;
    if geometry.stride != [1; 3] { Vec::new() } else { with_filter_of(problem, problem, context) }
}

/// For the images of `plain` and the filter of `folded`, whose stride phases are channels, or whose groups are narrower.
pub(super) fn with_filter_of(plain: &ConvProblem, folded: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    if plain.pass == Pass::BackwardFilter || plain.dtype == DType::F64 || !super::uses_tensor_cores(plain, context) {
        return Vec::new();
    }
    let operands = match Operands::new(plain, folded, context) {
        Ok(operands) => operands,
        Err(reason) => return declined(NAME, reason),
    };
    let bytes = operands.depth() * plain.dtype.size();
    let row_bytes = [128, 64, 32].into_iter().min_by_key(|&width| bytes.next_multiple_of(width)).unwrap_or(32);
    let mut candidates = Vec::new();
    let even = |most: usize| operands.columns().div_ceil(operands.columns().div_ceil(most)).next_multiple_of(16);
    let mut widths = Vec::from([256, 128, 80, 64, 48, 32, 16].map(even));
    widths.dedup();
    let across: &[usize] = if context.device.level >= Level::Sm90 { &[1] } else { &[1, 2, 4] };
    for (columns, &warps_across) in widths.into_iter().flat_map(|n| across.iter().map(move |warps| (n, warps))) {
        for (line, teams) in [64, 128, 256].into_iter().flat_map(|line| (2..=4).map(move |teams| (line, teams))) {
            let tilings =
                [false, true].map(|keeps_rows| Tiling { teams, line, columns, warps_across, row_bytes, keeps_rows });
            let choices = tilings.map(|tiling| Choice { operands: &operands, device: context.device, tiling });
            let timed = choices.into_iter().filter(Choice::fits).map(|choice| (choice.seconds(), choice));
            candidates.extend(timed);
        }
    }
    quickest(NAME, Ok(candidates), |seconds, choice| {
        let Tiling { teams, line, columns, warps_across, keeps_rows, .. } = choice.tiling;
        let cut = if keeps_rows { "" } else { "-cut" };
        (format!("{line}x{columns}w{warps_across}t{teams}{cut}"), Recipe::single(choice.launch(), seconds))
    })
}

impl Choice<'_> {
    fn has_wgmma(&self) -> bool {
        self.device.level >= Level::Sm90
    }

    fn chunks(&self) -> usize {
        (self.operands.depth() * self.operands.dtype.size()).div_ceil(self.tiling.row_bytes)
    }

    /// Of a pixel in a line.
    fn pixel_bytes(&self) -> usize {
        self.operands.window()[0] * self.chunks() * self.tiling.row_bytes
    }

    /// The columns of a product.
    fn stacked(&self) -> usize {
        self.operands.window()[1] * self.tiling.columns
    }

    /// Of 64 pixels by 32 bytes of depth, in a step.
    fn products(&self) -> usize {
        self.tiling.line / 64 * self.operands.window()[2] * self.pixel_bytes() / 32
    }

    fn filter_bytes(&self) -> usize {
        self.operands.window()[2] * self.stacked() * self.pixel_bytes()
    }

    /// A line's buffer also turns results that are stored in planes.
    fn line_bytes(&self) -> usize {
        let Tiling { line, columns, row_bytes, .. } = self.tiling;
        let turned = if self.operands.stores_planes() { 4 * columns * (line + 4) } else { 0 };
        (line * self.pixel_bytes() + self.operands.halo() * row_bytes).max(turned).next_multiple_of(1024)
    }

    fn shared_bytes(&self) -> usize {
        self.filter_bytes().next_multiple_of(1024) + self.tiling.teams * self.line_bytes()
    }

    /// The elements or vectors of a line that each thread loads.
    fn loads(&self) -> usize {
        let Operands { dtype, is_source_in_vectors, .. } = self.operands;
        self.tiling.line * self.pixel_bytes() / 128 / if *is_source_in_vectors { 16 } else { dtype.size() }
    }

    fn registers(&self) -> usize {
        let (Tiling { line, warps_across, .. }, operands) = (self.tiling, self.operands);
        let blocks = line / 64 * warps_across;
        let fragments = if self.has_wgmma() { 0 } else { 4 * (blocks + self.stacked() / warps_across / 16) };
        let held = if operands.is_source_in_vectors { 4 * self.loads() } else { 3 * self.loads() / 2 };
        line * self.stacked() / 128 + held + fragments + 4 * blocks + OTHER_REGISTERS
    }

    /// The results of a line.
    fn advance(&self) -> usize {
        let (Tiling { line, keeps_rows, .. }, pitch, alignment) =
            (self.tiling, self.pitch(), self.operands.alignment());
        let complete = line.saturating_sub(self.operands.halo());
        match keeps_rows {
            true => (complete + pitch - self.operands.results[2]) / pitch * pitch,
            false => complete / alignment * alignment,
        }
    }

    fn pitch(&self) -> usize {
        self.operands.least_pitch().next_multiple_of(self.operands.alignment())
    }

    fn column_tiles(&self) -> usize {
        self.operands.columns().div_ceil(self.tiling.columns)
    }

    fn fits(&self) -> bool {
        self.stacked() <= 256
            && self.tiling.columns.is_multiple_of(16 * self.tiling.warps_across)
            && self.advance() > 0
            && self.products() <= MOST_PRODUCTS
            && self.registers() <= [255, 168, 128][self.tiling.teams - 2]
            && self.shared_bytes() <= self.device.shared
            && self.column_tiles() * self.operands.output.groups <= self.device.units
    }

    /// The rows of all strips, each team's share of them, and the blocks for each tile of the filter.
    fn division(&self) -> [usize; 3] {
        let ([depth, height, width], teams) = (self.operands.results, self.tiling.teams);
        let pixels = (self.operands.source.sizes[0] * depth - 1) * self.pitch() + width;
        let rows = pixels.div_ceil(self.advance()) * height;
        let workers = self.device.units / (self.column_tiles() * self.operands.output.groups);
        let share = rows.div_ceil(workers * teams);
        [rows, share, rows.div_ceil(share * teams)]
    }

    fn access(&self) -> Access {
        let own_columns = self.tiling.columns / self.tiling.warps_across / 4;
        self.operands.output.access(match self.operands {
            operands if operands.unfolds() || operands.stores_planes() => operands.alignment(),
            operands => dividing(16 / operands.dtype.size(), [own_columns]),
        })
    }

    /// Of the tensor cores, and of shared memory for their operands, in a step.
    fn multiplying_cycles(&self) -> [f64; 2] {
        let (products, stacked, size) = (self.products() as f64, self.stacked() as f64, self.operands.dtype.size());
        if self.has_wgmma() {
            return [products * stacked * CYCLES_PER_COLUMN, products * (64.0 + stacked) * 32.0 / PORT_BYTES];
        }
        let (warps_across, blocks) = (self.tiling.warps_across as f64, (self.tiling.line / 64) as f64);
        let rows_read = 64.0 * warps_across + stacked * 4.0 / warps_across / blocks;
        [
            products * 64.0 * stacked * (32 / size) as f64 / sustained_lanes(self.device, size),
            products * rows_read * 32.0 / PORT_BYTES,
        ]
    }

    fn seconds(&self) -> f64 {
        let (Self { operands, device, tiling }, [tensor, reading]) = (self, self.multiplying_cycles());
        let (size, copying) = (operands.dtype.size(), (tiling.line * self.pixel_bytes()) as f64 / PORT_BYTES);
        let loading =
            if operands.is_source_in_vectors { copying } else { (4 * self.loads()) as f64 * ELEMENT_LOAD_CYCLES };
        let per_result = match self.access() {
            _ if operands.unfolds() => UNFOLDING_CYCLES,
            Access { along_rows: true, vector } => TURNING_CYCLES[usize::from(vector > 1)],
            _ => operands.output.cycles_to_store_fragments(),
        };
        let storing = (tiling.line * tiling.columns) as f64 * per_result;
        let cache = LEAST_CACHE_BYTES + (device.shared - self.shared_bytes()) / CARVE_OUT_BYTES * CARVE_OUT_BYTES;
        let held = (tiling.line * self.pixel_bytes()) as f64 * if operands.is_source_in_vectors { 1.0 } else { 1.5 };
        let waiting = held / cache as f64 * CACHE_HOLDING_CYCLES;
        let busy = overlapped(tensor, reading + copying + loading + storing / 2.0).max(waiting);
        let turn = (tensor.max(reading) + copying + loading + storing + TURN_CYCLES).max(LINE_LATENCY_CYCLES);
        let [_, share, _] = self.division();
        let strips = 1.0 + (share - 1) as f64 / operands.results[1] as f64;
        let steps = (share + operands.window()[1] - 1) as f64;
        let sliding = steps * overlapped(tiling.teams as f64 * busy, turn) + strips * LINE_LATENCY_CYCLES;
        let sectors = (self.filter_bytes() / size * operands.filter_spacing().min(32)) as f64 / 32.0;
        let run = (operands.results[2].min(self.advance()) * size) as f64;
        let scattering = if operands.stores_planes() { RUN_BYTES[usize::from(!tiling.keeps_rows)] / run } else { 0.0 };
        let read = (operands.source.sizes.iter().product::<usize>() * size) as f64;
        // A group's pixel may be less than a line, whose other parts go to other units.
        let shared_lines = if operands.output.groups > 1 && operands.is_source_in_vectors {
            SHARED_LINE_BYTES / (operands.depth() * size) as f64
        } else {
            0.0
        };
        let bytes = (read + operands.output.bytes() * (1.0 + scattering)) * (1.0 + shared_lines);
        (START_CYCLES + sectors * FILTER_SECTOR_CYCLES) / device.clock
            + overlapped(sliding / device.clock, MEMORY_FACTOR * device.memory_seconds(bytes))
    }

    fn launch(&self) -> KernelLaunch {
        let (Self { operands, tiling, .. }, [rows, share, workers]) = (self, self.division());
        let launch = KernelLaunch::new(NAME, include_str!("../../../kernels/sm80/sliding.cu"), DType::F32);
        let launch = with_vectors(operands.bind(launch), &operands.output, self.access())
            .header(include_str!("../../../kernels/edges.h"))
            .header(include_str!("../../../kernels/settling.h"))
            .header(include_str!("../../../kernels/sm80/warp.h"))
            .header(include_str!("../../../kernels/sm80/sliding.h"));
        match self.has_wgmma() {
            true => with_wgmma(launch, operands.dtype, &[self.stacked()])
                .header(include_str!("../../../kernels/sm90/sliding_products.h")),
            false => launch
                .define("MMA_FORM", form(operands.dtype))
                .header(include_str!("../../../kernels/sm80/sliding_products.h")),
        }
        .header(include_str!("../../../kernels/sm80/sliding_results.h"))
        .header(include_str!("../../../kernels/sm80/sliding_filter.h"))
        .define("LINE_BYTES", self.line_bytes())
        .define("TEAMS", tiling.teams)
        .define("LINE", tiling.line)
        .define("OWN_N", tiling.columns / tiling.warps_across)
        .define("TILE_N", tiling.columns)
        .define("ROW_BYTES", tiling.row_bytes)
        .define("CHUNKS", self.chunks())
        .scalar("one", 1.0)
        .index("advance", self.advance())
        .divisor("pitch", self.pitch())
        .index("all_rows", rows)
        .index("share", share)
        .divisor("column_tiles", self.column_tiles())
        .resident_blocks(1)
        .dynamic_shared(self.shared_bytes())
        .grid(workers * operands.output.groups * self.column_tiles(), 128 * tiling.teams)
    }
}
