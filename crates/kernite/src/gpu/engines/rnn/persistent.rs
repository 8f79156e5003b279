//! All steps in one launch, with a block for each example and direction that keeps the state's matrix on its unit.

use super::rows::{Layer, Steps, context_at, parameter};
use crate::gpu::capabilities::Level;
use crate::gpu::engines::copying::{copy, copy_slots};
use crate::gpu::engines::{Context, require};
use crate::gpu::recipe::Recipe;
use crate::op::RnnParameter;
use crate::op::rnn::{Pass, RnnProblem};

const MOST_THREADS: usize = 512;

/// The registers that a thread of the largest block has for weights: if they hold all of them in inference, and where a
/// step needs more for itself. f64 needs most, and OpenCL does not say how many there are.
const ALL_REGISTERS: usize = 96;
const SOME_REGISTERS: usize = 64;
const MODEST_REGISTERS: usize = 16;

/// A shorter part of the depth costs more to add to the others than it saves.
const LEAST_SPAN: usize = 16;

/// A unit's cycles for the two barriers of a step and the cell between them.
const STEP_CYCLES: f64 = 620.0;

/// Instructions for each multiply-add, with the loads of its factors.
const INSTRUCTIONS_PER_PRODUCT: f64 = 1.25;

/// Weights that are not held come from a unit's own cache up to so many, and else from the next, at these rates.
const NEAR_BYTES: usize = 128 << 10;
const BYTES_PER_CYCLE: [f64; 2] = [64.0, 32.0];

#[derive(Clone, Copy)]
pub(super) struct Persistent {
    units: usize,
    parts: usize,
    span: usize,
    held: usize,
}

impl Persistent {
    pub fn new(problem: &RnnProblem, context: Context<'_>) -> Result<Self, String> {
        let (network, device) = (problem.network, context.device);
        require!(problem.phases().len() == 1, "needs steps of one product");
        let (units, most) = (network.hidden.next_multiple_of(32), device.threads(MOST_THREADS));
        require!(units <= most, "needs at most {} hidden units", most / 32 * 32);
        let parts = (most / units).min(network.hidden.div_ceil(LEAST_SPAN));
        let (span, words) =
            (network.hidden.div_ceil(parts).next_multiple_of(4), problem.dtype.accumulator().size() / 4);
        let registers = match (device.level, words) {
            (Level::OpenCl, _) | (_, 2) => MODEST_REGISTERS,
            _ if problem.pass == Pass::Inference && span * network.gates() <= ALL_REGISTERS => ALL_REGISTERS,
            _ => SOME_REGISTERS,
        };
        Ok(Self { units, parts, span, held: (registers / words / network.gates() / 4 * 4).clamp(4, span) })
    }
}

impl Steps for Persistent {
    fn add(&self, recipe: &mut Recipe, layer: &Layer<'_>, context: Context<'_>) -> Result<(), String> {
        let (RnnProblem { network, dtype, batch, steps, .. }, Self { units, parts, span, held }) =
            (*layer.problem, *self);
        let (hidden, gates, directions, device) =
            (network.hidden, network.gates(), network.directions(), context.device);
        let source = parameter(layer.problem, layer.index, RnnParameter::StateMatrix);
        let [depth_step, unit_step] = layer.problem.phases()[0].strides;
        let (square, sizes) = (hidden * hidden, [directions, gates, hidden, hidden]);
        let (from, to) = ([source.direction, square, depth_step, unit_step], [gates * square, square, hidden, 1]);
        let packed = recipe.packed(directions * gates * square * dtype.size());
        let packing = copy(dtype, &sizes, &from, &to, context_at(context, &[source.place]))?;
        recipe.append_to_pack(packing, &copy_slots(source.place, packed));

        let launch = layer
            .kernel("rnn_persistent", include_str!("../../kernels/portable/rnn_persistent.cl"))
            .input("matrix", dtype, packed)
            .define("hidden", hidden)
            .define("UNITS", units)
            .define("SPAN", span)
            .define("HELD", held)
            .grid(directions * batch, units * parts);
        let (threads, streamed) = (units * parts, units * parts * gates * (span - held) * dtype.size());
        let arithmetic = (threads * gates * span * device.penalty(dtype)) as f64 / device.lanes as f64;
        let streaming = streamed as f64 / BYTES_PER_CYCLE[usize::from(streamed > NEAR_BYTES)];
        // Small blocks share a unit, and hide each other's waits.
        let blocks = (directions * batch).div_ceil(device.units);
        let waits = blocks.div_ceil(MOST_THREADS / threads) as f64 * STEP_CYCLES;
        let cycles = waits + blocks as f64 * (INSTRUCTIONS_PER_PRODUCT * arithmetic + streaming);
        recipe.run.push(launch, steps as f64 * cycles / device.clock);
        Ok(())
    }
}
