//! A pass through the layers, forward or backward: the products over all rows, and the steps between them.

use std::array::from_fn;
use std::sync::Arc;

use super::batch::{Batch, Matrix, axes};
use super::products;
use super::steps::{Lane, Sharing, Steps};
use crate::Result;
use crate::backend::{Address, Arg, Call, PlannedKernel, Proposal, Queue};
use crate::cpu::blocks::{Part, Scratch};
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::{Isa, Vector, dispatch};
use crate::cpu::split;
use crate::cpu::threads::parallel_for;
use crate::cpu::transfer::{read, write};
use crate::op::dropout::draw_key;
use crate::op::rnn::{Pass, RnnProblem, Rows, Saved, pitch, slot};
use crate::op::{RnnCell, RnnParameter};

struct Layers {
    problem: RnnProblem,
    steps: Steps,
    /// The product with the input's matrices, for the first layer and for the others.
    products: Vec<Proposal>,
    table: Part<u32>,
    /// Of [`Lane::states`], for every layer and direction.
    states: [Part; 2],
    /// What passes between layers and the reserve does not keep. They take turns.
    flows: [Part; 2],
    /// Inference has the gates and the middle of a step here.
    gates: Part,
    middle: Part,
    /// For the steps, and for the products.
    shared: Part,
    pack: unsafe fn(&Self, &Call) -> Result<()>,
    run: unsafe fn(&Self, &Call) -> Result<()>,
}

pub(super) fn propose(isa: Isa, problem: &RnnProblem, sharing: Sharing, limit: Option<usize>) -> Proposal {
    let RnnProblem { network, dtype, pass, rows, batch, .. } = *problem;
    let (registers, directions) = (dispatch!(isa, dtype, V => Registers::of::<V>()), network.directions());
    let steps = Steps::new(problem, registers, sharing);
    let kinds = 0..network.layers.min(2);
    let products =
        Vec::from_iter(kinds.map(|layer| products::plan(isa, problem, &problem.input_product(layer), limit)));

    let mut scratch = Scratch::default();
    let table = scratch.reserve(Batch::table_bytes(problem));
    let mut reserve = |rows: usize, width: usize| scratch.reserve(rows * pitch(width) * registers.lane_bytes);
    let states = problem.state_widths().map(|width| reserve(network.layers * directions * batch, width));
    let widest = std::cmp::max_by_key(network.inputs, network.inputs_of(1), |&width| pitch(width));
    let flows = [rows, if pass == Pass::Training { 0 } else { rows }].map(|rows| reserve(rows, widest));
    let own_rows = if pass == Pass::Inference { directions * rows } else { 0 };
    let gates = reserve(own_rows, network.gates() * network.hidden);
    let middle = reserve(own_rows * (steps.phases.len() - 1), network.hidden);
    let shared = scratch.reserve(products.iter().map(|it| it.workspace).fold(steps.workspace(), usize::max));

    let each = || (0..network.layers).map(|layer| &products[layer.min(1)]);
    let runs = if pass == Pass::BackwardData { directions } else { 1 } as f64;
    let stepping = network.layers as f64 * cost::seconds(registers, steps.cost(registers));
    let seconds = stepping + runs * each().map(|it| it.seconds).sum::<f64>() + split::seconds(2 * rows * widest);
    let pack_seconds = split::seconds(network.weights()) + runs * each().map(|it| it.pack_seconds).sum::<f64>();
    let (pack, run) = dispatch!(isa, dtype, V => (
        Layers::pack_weights::<V> as unsafe fn(&Layers, &Call) -> Result<()>,
        Layers::run_pass::<V> as unsafe fn(&Layers, &Call) -> Result<()>,
    ));
    let layers = Layers { problem: *problem, steps, products, table, states, flows, gates, middle, shared, pack, run };
    let packed = layers.packed_product(network.layers, 0);
    Proposal { seconds, pack_seconds, workspace: scratch.bytes, packed, kernel: Arc::new(layers) }
}

impl PlannedKernel for Layers {
    unsafe fn pack(&self, _queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: it has the same contract, and was chosen for the problem's type.
        unsafe { (self.pack)(self, call) }
    }

    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: as above.
        unsafe { (self.run)(self, call) }
    }
}

impl Layers {
    /// Forward, one product serves both directions. Backward, each adds its own to the gradient.
    fn product_runs(&self) -> usize {
        if self.problem.pass == Pass::BackwardData { self.problem.network.directions() } else { 1 }
    }

    /// Where the steps' packed weights start, in bytes.
    fn packed_steps(&self, layer: usize, direction: usize) -> usize {
        (layer * self.problem.network.directions() + direction) * self.steps.packed_bytes
    }

    /// The same for the products', which follow.
    fn packed_product(&self, layer: usize, run: usize) -> usize {
        let bytes = |layer: usize| self.products.get(layer.min(1)).map_or(0, |it| it.packed.next_multiple_of(128));
        let before = layer.min(1) * bytes(0) + layer.saturating_sub(1) * bytes(1);
        self.packed_steps(self.problem.network.layers, 0) + before * self.product_runs() + run * bytes(layer)
    }

    fn parameter(&self, call: &Call, layer: usize, direction: usize, parameter: RnnParameter) -> Address {
        let [start, step] = self.problem.network.place(layer, parameter);
        call.args[slot::WEIGHTS].address.plus((start + direction * step) * self.problem.dtype.size())
    }

    /// # Safety
    /// As for [`PlannedKernel::pack`], and the type is summed in `V`.
    unsafe fn pack_weights<V: Vector>(&self, call: &Call) -> Result<()> {
        let RnnProblem { network, dtype, .. } = self.problem;
        for (layer, direction) in (0..network.layers).flat_map(|it| (0..network.directions()).map(move |way| (it, way)))
        {
            let packed = call.packed.plus(self.packed_steps(layer, direction));
            let source = |parameter| self.parameter(call, layer, direction, parameter);
            // SAFETY: each part of the weights goes to the place that was set aside for it.
            unsafe {
                for (panels, start) in &self.steps.phases {
                    let from = source(panels.phase.parameter).plus(panels.phase.start * dtype.size());
                    parallel_for(panels.units.count(), |block, _| {
                        panels.pack::<V>(dtype, from, packed.plus(*start), block)
                    });
                }
                if direction < self.product_runs() {
                    let to = call.packed.plus(self.packed_product(layer, direction));
                    products::pack(&self.products[layer.min(1)], source(RnnParameter::InputMatrix), to)?;
                }
                let (width, biases) =
                    (network.gates() * network.hidden, packed.plus(self.steps.biases).pointer::<V::Real>());
                biases.write_bytes(0, 2 * width);
                for (which, bias) in [RnnParameter::InputBias, RnnParameter::StateBias].into_iter().enumerate() {
                    if network.biases[which] {
                        read::<V>(dtype, source(bias), biases.add(which * width), axes([width], [1], [1]), false);
                    }
                }
                // A GRU's reset gate comes between the two biases of `n`.
                let joined = if network.cell == RnnCell::Gru { 2 * network.hidden } else { width };
                (0..joined).for_each(|index| *biases.add(index) += *biases.add(width + index));
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`PlannedKernel::run`], and the type is summed in `V`.
    unsafe fn run_pass<V: Vector>(&self, call: &Call) -> Result<()> {
        let problem = &self.problem;
        let mut ends = [(slot::INITIAL, problem.initial), (slot::LAST, problem.last)];
        ends.rotate_left(usize::from(problem.pass == Pass::BackwardData));
        // SAFETY: the table and the states have their own parts of the workspace, and the tensors are the call's.
        unsafe {
            let batch = Batch::new(problem, call, self.table.within(call.workspace))?;
            self.move_states::<V>(call, ends[0], false);
            if problem.pass == Pass::BackwardData {
                self.backward::<V>(call, &batch)?
            } else {
                self.forward::<V>(call, &batch)?
            }
            self.move_states::<V>(call, ends[1], true);
        }
        Ok(())
    }

    fn own(&self, call: &Call, part: &Part, width: usize) -> Matrix {
        Matrix { start: Address::of(part.within(call.workspace)), pitch: pitch(width) }
    }

    /// Starts the states from tensors or from zeros, or ends by writing them out.
    ///
    /// # Safety
    /// As for [`run_pass`](Self::run_pass), and the strides are those of the tensors in the slots.
    unsafe fn move_states<V: Vector>(
        &self,
        call: &Call,
        (slots, strides): ([usize; 2], [Option<[usize; 3]>; 2]),
        is_output: bool,
    ) {
        let RnnProblem { network, dtype, batch, .. } = self.problem;
        let count = network.layers * network.directions();
        for (which, width) in self.problem.state_widths().into_iter().enumerate() {
            let (matrix, tensor) = (self.own(call, &self.states[which], width), call.args[slots[which]]);
            let block =
                strides[which].map(|it| axes([count, batch, width], [batch * matrix.pitch, matrix.pitch, 1], it));
            // SAFETY: the block is the whole of both.
            unsafe {
                match (block, is_output) {
                    (Some(block), true) => write::<V>(matrix.at(0, 0), dtype, tensor, block),
                    (Some(block), false) => read::<V>(dtype, tensor.address, matrix.at(0, 0), block, false),
                    (None, false) => matrix.at::<V::Real>(0, 0).write_bytes(0, count * batch * matrix.pitch),
                    (None, true) => {}
                }
            }
        }
    }

    /// Both directions' rows. A network with one direction has no use for the second.
    fn lanes<T>(&self, call: &Call, layer: usize, outputs: Matrix) -> [Lane; 2] {
        let RnnProblem { network, pass, rows, batch, .. } = self.problem;
        let Saved { previous, gates, cells, unprojected, gate_gradients, state_gradients, output_gradients, .. } =
            self.problem.saved(layer);
        from_fn(|direction| {
            let saved = |rows: Rows| Matrix::of::<T>(call.args[slot::RESERVE].address, rows, direction);
            let own = |part, width| self.own(call, part, width).beyond::<T>(direction * rows, 0);
            let (widths, first) = (self.problem.state_widths(), (layer * network.directions() + direction) * batch);
            let (gates, middle) = match pass {
                Pass::Inference => {
                    (own(&self.gates, network.gates() * network.hidden), own(&self.middle, network.hidden))
                }
                Pass::Training => (saved(gates), saved(unprojected)),
                Pass::BackwardData | Pass::BackwardWeights => (saved(gates), saved(output_gradients)),
            };
            Lane {
                is_reversed: network.is_reversed(direction),
                packed: call.packed.plus(self.packed_steps(layer, direction)),
                states: from_fn(|which| self.own(call, &self.states[which], widths[which]).beyond::<T>(first, 0)),
                outputs: outputs.beyond::<T>(0, direction * network.outputs()),
                previous: saved(previous),
                gates,
                cells: saved(cells),
                middle,
                gradients: [gate_gradients, state_gradients].map(saved),
            }
        })
    }

    /// `c = a w + beta * c`, with the input's matrices from direction `run` on.
    ///
    /// # Safety
    /// As for [`run_pass`](Self::run_pass), and the matrices are those of the layer's `input_product`.
    unsafe fn multiply(&self, call: &Call, layer: usize, run: usize, [a, c]: [Matrix; 2], beta: f64) -> Result<()> {
        let (w, c) =
            (self.parameter(call, layer, run, RnnParameter::InputMatrix), Arg { address: c.start, alpha: 1.0, beta });
        let (packed, workspace) =
            (call.packed.plus(self.packed_product(layer, run)), self.own(call, &self.shared, 0).start);
        // SAFETY: those are the product's operands and its memory.
        unsafe { products::run(&self.products[layer.min(1)], [a.start, w], c, packed, workspace) }
    }

    /// # Safety
    /// As for [`run_pass`](Self::run_pass), with the states in place.
    unsafe fn forward<V: Vector>(&self, call: &Call, batch: &Batch<'_>) -> Result<()> {
        let (problem, RnnProblem { network, pass, .. }) = (&self.problem, self.problem);
        let (reserve, outputs, saves) = (call.args[slot::RESERVE].address, network.outputs(), pass == Pass::Training);
        let input = |layer: usize| match saves && layer < network.layers {
            true => Matrix::of::<V::Real>(reserve, problem.saved(layer).input, 0),
            false => self.own(call, &self.flows[if saves { 0 } else { layer % 2 }], network.inputs_of(layer)),
        };
        // SAFETY: every matrix is a part of the reserve or of the workspace that was laid out for those rows.
        unsafe {
            let mut key = 0;
            if problem.dropout.is_some() {
                let [seed, count] = &mut *call.args[slot::DROPOUT].address.pointer::<[u64; 2]>();
                (key, *count) = (draw_key(*seed, *count), count.wrapping_add(1));
                reserve.pointer::<u64>().write_unaligned(key);
            }
            batch.transfer::<V>(call.args[slot::X], problem.x, [1, network.inputs], input(0), false);
            batch.pad::<V::Real>(input(0), network.inputs, 0.0);
            for layer in 0..network.layers {
                let (out, is_last) = (input(layer + 1), layer + 1 == network.layers);
                let lanes = self.lanes::<V::Real>(call, layer, out);
                self.multiply(call, layer, 0, [input(layer), lanes[0].gates], 0.0)?;
                self.steps.run::<V>(batch, &lanes, self.own(call, &self.shared, 0).start);
                batch.pad::<V::Real>(out, network.inputs_of(1), if is_last { problem.padding } else { 0.0 });
                for lane in &lanes[..network.directions()] {
                    for example in (0..problem.batch).filter(|&example| batch.length(example) > 0) {
                        let last = batch.row(example, batch.length(example) - 1, lane.is_reversed);
                        lane.states[0]
                            .at::<V::Real>(example, 0)
                            .copy_from_nonoverlapping(lane.outputs.at(last, 0), outputs);
                    }
                    if saves {
                        batch.pad::<V::Real>(lane.previous, outputs, 0.0);
                        batch.pad::<V::Real>(lane.middle, network.projection.map_or(0, |_| network.hidden), 0.0);
                    }
                }
                if !is_last {
                    batch.drop_out::<V::Real>(out, layer, key);
                }
            }
            batch.transfer::<V>(
                call.args[slot::Y],
                problem.y,
                [network.directions(), outputs],
                input(network.layers),
                true,
            );
        }
        Ok(())
    }

    /// # Safety
    /// As for [`forward`](Self::forward).
    unsafe fn backward<V: Vector>(&self, call: &Call, batch: &Batch<'_>) -> Result<()> {
        let (problem, network) = (&self.problem, &self.problem.network);
        let gradient = |layer: usize| self.own(call, &self.flows[layer % 2], network.inputs_of(layer));
        let features = [network.directions(), network.outputs()];
        // SAFETY: every matrix is a part of the reserve or of the workspace that was laid out for those rows.
        unsafe {
            let key = call.args[slot::RESERVE].address.pointer::<u64>().read_unaligned();
            batch.transfer::<V>(call.args[slot::Y], problem.y, features, gradient(network.layers), false);
            for layer in (0..network.layers).rev() {
                let lanes = self.lanes::<V::Real>(call, layer, gradient(layer + 1));
                self.steps.run::<V>(batch, &lanes, self.own(call, &self.shared, 0).start);
                for (direction, lane) in lanes[..network.directions()].iter().enumerate() {
                    for rows in lane.gradients {
                        batch.pad::<V::Real>(rows, network.gates() * network.hidden, 0.0);
                    }
                    batch.pad::<V::Real>(lane.middle, network.projection.unwrap_or(0), 0.0);
                    self.multiply(call, layer, direction, [lane.gradients[0], gradient(layer)], direction as f64)?;
                }
                if layer > 0 {
                    batch.drop_out::<V::Real>(gradient(layer), layer - 1, key);
                }
            }
            batch.transfer::<V>(call.args[slot::X], problem.x, [1, network.inputs], gradient(0), true);
        }
        Ok(())
    }
}
