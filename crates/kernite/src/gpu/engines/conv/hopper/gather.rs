//! The forward pass, the data gradient and the matrix product, with TMA gathering each tap's pixels.

use super::maps::{Filter, Image, Windows};
use super::{AXES, BARRIER_BYTES, Left, Products, job_cycles, loading_cycles, row_widths, stages, tile_widths};
use crate::gpu::capabilities::Capabilities;
use crate::gpu::engines::conv::phase::{Gather, Phase};
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;

const MAX_PHASES: usize = 64;

/// Consumers, the teams that they form, and each one's products of 64 rows.
const WARPGROUP_LAYOUTS: [[usize; 3]; 6] = [[2, 1, 1], [2, 1, 2], [3, 1, 1], [2, 2, 1], [2, 2, 2], [2, 2, 4]];

struct Operands {
    gather: Gather,
    phases: Vec<[Phase; 3]>,
    windows: Windows,
    filter: Filter,
    output: Output,
}

#[derive(Clone, Copy)]
struct Tiling {
    products: Products,
    teams: usize,
    row_bytes: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("wgmma", reason),
    };
    let mut candidates = Vec::new();
    for row_bytes in row_widths(operands.gather.depth, problem.dtype, operands.windows.needs_whole_chunks()) {
        for columns in tile_widths(operands.output.columns, operands.filter.is_transposed) {
            for [consumers, teams, rows] in WARPGROUP_LAYOUTS {
                let tiling = Tiling {
                    products: Products { dtype: problem.dtype, left: Left::Plain, consumers, rows, columns },
                    teams,
                    row_bytes,
                };
                if tiling.products.fit_in_registers() {
                    candidates.push((operands.seconds(tiling, context), tiling));
                }
            }
        }
    }
    quickest("wgmma", Ok(candidates), |seconds, tiling| (tiling.name(), operands.recipe(tiling, seconds, context)))
}

impl Tiling {
    fn rows(&self) -> usize {
        self.products.consumers / self.teams * self.products.rows * 64
    }

    fn stage_bytes(&self) -> usize {
        self.rows() * self.row_bytes + (self.products.columns * self.row_bytes).next_multiple_of(1024)
    }

    fn name(&self) -> String {
        let Self { products, teams, row_bytes } = self;
        format!("{}x{}x{}t{teams}", self.rows(), products.columns, row_bytes / products.dtype.size())
    }
}

impl Operands {
    fn new(problem: &ConvProblem) -> Result<Self, String> {
        let (gather, mut output) = (Gather::of(problem)?, Output::of(problem, true));
        output.is_interleaved = gather.axes[2].phases.len() > 1;
        let phases: Vec<_> = gather.phases().collect();
        require!(phases.len() <= MAX_PHASES, "takes at most {MAX_PHASES} stride phases");
        // Rows of different phases are not neighbours.
        output.aligned = phases.len() == 1 || !output.access(1).along_rows;
        let windows = Windows::new(Image::of(problem, gather.source_slot), &gather.axes)?;
        let filter = Filter::new(problem, &gather, output.columns)?;
        Ok(Self { gather, phases, windows, filter, output })
    }

    fn chunks(&self, tiling: Tiling) -> usize {
        (self.gather.depth * tiling.products.dtype.size()).div_ceil(tiling.row_bytes)
    }

    /// The steps of a tile, over all of its phases.
    fn steps(&self, tiling: Tiling) -> usize {
        let taps = self.phases.iter().map(|phases| phases.iter().map(|phase| phase.taps).product::<usize>());
        taps.sum::<usize>() * self.chunks(tiling)
    }

    /// The ring's stages, and whether a block's filter can stay in them. It can if all of its tiles have the same
    /// columns, and each lap of the ring takes whole tiles, which is worth up to a third of the stages.
    fn ring(&self, tiling: Tiling, device: &Capabilities) -> (usize, bool) {
        let most = stages(tiling.stage_bytes(), 0, device).min(16);
        let whole = most - most % self.steps(tiling).max(1);
        let has_own_columns = self.output.groups == 1 && device.units.is_multiple_of(self.tiles(tiling)[1]);
        if has_own_columns && 3 * whole >= 2 * most { (whole, true) } else { (most, false) }
    }

    /// Along the rows and along the columns.
    fn tiles(&self, tiling: Tiling) -> [usize; 2] {
        let pixels = self.output.row_sizes[0] * self.windows.grid.iter().product::<usize>();
        [pixels.div_ceil(tiling.rows()), self.output.columns.div_ceil(tiling.products.columns)]
    }

    fn seconds(&self, tiling: Tiling, context: Context<'_>) -> f64 {
        let (device, Tiling { products, teams, row_bytes }) = (context.device, tiling);
        let tiles = self.tiles(tiling).iter().product::<usize>() * self.output.groups;
        let jobs = tiles.div_ceil(device.units) * self.phases.len();
        let multiplying = (tiling.rows() / 64 * row_bytes / 32) as f64 * products.cycles();
        // The cache serves a short row no faster than a whole line's half.
        let loading =
            loading_cycles(tiling.rows() * row_bytes.max(64), self.tiles(tiling)[1], products.columns * row_bytes);
        let step =
            multiplying.max(loading).max(150.0) + 0.05 * multiplying.min(loading) + (128 - row_bytes) as f64 / 2.0;
        let steps = self.steps(tiling) as f64 / self.phases.len() as f64;
        let storing = products.storing_cycles(products.consumers / teams, &self.output);
        let cycles = job_cycles(jobs, teams, steps * step, storing);
        overlapped(
            cycles / device.clock,
            device.memory_seconds(self.windows.image.bytes() + self.filter.bytes + self.output.bytes()),
        )
    }

    fn recipe(&self, tiling: Tiling, seconds: f64, context: Context<'_>) -> Recipe {
        let Tiling { products, teams, row_bytes } = tiling;
        let ([row_tiles, column_tiles], (stages, keeps_filter)) =
            (self.tiles(tiling), self.ring(tiling, context.device));
        let tiles = row_tiles * column_tiles * self.output.groups;
        let filter_tiles =
            if keeps_filter { stages / self.steps(tiling).max(1) } else { tiles.div_ceil(context.device.units) };
        let window = self.gather.window;
        let tap_pitches = [window[1] * window[2], window[2], 1];
        let entry = |phases: &[Phase; 3]| {
            let list = |value: &dyn Fn(usize) -> isize| format!("{{{}, {}, {}}}", value(0), value(1), value(2));
            let (first, taps) = (list(&|i| phases[i].first as isize), list(&|i| phases[i].taps as isize));
            let tap: usize = (0..3).map(|i| phases[i].tap * tap_pitches[i]).sum();
            format!("{{{first}, {taps}, {}, {tap}}}", list(&|i| self.windows.offset(i, &phases[i])))
        };

        let text = include_str!("../../../kernels/sm90/gather.cu");
        let mut launch = products.launch("wgmma_gather", text, self.filter.is_transposed, &self.output);
        launch = self.filter.bind(self.windows.bind(launch, row_bytes, tiling.rows()), row_bytes, products.columns);
        for ((name, axis), pitch) in AXES.iter().zip(&self.gather.axes).zip(tap_pitches) {
            launch = launch
                .define(format!("SPACING_{name}"), axis.spacing)
                .define(format!("TAP_STEP_{name}"), axis.tap_step * pitch);
        }
        let launch = launch
            .define("TEAMS", teams)
            .define("STAGES", stages)
            .define("PHASES", self.phases.len())
            .define("PHASE_TABLE", format!("{{{}}}", self.phases.iter().map(entry).collect::<Vec<_>>().join(", ")))
            .index("batch", self.output.row_sizes[0])
            .index("chunks", self.chunks(tiling))
            .index("tiles", tiles)
            .index("filter_jobs", filter_tiles * self.phases.len())
            .divisor("row_tiles", row_tiles)
            .divisor("column_tiles", column_tiles)
            .dynamic_shared(stages * tiling.stage_bytes() + BARRIER_BYTES)
            .grid(tiles.min(context.device.units), products.threads());
        Recipe::single(launch, seconds)
    }
}
