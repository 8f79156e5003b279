//! The forward pass and the data gradient, with TMA gathering each tap's pixels.

use super::maps::{Filter, Image, Windows};
use super::{AXES, LOWERCASE_AXES, row_widths};
use crate::gpu::capabilities::Capabilities;
use crate::gpu::engines::conv::phase::{Gather, Phase};
use crate::gpu::engines::product::bulk_store::BulkStore;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::product::wgmma::{BARRIER_BYTES, Left, TEAM_LAYOUTS, Teams, Warpgroups, job_cycles, stages};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;

const MOST_STAGES: usize = 16;

struct Operands {
    gather: Gather,
    phases: Vec<[Phase; 3]>,
    windows: Windows,
    filter: Filter,
    output: Output,
}

#[derive(Clone, Copy)]
struct Tiling {
    teams: Teams,
    row_bytes: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("wgmma", reason),
    };
    let mut candidates = Vec::new();
    for row_bytes in row_widths(operands.gather.depth, problem.dtype, operands.windows.needs_whole_chunks()) {
        for columns in operands.filter.operand.tile_widths(operands.output.columns) {
            for [consumers, count, rows] in TEAM_LAYOUTS {
                let warpgroups = Warpgroups { dtype: problem.dtype, left: Left::Shared, consumers, rows, columns };
                let tiling = Tiling { teams: Teams { warpgroups, count }, row_bytes };
                if tiling.teams.fit_in_registers() {
                    candidates.push((operands.seconds(tiling, context), tiling));
                }
            }
        }
    }
    quickest("wgmma", Ok(candidates), |seconds, tiling| {
        (tiling.teams.name(tiling.row_bytes), operands.recipe(tiling, seconds, context))
    })
}

impl Tiling {
    fn stage_bytes(&self) -> usize {
        self.teams.rows() * self.row_bytes + (self.teams.warpgroups.columns * self.row_bytes).next_multiple_of(1024)
    }
}

impl Operands {
    fn new(problem: &ConvProblem) -> Result<Self, String> {
        let (gather, mut output) = (Gather::of(problem)?, Output::of(problem, true));
        output.is_interleaved = gather.axes[2].phases.len() > 1;
        let phases: Vec<_> = gather.phases().collect();
        // Rows of different phases are not neighbours.
        output.aligned = phases.len() == 1 || !output.access(1).along_rows;
        let windows = Windows::new(Image::of(problem, gather.source_slot), &gather.axes)?;
        let filter = Filter::new(problem, &gather, output.columns)?;
        Ok(Self { gather, phases, windows, filter, output })
    }

    fn chunks(&self, tiling: Tiling) -> usize {
        (self.gather.depth * tiling.teams.warpgroups.dtype.size()).div_ceil(tiling.row_bytes)
    }

    /// The steps of a tile, over all of its phases.
    fn steps(&self, tiling: Tiling) -> usize {
        let taps = self.phases.iter().map(|phases| phases.iter().map(|phase| phase.taps).product::<usize>());
        taps.sum::<usize>() * self.chunks(tiling)
    }

    /// The ring's stages, and whether a block's filter can stay in them. It can if all of its tiles have the same
    /// columns, and each lap of the ring takes whole tiles, which is worth up to a third of the stages.
    fn ring(&self, tiling: Tiling, device: &Capabilities) -> (usize, bool) {
        let most = stages(tiling.stage_bytes(), BulkStore::bytes(self.bulk(tiling).as_ref()), device).min(MOST_STAGES);
        let whole = most - most % self.steps(tiling).max(1);
        let has_own_columns = self.output.groups == 1 && device.units.is_multiple_of(self.tiles(tiling)[1]);
        let has_all_phases = self.own_phases(tiling, device) == self.phases.len();
        if has_own_columns && has_all_phases && 3 * whole >= 2 * most { (whole, true) } else { (most, false) }
    }

    /// It is as quick as storing from registers even where memory is the limit, and compiles in half the time.
    fn bulk(&self, tiling: Tiling) -> Option<BulkStore> {
        BulkStore::new(&self.output, 1, tiling.teams.warpgroups).filter(|_| self.phases.len() == 1)
    }

    fn memory_seconds(&self, device: &Capabilities) -> f64 {
        device.memory_seconds(self.windows.image.bytes() + self.filter.bytes + self.output.bytes())
    }

    /// Along the rows and along the columns.
    fn tiles(&self, tiling: Tiling) -> [usize; 2] {
        let pixels = self.output.row_sizes[0] * self.windows.grid.iter().product::<usize>();
        [pixels.div_ceil(tiling.teams.rows()), self.output.columns.div_ceil(tiling.teams.warpgroups.columns)]
    }

    /// The phases that a block takes of a tile: all, or one if the tiles alone would leave a third of the units idle.
    fn own_phases(&self, tiling: Tiling, device: &Capabilities) -> usize {
        let tiles = self.tiles(tiling).iter().product::<usize>() * self.output.groups;
        if 3 * tiles < 2 * tiles.next_multiple_of(device.units) { 1 } else { self.phases.len() }
    }

    /// What is dealt to the blocks: tiles, or their phases.
    fn shares(&self, tiling: Tiling, device: &Capabilities) -> usize {
        let tiles = self.tiles(tiling).iter().product::<usize>() * self.output.groups;
        tiles * self.phases.len() / self.own_phases(tiling, device)
    }

    fn seconds(&self, tiling: Tiling, context: Context<'_>) -> f64 {
        let (device, teams) = (context.device, tiling.teams);
        let jobs = self.shares(tiling, device).div_ceil(device.units) * self.own_phases(tiling, device);
        let steps = self.steps(tiling) as f64 / self.phases.len() as f64;
        let step = teams.step_cycles(tiling.row_bytes, self.tiles(tiling)[1]);
        let cycles = job_cycles(jobs, teams.count, steps * step, teams.storing_cycles(&self.output));
        overlapped(cycles / device.clock, self.memory_seconds(device))
    }

    fn recipe(&self, tiling: Tiling, seconds: f64, context: Context<'_>) -> Recipe {
        let (Tiling { teams, row_bytes }, warpgroups, device) = (tiling, tiling.teams.warpgroups, context.device);
        let ([row_tiles, column_tiles], (stages, keeps_filter)) = (self.tiles(tiling), self.ring(tiling, device));
        let (tiles, own_phases) = (self.shares(tiling, device), self.own_phases(tiling, device));
        let filter_tiles = if keeps_filter { stages / self.steps(tiling).max(1) } else { tiles.div_ceil(device.units) };
        let window = self.gather.window;
        let tap_pitches = [window[1] * window[2], window[2], 1];
        let first_tap = |phases: &[Phase; 3]| (0..3).map(|i| phases[i].tap * tap_pitches[i]).sum::<usize>();
        let entry = |phases: &[Phase; 3]| {
            let list = |value: &dyn Fn(usize) -> isize| format!("{{{}, {}, {}}}", value(0), value(1), value(2));
            let (first, taps) = (list(&|i| phases[i].first as isize), list(&|i| phases[i].taps as isize));
            format!("{{{first}, {taps}, {}, {}}}", list(&|i| self.windows.offset(i, &phases[i])), first_tap(phases))
        };

        let text = include_str!("../../../kernels/sm90/gather.cu");
        let bulk = self.bulk(tiling);
        let mut launch =
            BulkStore::bind(bulk.as_ref(), warpgroups.launch("wgmma_gather", text, &self.output), &self.output);
        launch =
            self.filter.bind(self.windows.bind(launch, row_bytes, tiling.teams.rows()), row_bytes, warpgroups.columns);
        for (i, axis) in self.gather.axes.iter().enumerate() {
            launch = launch
                .define(format!("SPACING_{}", AXES[i]), axis.spacing)
                .index(format!("tap_step_{}", LOWERCASE_AXES[i]), axis.tap_step * tap_pitches[i]);
        }
        launch = match &self.phases[..] {
            [only] => (0..3).fold(launch.index("first_tap", first_tap(only)), |launch, i| {
                launch
                    .index(format!("taps_{}", LOWERCASE_AXES[i]), only[i].taps)
                    .signed(format!("offset_{}", LOWERCASE_AXES[i]), self.windows.offset(i, &only[i]))
            }),
            several => {
                launch.define("PHASE_TABLE", format!("{{{}}}", Vec::from_iter(several.iter().map(entry)).join(", ")))
            }
        };
        let launch = launch
            .define("TEAMS", teams.count)
            .flag("HAS_DEPTH", self.windows.rank == 3 || self.output.row_sizes[1] > 1)
            .flag("SPREADS_PHASES", own_phases < self.phases.len())
            .define("MOST_STAGES", MOST_STAGES)
            .define("PHASES", self.phases.len())
            .index("spatial_rank", self.windows.rank)
            .index("stages", stages)
            .index("batch", self.output.row_sizes[0])
            .index("chunks", self.chunks(tiling))
            .index("tiles", tiles)
            .index("filter_jobs", filter_tiles * own_phases)
            .divisor("row_tiles", row_tiles)
            .divisor("column_tiles", column_tiles)
            .dynamic_shared(stages * tiling.stage_bytes() + BulkStore::bytes(bulk.as_ref()) + BARRIER_BYTES)
            .grid(tiles.min(context.device.units), warpgroups.threads());
        Recipe::single(launch, seconds)
    }
}
