//! All steps in one launch on tensor cores, with the recurrent matrices spread over the blocks of a group.

use super::rows::{Layer, Steps, parameter};
use crate::DType;
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::engines::copying::zeros;
use crate::gpu::engines::product::mma::{form, sustained_lanes};
use crate::gpu::engines::{Context, require};
use crate::gpu::launch::{KernelLaunch, Place, Together};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::rnn::{Pass, Phase, RnnProblem};
use crate::op::{RnnCell, RnnParameter, map};

const WARPS: usize = 8;
const THREADS: usize = 32 * WARPS;

/// The largest cluster that every card with clusters can place.
const MOST_IN_CLUSTER: usize = 8;
/// A cluster lies within one part of the chip. A part has at most so many units, and most have at least so many.
const UNITS_IN_PART: [usize; 2] = [18, 16];

/// A thread's registers for its weights, sums, fetches and cells together, and what each cell takes of them.
const REGISTERS: usize = 200;
const CELL_REGISTERS: [usize; 2] = [8, 4];
const MOST_SUM_REGISTERS: usize = 64;
const MOST_CELLS: usize = 4;

/// The loads of 16 bytes that a thread has in flight.
const FETCHES: usize = 8;

/// A unit's cycles for a phase with next to no work, if the vectors pass through the cache and within a cluster.
const PHASE_CYCLES: [f64; 2] = [1000.0, 680.0];
/// For each block that polls the same lines of the cache.
const POLLING_CYCLES: f64 = 6.5;
/// For each cell of a block, where training stores and loads its rows.
const SAVING_CYCLES: f64 = 2.0;
/// For each further round of fetches from the cache, and for each further cell of a thread.
const ROUND_CYCLES: f64 = 450.0;
const CELL_CYCLES: f64 = 150.0;
/// What a unit receives from its cluster in a cycle, and moves to or from its shared memory.
const CLUSTER_BYTES_PER_CYCLE: f64 = 24.0;
const SHARED_BYTES_PER_CYCLE: f64 = 128.0;

/// One block's share of a phase's matrix, as `rnn_share.h` has it.
#[derive(Clone, Copy, Debug)]
struct Share {
    phase: Phase,
    /// The block's own units, and the values that each unit of any block sends.
    units: usize,
    values: usize,
    /// A thread's pieces that stay in registers.
    held: usize,
}

impl Share {
    fn fragments(&self) -> usize {
        self.phase.depth.div_ceil(16)
    }

    fn span(&self) -> usize {
        self.fragments().div_ceil(WARPS)
    }

    fn tiles(&self) -> usize {
        (self.units * self.phase.gates).div_ceil(16)
    }

    /// A thread's pieces of 16 bytes.
    fn pieces(&self, dtype: DType) -> usize {
        self.span() * self.tiles() * dtype.size() / 2
    }

    fn vector_bytes(&self, examples: usize) -> usize {
        64 * self.fragments() * examples
    }

    fn partial_bytes(&self, examples: usize) -> usize {
        4 * WARPS * examples * (16 * self.tiles() + 4)
    }

    /// Has `recipe` pack the shares of all members in each direction.
    fn pack(&self, recipe: &mut Recipe, layer: &Layer<'_>, members: usize, device: &Capabilities) -> Place {
        let (Self { phase, units, values, .. }, RnnProblem { network, dtype, .. }) = (*self, *layer.problem);
        let (source, blocks) = (
            parameter(layer.problem, layer.index, phase.parameter),
            network.directions() * members * self.pieces(dtype),
        );
        let packed = recipe.packed(16 * THREADS * blocks);
        let launch =
            KernelLaunch::new("rnn_fragments", include_str!("../../kernels/sm80/rnn_fragments.cu"), DType::F32)
                .input("from", dtype, source.place)
                .output("to", dtype, packed)
                .index("from_direction", source.direction)
                .index("depth_step", phase.strides[0])
                .index("unit_step", phase.strides[1])
                .index("width", phase.depth / values)
                .index("units", phase.units)
                .index("own_units", units)
                .divisor("gates", phase.gates)
                .divisor("values", values)
                .divisor("tiles", self.tiles())
                .divisor("span", self.span())
                .divisor("members", members)
                .grid(blocks, THREADS);
        recipe.pack.push(launch, device.memory_seconds((32 * THREADS * blocks) as f64));
        packed
    }
}

#[derive(Debug)]
pub(super) struct Spread {
    in_cluster: bool,
    /// The blocks and the examples of a group.
    members: usize,
    examples: usize,
    /// Of the state's matrix, and then of any projection.
    shares: Vec<Share>,
    shared_bytes: usize,
    /// The groups that the device holds at a time, and the seconds that they take.
    resident: usize,
    seconds: f64,
}

impl Spread {
    /// The quickest way to divide the layers among clusters, or else among the blocks of cooperative launches.
    pub fn new(problem: &RnnProblem, in_cluster: bool, context: Context<'_>) -> Result<Self, String> {
        let (RnnProblem { network, dtype, batch, tf32, .. }, device) = (*problem, context.device);
        require!(device.level >= Level::Sm80, "needs tensor cores");
        require!(device.level >= Level::Sm90 || !in_cluster, "needs clusters");
        require!(dtype.size() == 2 || tf32, "needs f16, bf16 or TF32");
        require!(network.cell != RnnCell::GruResetFirst, "needs a reset gate that follows the product");
        let most = if in_cluster { MOST_IN_CLUSTER } else { device.units };
        let units = (1..=MOST_CELLS * THREADS / 4).map(|fours| 4 * fours);
        let units = units.filter(|&units| units < network.hidden + 4 && network.hidden <= units * most);
        let examples = [1, 2, 4, 8, 16, 32].into_iter().filter(|&examples| examples < 2 * batch);
        let all = units.flat_map(|units| examples.clone().map(move |examples| [units, examples]));
        all.filter_map(|sizes| Self::of(problem, in_cluster, sizes, device))
            .min_by(|a, b| a.layer_seconds(problem).total_cmp(&b.layer_seconds(problem)))
            .ok_or_else(|| format!("needs recurrent matrices that fit on {most} units"))
    }

    /// With so many hidden `units` in a block, if it can hold them.
    fn of(
        problem: &RnnProblem,
        in_cluster: bool,
        [units, examples]: [usize; 2],
        device: &Capabilities,
    ) -> Option<Self> {
        let RnnProblem { network, dtype, steps, pass, .. } = *problem;
        let (members, column_tiles) = (network.hidden.div_ceil(units), examples.div_ceil(8));
        let output_units = if network.projection.is_some() { network.outputs().div_ceil(members) } else { units };
        let mut shares = Vec::from_iter(problem.phases().into_iter().map(|phase| {
            let is_recurrence = phase.parameter == RnnParameter::StateMatrix;
            let (units, values) = match (is_recurrence, pass == Pass::BackwardData) {
                (true, true) => (output_units, network.gates()),
                (false, false) => (output_units, 1),
                _ => (units, 1),
            };
            Share { phase, units, values, held: 0 }
        }));

        let cells = |share: &Share| share.units.div_ceil(THREADS / examples);
        let most = |of: &dyn Fn(&Share) -> usize| shares.iter().map(of).max().unwrap_or(0);
        let sums = 4 * most(&|share| (share.tiles() * column_tiles).max(2));
        let fetches = 4 * most(&|share| (share.span() * column_tiles).min(FETCHES));
        let for_cells =
            most(&cells) * (CELL_REGISTERS[0] + CELL_REGISTERS[1] * network.gates() + 4 * (shares.len() - 1));
        if sums > MOST_SUM_REGISTERS || most(&cells) > MOST_CELLS {
            return None;
        }
        let mut shared_bytes = most(&|share| share.partial_bytes(examples));
        let mut spare = (REGISTERS.checked_sub(sums + fetches + for_cells)? / 4).checked_sub(shares.len())?;
        let mut cycles = if pass == Pass::Inference { 0.0 } else { (units * examples) as f64 * SAVING_CYCLES };
        for share in &mut shares {
            let (pieces, vectors) = (share.pieces(dtype), share.vector_bytes(examples));
            share.held = pieces.min(1 + spare);
            spare -= share.held - 1;
            let rest = 16 * THREADS * (pieces - share.held);
            shared_bytes += rest + if in_cluster { 2 * vectors + 16 } else { 0 };

            let products = 16 * THREADS * pieces / dtype.size() * 8 * column_tiles;
            let multiplying = products as f64 / sustained_lanes(device, dtype.size());
            let receiving = if in_cluster {
                vectors as f64 * (1.0 / CLUSTER_BYTES_PER_CYCLE + 1.0 / SHARED_BYTES_PER_CYCLE)
            } else {
                let rounds = (share.span() * column_tiles).div_ceil(FETCHES);
                let waiting = (rounds - 1) as f64 * ROUND_CYCLES + members as f64 * POLLING_CYCLES;
                vectors as f64 / device.l2_bytes_per_cycle as f64 + waiting
            };
            cycles += PHASE_CYCLES[usize::from(in_cluster)]
                + receiving
                + multiplying.max(rest as f64 / SHARED_BYTES_PER_CYCLE)
                + 2.0 * share.partial_bytes(examples) as f64 / SHARED_BYTES_PER_CYCLE
                + (cells(share) - 1) as f64 * CELL_CYCLES;
        }
        let weight_bytes: usize = shares.iter().map(|share| 16 * THREADS * share.pieces(dtype)).sum();
        let seconds = (steps as f64 * cycles + (weight_bytes / device.l2_bytes_per_cycle) as f64) / device.clock;
        let resident = match in_cluster && members > 2 {
            true => (device.units / UNITS_IN_PART[0]).max(1) * (UNITS_IN_PART[1] / members),
            false => (device.units / members).max(1),
        };
        (shared_bytes <= device.shared).then_some(Self {
            in_cluster,
            members,
            examples,
            shares,
            shared_bytes,
            resident,
            seconds,
        })
    }

    fn groups(&self, problem: &RnnProblem) -> usize {
        problem.network.directions() * problem.batch.div_ceil(self.examples)
    }

    fn layer_seconds(&self, problem: &RnnProblem) -> f64 {
        self.groups(problem).div_ceil(self.resident) as f64 * self.seconds
    }
}

impl Steps for Spread {
    fn add(&self, recipe: &mut Recipe, layer: &Layer<'_>, context: Context<'_>) -> Result<(), String> {
        let (&Self { in_cluster, members, examples, ref shares, .. }, problem) = (self, layer.problem);
        let (RnnProblem { network, dtype, pass, .. }, groups) = (*problem, self.groups(problem));
        let [recurrence, projection] = [shares[0], shares[shares.len() - 1]];
        let [units, output_units] =
            if pass == Pass::BackwardData { [projection, recurrence] } else { [recurrence, projection] }
                .map(|it| it.units);
        let mail_bytes = groups * shares.iter().map(|share| 2 * share.vector_bytes(examples)).sum::<usize>();
        let mail = recipe.workspace(if in_cluster { 0 } else { mail_bytes });
        if !in_cluster {
            let zeroing = zeros(DType::I32, mail_bytes / 4, Context { aligned: true, ..context })?;
            recipe.append(zeroing, &[Binding::plain(map::slot::OUT, mail)]);
        }
        let (at_once, together, transport) = match in_cluster {
            true => (groups, Together::Cluster(members), include_str!("../../kernels/sm90/rnn_mail.h")),
            false => (groups.min(self.resident), Together::Grid, include_str!("../../kernels/sm80/rnn_mail.h")),
        };
        let mut launch = layer
            .kernel("rnn_spread", include_str!("../../kernels/sm80/rnn_spread.cu"))
            .header(include_str!("../../kernels/sm80/warp.h"))
            .header(transport)
            .header(include_str!("../../kernels/sm80/rnn_share.h"))
            .define("MMA_FORM", form(dtype))
            .define("hidden", network.hidden)
            .define("outputs", network.outputs())
            .define("MEMBERS", members)
            .define("EXAMPLES", examples)
            .define("UNITS", units)
            .define("OUTPUT_UNITS", output_units)
            .define("RECURRENCE_HELD", recurrence.held)
            .define("PROJECTION_HELD", projection.held)
            .define("FETCHES", FETCHES)
            .define("ALL_SHARED_BYTES", self.shared_bytes)
            .output("mail", DType::I32, mail)
            .turn("turn")
            .index("groups", groups)
            .divisor("groups_each_way", groups / network.directions())
            .dynamic_shared(self.shared_bytes)
            .resident_blocks(1)
            .together(together)
            .grid(at_once * members, THREADS);
        for (name, share) in ["weights", "projection_weights"].into_iter().zip(shares) {
            launch = launch.input(name, dtype, share.pack(recipe, layer, members, context.device));
        }
        let (start, turns) = (recipe.run.mark(), groups.div_ceil(at_once));
        recipe.run.push(launch, self.layer_seconds(problem) / turns as f64);
        recipe.run.repeat(start, turns);
        Ok(())
    }
}
