//! Softmax, and the cross-entropy loss.

use super::math::{Sum, exp, ln};
use super::port::{Port, for_vectors, load_integer, vectors};
use super::simd::{Isa, Vector, dispatch, vectorized};
use super::sweep::{COLUMNS, Row, Sweep, Tile, for_line};
use super::{proposal, split};
use crate::backend::Proposal;
use crate::op::softmax::{CrossEntropyProblem, SoftmaxProblem, loss_slot, slot};

// The tensors of the sweep.
const AT: usize = 0;
const DY: usize = 1;
const OUT: usize = 2;

/// A term of the cost model: what an example takes on one core, as the time of a loss over 8 classes.
const EXAMPLE_SECONDS: f64 = 6e-8;

pub(super) fn propose(isa: Isa, problem: &SoftmaxProblem) -> Proposal {
    dispatch!(isa, problem.at.dtype(), V => plan::<V>(*problem))
}

fn plan<V: Vector>(SoftmaxProblem { log, axes, at, dy, out }: SoftmaxProblem) -> Proposal {
    let sweep = Sweep::new::<V>([&at, &dy.unwrap_or(at), &out], axes);
    let overhead = sweep.overhead::<V>(if dy.is_some() { &[AT, DY, AT, DY, OUT] } else { &[AT, AT, AT, OUT] });
    proposal(split::seconds(2 * at.len()) + overhead, 0, move |call| {
        let (steps, dtype) = (sweep.steps(), at.dtype());
        let input = |slot: usize, tensor: usize| Port::<V>::input(call.args[slot], dtype, steps[tensor]);
        let ports = [input(slot::AT, AT), input(slot::DY, DY), Port::output(call.args[slot::OUT], dtype, steps[OUT])];
        let scratch = || vectorized!(V, [(V::zero(), Sum::of(V::zero())); COLUMNS]);
        // SAFETY: the call matches the problem, which the sweep was made from.
        sweep.for_tiles::<V, _>(scratch, |tile, columns| unsafe {
            match dy {
                Some(_) => backward(&sweep, tile, &ports, log, columns),
                None => forward(&sweep, tile, &ports, log, columns),
            }
        });
    })
}

/// Each column's greatest element and its sum.
type Columns<V> = [(V, Sum<V>); COLUMNS];

/// # Safety
/// The ports are those of the sweep's tensors, with its steps, and `tile` is one of its own that no other thread has.
unsafe fn forward<V: Vector>(
    sweep: &Sweep<3>,
    tile: &Tile<3>,
    [x, _, out]: &[Port<V>; 3],
    log: bool,
    columns: &mut Columns<V>,
) {
    // SAFETY: only the tile's lines and rows are touched, and each element is last read just before it is written.
    vectorized!(V, unsafe {
        let (zero, lowest) = (V::zero(), V::of(f64::NEG_INFINITY));
        columns[..tile.columns].fill((lowest, Sum::of(zero)));
        for line in sweep.lines::<V>(tile, 0..sweep.len()) {
            line.prefetch(x, AT);
            let mut greatest = columns[line.column].0;
            for_line!(V, [x = AT], line, greatest = line.only(x.load(), lowest).max(greatest));
            columns[line.column].0 = greatest;
        }
        for (greatest, _) in &mut columns[..tile.columns] {
            *greatest = sweep.settle(*greatest, V::max);
        }
        for line in sweep.lines::<V>(tile, 0..sweep.len()) {
            let (greatest, mut sum) = (columns[line.column].0, zero);
            for_line!(V, [x = AT], line, sum = sum + exp(x.load() - greatest));
            columns[line.column].1.add(line.only(sum, zero));
        }
        for (_, sum) in &mut columns[..tile.columns] {
            let total = sweep.settle(sum.total(), V::add);
            sum.rounded = if log { ln(total) } else { V::of(1.0) / total };
        }
        for Row { start, len } in sweep.rows(tile, 0..sweep.len()) {
            let mut column = 0;
            for_vectors!(V, [x = start[AT], out = start[OUT]], len, |_| {
                let (greatest, Sum { rounded: norm, .. }) = columns[tile.turn(&mut column)];
                let shifted = x.load() - greatest;
                out.store(if log { shifted - norm } else { exp(shifted) * norm });
            });
        }
    });
}

/// # Safety
/// As for [`forward`].
unsafe fn backward<V: Vector>(
    sweep: &Sweep<3>,
    tile: &Tile<3>,
    [y, dy, out]: &[Port<V>; 3],
    log: bool,
    columns: &mut Columns<V>,
) {
    // SAFETY: only the tile's lines and rows are touched, and each element is last read just before it is written.
    vectorized!(V, unsafe {
        let zero = V::zero();
        columns[..tile.columns].fill((zero, Sum::of(zero)));
        for line in sweep.lines::<V>(tile, 0..sweep.len()) {
            line.prefetch(dy, DY);
            line.prefetch(y, AT);
            let mut sum = zero;
            for_line!(V, [y = AT, dy = DY], line, sum = sum + if log { dy.load() } else { dy.load() * y.load() });
            columns[line.column].1.add(line.only(sum, zero));
        }
        for (_, sum) in &mut columns[..tile.columns] {
            sum.rounded = sweep.settle(sum.total(), V::add);
        }
        for Row { start, len } in sweep.rows(tile, 0..sweep.len()) {
            let mut column = 0;
            for_vectors!(V, [y = start[AT], dy = start[DY], out = start[OUT]], len, |_| {
                let (y, dy, sum) = (y.load(), dy.load(), columns[tile.turn(&mut column)].1.rounded);
                out.store(if log { dy - exp(y) * sum } else { y * (dy - sum) });
            });
        }
    });
}

pub(super) fn propose_loss(isa: Isa, problem: &CrossEntropyProblem) -> Proposal {
    dispatch!(isa, problem.logits.dtype(), V => plan_loss::<V>(*problem))
}

fn plan_loss<V: Vector>(CrossEntropyProblem { logits, labels, gradient }: CrossEntropyProblem) -> Proposal {
    let (dtype, batch, classes) = (logits.dtype(), logits.sizes()[0], logits.sizes()[1]);
    let (read, written) = (logits.strides()[1], gradient.strides()[1]);
    let overhead = split::shared(batch as f64 * EXAMPLE_SECONDS)
        + split::row_overhead(batch, classes, V::LANES, &[read, read, read, written]);
    proposal(split::seconds(2 * logits.len()) + overhead, 0, move |call| {
        let (from, to) = (logits.strides(), gradient.strides());
        let x = Port::<V>::input(call.args[loss_slot::LOGITS], dtype, from[1]);
        let dx = Port::<V>::output(call.args[loss_slot::GRADIENT], dtype, to[1]);
        let losses = Port::<V>::output(call.args[loss_slot::LOSS], dtype.accumulator(), 1);
        split::for_items(batch, classes, &|examples, _| {
            // SAFETY: the call matches the problem, and a label is only followed if it is a class.
            vectorized!(V, unsafe {
                let (zero, lowest) = (V::zero(), V::of(f64::NEG_INFINITY));
                for example in examples {
                    let label = load_integer(
                        call.args[loss_slot::LABELS].address,
                        labels.dtype(),
                        example * labels.strides()[0],
                    );
                    let (row, out_row) = (example * from[0], example * to[0]);
                    let Some(label) = usize::try_from(label).ok().filter(|&label| label < classes) else {
                        for (class, count) in vectors::<V>(classes) {
                            dx.store(out_row + class * to[1], count, zero);
                        }
                        losses.store(example, 1, zero);
                        continue;
                    };
                    let (mut greatest, mut sum) = (lowest, Sum::of(zero));
                    for (class, count) in vectors::<V>(classes) {
                        greatest =
                            V::select(V::first(count), x.load(row + class * from[1], count), lowest).max(greatest);
                    }
                    let greatest = V::splat(greatest.greatest());
                    for (class, count) in vectors::<V>(classes) {
                        sum.add(V::select(V::first(count), exp(x.load(row + class * from[1], count) - greatest), zero));
                    }
                    let sum = V::splat(sum.total().sum());
                    losses.store(example, 1, ln(sum) - (x.load(row + label * from[1], 1) - greatest));
                    for (class, count) in vectors::<V>(classes) {
                        let share = exp(x.load(row + class * from[1], count) - greatest) / sum;
                        let is_label =
                            V::mask(if (class..class + count).contains(&label) { 1 << (label - class) } else { 0 });
                        dx.store(out_row + class * to[1], count, V::select(is_label, share - V::of(1.0), share));
                    }
                }
            });
        });
    })
}
