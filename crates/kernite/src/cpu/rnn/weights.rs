//! The gradient of the weights: a product over all rows for each matrix, and a sum for each bias.

use std::sync::Arc;

use super::batch::{Matrix, axes};
use super::products;
use crate::Result;
use crate::backend::{Arg, Call, PlannedKernel, Proposal, Queue};
use crate::cpu::blocks::Cut;
use crate::cpu::simd::{Isa, MAX_LANES, Real, Vector, dispatch, vectorized};
use crate::cpu::split::{self, for_items};
use crate::cpu::transfer::write;
use crate::op::RnnParameter;
use crate::op::rnn::{Bulk, RnnProblem, slot};

/// The columns of a bias that are summed together, and the rows that are added up before they join the total.
const COLUMNS: usize = 16 * MAX_LANES;
const ROWS: usize = 64;

struct WeightGradients {
    problem: RnnProblem,
    products: Vec<(Bulk, Proposal)>,
    sum_rows: unsafe fn(&RnnProblem, Matrix, Arg),
}

pub(super) fn propose(isa: Isa, problem: &RnnProblem, limit: Option<usize>) -> Proposal {
    let network = &problem.network;
    let bulks = (0..network.layers).flat_map(|layer| problem.weight_products(layer));
    let products = Vec::from_iter(bulks.map(|bulk| (bulk, products::plan(isa, problem, &bulk.product, limit))));
    let summing =
        split::seconds(problem.rows * network.layers * network.directions() * network.gates() * network.hidden);
    let seconds = summing + products.iter().map(|(_, engine)| engine.seconds).sum::<f64>();
    let workspace = products.iter().map(|(_, engine)| engine.workspace).max().unwrap_or(0);
    let sum_rows = dispatch!(isa, problem.dtype, V => sum_rows::<V> as unsafe fn(&RnnProblem, Matrix, Arg));
    let kernel = Arc::new(WeightGradients { problem: *problem, products, sum_rows });
    Proposal { seconds, pack_seconds: 0.0, workspace, packed: 0, kernel }
}

impl PlannedKernel for WeightGradients {
    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        let (RnnProblem { network, dtype, .. }, weights) = (self.problem, call.args[slot::WEIGHTS]);
        let saved = |start: usize| call.args[slot::RESERVE].address.plus(start * dtype.accumulator().size());
        let part = |start: usize| Arg { address: weights.address.plus(start * dtype.size()), ..weights };
        for (Bulk { starts: [a, b, c], .. }, engine) in &self.products {
            // SAFETY: the product's operands lie in the reserve and the weights, and it packs nothing.
            unsafe { products::run(engine, [saved(*a), saved(*b)], part(*c), call.packed, call.workspace)? };
        }
        for (layer, direction) in (0..network.layers).flat_map(|it| (0..network.directions()).map(move |way| (it, way)))
        {
            for (bias, rows) in self.problem.bias_sums(layer) {
                let [start, step] = network.place(layer, bias);
                let rows = Matrix { start: saved(rows.start + direction * rows.direction), pitch: rows.pitch };
                // SAFETY: those are a gradient's rows in the reserve, and its bias among the weights.
                unsafe { (self.sum_rows)(&self.problem, rows, part(start + direction * step)) };
            }
        }
        Ok(())
    }
}

/// # Safety
/// `rows` has the problem's rows, each with every gate, and `bias` is valid for one of them. The type is summed in `V`.
unsafe fn sum_rows<V: Vector>(problem: &RnnProblem, rows: Matrix, bias: Arg) {
    let [width, _] = problem.network.sizes(0, RnnParameter::StateMatrix);
    let (pieces, dtype) = (Cut { len: width, size: COLUMNS }, problem.dtype);
    for_items(pieces.count(), COLUMNS * problem.rows, &|own, _| {
        for columns in own.map(|piece| pieces.get(piece)) {
            let mut totals = [V::Real::ZERO; COLUMNS];
            let (sums, first, len) = (totals.as_mut_ptr(), columns.start, columns.len());
            // SAFETY: rows are padded to whole vectors, and only the real columns are written.
            vectorized!(V, unsafe {
                for band in (Cut { len: problem.rows, size: ROWS }).iter() {
                    for at in (0..len).step_by(V::LANES) {
                        let mut sum = V::zero();
                        for row in band.clone() {
                            sum = sum + V::load(rows.at::<V::Real>(row, first + at));
                        }
                        (V::load(sums.add(at)) + sum).store(sums.add(at));
                    }
                }
            });
            let target = Arg { address: bias.address.plus(first * dtype.size()), ..bias };
            // SAFETY: these columns of the bias are this task's.
            unsafe { write::<V>(sums, dtype, target, axes([len], [1], [1])) };
        }
    });
}
