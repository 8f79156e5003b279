//! Batch normalisation: a pass for the sums, and one for the results.

use std::array::from_fn;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::activation::{any_gradient, is_rectifier, rectify};
use super::math::Sum;
use super::pointwise::{self, Evaluator, Schedule};
use super::port::{Place, Port, for_vectors};
use super::simd::{Isa, Vector, dispatch, vectorized};
use super::sweep::{COLUMNS, Passes, Row, Sweep, Tile, for_line};
use super::transfer::{Blend, Sides};
use super::{proposal, split};
use crate::backend::{Arg, Call, Proposal};
use crate::op::Activation;
use crate::op::batch_norm::{BatchNormProblem, Mode, slot};
use crate::op::pointwise::MAX_INPUTS;

// The tensors of the sweep.
const X: usize = 0;
const OUT: usize = 1;
const DY: usize = 2;
const Y: usize = 3;
const PARAMETERS: usize = 4;
/// Going forward, this is the first of the epilogue's inputs.
const RESIDUAL: usize = 5;

/// How many tensors a sweep has, if it has anything fused in and if not.
const FUSED: usize = RESIDUAL + MAX_INPUTS;
const PLAIN: usize = RESIDUAL + 1;

/// The vectors that are normalised at a time for an epilogue.
const PIECE: usize = 128;

/// The most columns whose sums are kept in registers.
const NARROW: usize = 4;
/// The rows that are added up without compensation.
const ROWS: usize = 16;

pub(super) fn propose(isa: Isa, problem: &BatchNormProblem) -> Proposal {
    let is_fused = problem.epilogue.is_some() || problem.residual.is_some() || problem.activation.is_some();
    let (dtype, problem) = (problem.x.dtype(), *problem);
    dispatch!(isa, dtype, V => if is_fused { plan::<V, FUSED>(problem) } else { plan::<V, PLAIN>(problem) })
}

fn plan<V: Vector, const N: usize>(problem: BatchNormProblem) -> Proposal {
    let BatchNormProblem { x, out, residual, dy, y, parameters, epilogue, .. } = problem;
    let inputs = epilogue.iter().flat_map(|program| program.inputs()).map(|input| input.layout);
    let mut tensors = [x, out, dy.unwrap_or(x), y.unwrap_or(x), parameters].into_iter().chain(residual).chain(inputs);
    let sweep = Sweep::<N>::new::<V>(from_fn(|_| tensors.next().unwrap_or(x)).each_ref(), problem.reduced);
    let (fused, schedule) = Fused::of(&problem);
    proposal(split::seconds(2 * x.len()), sweep.workspace::<V, 3>(), move |call| {
        let norm = Norm::<V, N>::new(&problem, &sweep, call, fused, schedule.as_ref());
        // SAFETY: the call matches the problem, which the sweep was made from.
        unsafe { sweep.run(call.workspace, &norm) };
    })
}

/// Its unsafe methods need `call` to be valid for the problem, and the tile and the points to be the sweep's and this
/// thread's alone. Every offset that they use then comes from the sweep, so it lies within its operand.
struct Norm<'a, V: Vector, const N: usize> {
    problem: &'a BatchNormProblem,
    sweep: &'a Sweep<N>,
    call: &'a Call,
    /// Of `x`, the output, the residual, `dy` and `y`.
    ports: [Port<V>; 5],
    fused: Fused<N>,
    epilogue: Option<Evaluator<'a>>,
}

/// What the loops do in registers. For a [`PLAIN`] sweep they are compiled with no test for either.
#[derive(Clone, Copy, Default)]
struct Fused<const N: usize> {
    has_residual: bool,
    activation: Option<Activation>,
}

impl<const N: usize> Fused<N> {
    /// Going forward that is a residual and a ReLU, which cost too little to pay for a pass. The rest is scheduled.
    fn of(problem: &BatchNormProblem) -> (Self, Option<Schedule>) {
        let Some(program) = &problem.epilogue else {
            return (Self { has_residual: problem.residual.is_some(), activation: problem.activation }, None);
        };
        let inputs = program.inputs().count();
        match program.sum_and_activation() {
            Some(activation) if inputs <= 1 && activation.is_none_or(is_rectifier) => {
                (Self { has_residual: inputs == 1, activation }, None)
            }
            _ => (Self::default(), Some(Schedule::new(program))),
        }
    }

    #[inline(always)]
    fn has_residual(self) -> bool {
        N == FUSED && self.has_residual
    }

    #[inline(always)]
    fn activation(self) -> Option<Activation> {
        if N == FUSED { self.activation } else { None }
    }
}

/// The value before the activation is `(x - mean) * gain + bias`.
#[derive(Clone, Copy)]
struct Affine<V> {
    mean: V,
    inverse_deviation: V,
    gain: V,
    bias: V,
}

struct Scratch<V> {
    sums: [[Sum<V>; 2]; COLUMNS],
    /// The sums of a few rows of a wide tile.
    recent: [[V; 2]; COLUMNS],
    affines: [Affine<V>; COLUMNS],
    /// What the gradient loses through the statistics: a constant, and a factor on `x - mean`.
    corrections: [[V; 2]; COLUMNS],
}

impl<'a, V: Vector, const N: usize> Norm<'a, V, N> {
    fn new(
        problem: &'a BatchNormProblem,
        sweep: &'a Sweep<N>,
        call: &'a Call,
        fused: Fused<N>,
        schedule: Option<&'a Schedule>,
    ) -> Self {
        let (steps, dtype) = (sweep.steps(), problem.x.dtype());
        let input = |tensor: usize, slot: usize| Port::input(call.args[slot], dtype, steps[tensor]);
        let output = |tensor: usize, slot: usize| Port::output(call.args[slot], dtype, steps[tensor]);
        let mut addends = problem.epilogue.iter().flat_map(|program| program.inputs());
        let slots = [slot::X, slot::DY, slot::RESIDUAL].into_iter().chain(addends.clone().map(|input| input.slot));
        let Arg { address, alpha, beta } = call.args[slot::OUT];
        let is_in_place = slots.into_iter().any(|slot| call.args[slot].address == address);
        // Short runs end within cache lines, which streaming writes slowly.
        let streamed = if sweep.has_short_runs() || is_in_place { 0 } else { problem.x.len() };
        let out = output(OUT, slot::OUT).streaming(streamed, &[]);
        let residual = match addends.next().filter(|_| fused.has_residual) {
            Some(addend) => Some(Port::input(call.args[addend.slot], addend.dtype, steps[RESIDUAL])),
            None => problem.residual.map(|_| output(RESIDUAL, slot::RESIDUAL)),
        };
        let (dy, y) = (problem.dy.map(|_| input(DY, slot::DY)), problem.y.map(|_| input(Y, slot::Y)));
        // An absent operand must not keep the others out of the loop for direct ports.
        let [residual, dy, y] = [residual, dy, y].map(|port| port.unwrap_or(Port::plain(std::ptr::null_mut())));
        let epilogue = schedule.map(|schedule| Evaluator {
            schedule,
            args: &call.args,
            out: (dtype, address),
            blend_before: Blend::NONE,
            blend_after: Blend { alpha, beta },
            streams: out.streams(),
        });
        Self { problem, sweep, call, ports: [input(X, slot::X), out, residual, dy, y], fused, epilogue }
    }

    /// A column of the parameter or statistic in `slot`.
    #[inline(always)]
    unsafe fn read(&self, slot: usize, tile: &Tile<N>, column: usize) -> V {
        let (at, count) = self.sweep.column::<V>(tile, column);
        let port = Port::input(self.call.args[slot], self.problem.parameters.dtype(), self.sweep.steps()[PARAMETERS]);
        // SAFETY: the column is one of the tile's, so the parameters have its `count` points.
        unsafe { port.load(at[PARAMETERS], count) }
    }

    #[inline(always)]
    unsafe fn write(&self, slots: [usize; 2], tile: &Tile<N>, column: usize, values: [V; 2]) {
        let ((at, count), step) = (self.sweep.column::<V>(tile, column), self.sweep.steps()[PARAMETERS]);
        for (slot, value) in slots.into_iter().zip(values) {
            // SAFETY: as in `read`, and only the task with the tile's first point writes.
            unsafe {
                Port::output(self.call.args[slot], self.problem.parameters.dtype(), step).store(
                    at[PARAMETERS],
                    count,
                    value,
                )
            };
        }
    }

    /// `spread` is the variance, or for the backward pass of training the inverse deviation.
    #[inline(always)]
    unsafe fn affine(&self, tile: &Tile<N>, column: usize, mean: V, spread: V) -> Affine<V> {
        let BatchNormProblem { mode, epsilon, activation, dy, y, .. } = self.problem;
        let inverse_deviation =
            if *mode == Mode::Backward { spread } else { V::of(1.0) / (spread + V::of(*epsilon)).sqrt() };
        let has_bias = dy.is_none() || activation.is_some() && y.is_none();
        // SAFETY: `read` has the same contract, and the bias is read only by the passes that have one.
        unsafe {
            let bias = if has_bias { self.read(slot::BIAS, tile, column) } else { V::zero() };
            Affine { mean, inverse_deviation, gain: self.read(slot::SCALE, tile, column) * inverse_deviation, bias }
        }
    }

    unsafe fn read_affines(&self, tile: &Tile<N>, affines: &mut [Affine<V>; COLUMNS]) {
        // SAFETY: these are the tile's columns.
        vectorized!(V, unsafe {
            for (column, affine) in affines[..tile.columns].iter_mut().enumerate() {
                *affine = self.affine(
                    tile,
                    column,
                    self.read(slot::MEAN, tile, column),
                    self.read(slot::SPREAD, tile, column),
                );
            }
        });
    }

    /// `x - mean`, and the gradient of the value before the activation.
    #[inline(always)]
    unsafe fn terms(fused: Fused<N>, affine: &Affine<V>, [x, dy, y]: [Place<'_, V>; 3]) -> (V, V) {
        // SAFETY: the places are the sweep's, and `y` is read only with both an activation and a residual.
        unsafe {
            let (centred, dy) = (x.load() - affine.mean, dy.load());
            let Some(activation) = fused.activation() else { return (centred, dy) };
            let point = if fused.has_residual() { y.load() } else { centred.mul_add(affine.gain, affine.bias) };
            (centred, any_gradient(activation, fused.has_residual(), point, dy))
        }
    }

    /// Sets the last two totals to the sums of `term` and of `term * (x - mean)`.
    ///
    /// The term is the gradient going backward, and otherwise `x - mean` again.
    unsafe fn sum<const BACKWARD: bool>(
        &self,
        tile: &Tile<N>,
        points: Range<usize>,
        totals: &mut [[V; 3]],
        scratch: &mut Scratch<V>,
    ) {
        let (Scratch { sums, recent, affines, .. }, &[x, out, _, dy, y], fused) = (scratch, &self.ports, self.fused);
        let (has_short_runs, tile) = (self.sweep.has_short_runs(), *tile);
        // SAFETY: see `Norm`. `dy` and `y` are read only going backward.
        vectorized!(V, unsafe {
            let zero = V::zero();
            sums[..tile.columns].fill([Sum::of(zero); 2]);
            // A wide tile goes in the order of memory, since its rows may all fall in one set of the cache.
            let (by_rows, by_lines) = if tile.columns > NARROW { (points, 0..0) } else { (0..0, points) };
            for first in by_rows.clone().step_by(ROWS) {
                recent[..tile.columns].fill([zero; 2]);
                for Row { start: at, len } in self.sweep.rows(&tile, first..by_rows.end.min(first + ROWS)) {
                    let mut next = 0;
                    for_vectors!(V, [x = at[X], dy = at[DY], y = at[Y]], len, |_| {
                        let column = tile.turn(&mut next);
                        let (centred, term) = match BACKWARD {
                            true => Self::terms(fused, &affines[column], [x, dy, y]),
                            false => (x.load() - affines[column].mean, x.load() - affines[column].mean),
                        };
                        recent[column] = [recent[column][0] + term, term.mul_add(centred, recent[column][1])];
                    });
                }
                for (sums, recent) in sums.iter_mut().zip(&recent[..tile.columns]) {
                    sums[0].add(recent[0]);
                    sums[1].add(recent[1]);
                }
            }
            for line in self.sweep.lines::<V>(&tile, by_lines) {
                let (affine, mut plain, mut weighted) = (affines[line.column], zero, zero);
                line.prefetch(&x, X);
                if has_short_runs {
                    line.prefetch(&out, OUT);
                }
                if BACKWARD {
                    line.prefetch(&dy, DY);
                    for_line!(V, [x = X, dy = DY, y = Y], line, {
                        let (centred, term) = Self::terms(fused, &affine, [x, dy, y]);
                        (plain, weighted) = (plain + term, term.mul_add(centred, weighted));
                    });
                } else {
                    for_line!(V, [x = X], line, {
                        let centred = x.load() - affine.mean;
                        (plain, weighted) = (plain + centred, centred.mul_add(centred, weighted));
                    });
                }
                sums[line.column][0].add(line.only(plain, zero));
                sums[line.column][1].add(line.only(weighted, zero));
            }
            for (totals, sums) in totals.iter_mut().zip(sums) {
                totals[1] = self.sweep.settle(sums[0].total(), V::add);
                totals[2] = self.sweep.settle(sums[1].total(), V::add);
            }
        });
    }

    unsafe fn statistics(&self, tile: &Tile<N>, writes: bool, totals: &[[V; 3]], affines: &mut [Affine<V>; COLUMNS]) {
        let len = self.sweep.len() as f64;
        // SAFETY: these are the tile's columns, and the problem has the statistics that are written.
        vectorized!(V, unsafe {
            for (column, &[guess, sum, squares]) in totals.iter().enumerate() {
                let miss = sum / V::of(len);
                let variance = V::zero().max(squares / V::of(len) - miss * miss);
                let affine = self.affine(tile, column, guess + miss, variance);
                affines[column] = affine;
                if writes && self.problem.saves {
                    self.write([slot::MEAN, slot::SPREAD], tile, column, [affine.mean, affine.inverse_deviation]);
                }
                if writes && self.problem.tracks {
                    let unbiased = variance * V::of(len / (len - 1.0).max(1.0));
                    self.write([slot::RUNNING_MEAN, slot::RUNNING_VARIANCE], tile, column, [affine.mean, unbiased]);
                }
            }
        });
    }

    unsafe fn forward(&self, tile: &Tile<N>, points: Range<usize>, affines: &[Affine<V>; COLUMNS]) {
        let ([x, out, residual, ..], fused, tile) = (&self.ports, self.fused, *tile);
        // SAFETY: see `Norm`. The residual is read only if there is one.
        vectorized!(V, unsafe {
            let factor = residual.factor();
            for Row { start, len } in self.sweep.rows(&tile, points) {
                let mut column = 0;
                for_vectors!(V, [x = start[X], out = start[OUT], residual = start[RESIDUAL]], len, |_| {
                    let Affine { mean, gain, bias, .. } = affines[tile.turn(&mut column)];
                    let mut value = (x.load() - mean).mul_add(gain, bias);
                    if fused.has_residual() {
                        value = residual.load().mul_add(factor, value);
                    }
                    if let Some(activation) = fused.activation() {
                        value = rectify(activation, value);
                    }
                    out.store(value);
                });
            }
        });
    }

    unsafe fn forward_through(
        &self,
        epilogue: &Evaluator<'_>,
        tile: &Tile<N>,
        points: Range<usize>,
        affines: &[Affine<V>; COLUMNS],
    ) {
        let (x, steps, tile) = (&self.ports[X], self.sweep.steps(), *tile);
        let reordered = |of: [usize; N], result: usize| {
            from_fn(|tensor| match tensor {
                pointwise::RESULT => result,
                pointwise::OUT => of[OUT],
                _ => of[RESIDUAL + tensor - pointwise::INPUTS],
            })
        };
        let mut piece = MaybeUninit::<[V; PIECE]>::uninit();
        let piece = piece.as_mut_ptr().cast::<V::Real>();
        let sides = Sides { rows: [0; pointwise::TENSORS], columns: reordered(steps, 1) };
        epilogue.with::<V>(&sides, &mut |blocks| {
            let rows = self.sweep.rows(&tile, points.clone());
            // SAFETY: see `Norm`. `piece` holds the whole vectors of `size` elements.
            vectorized!(V, unsafe {
                for Row { start, len } in rows {
                    let mut column = 0;
                    for first in (0..len).step_by(PIECE * V::LANES) {
                        let (start, size) = (split::stepped(start, steps, first), (len - first).min(PIECE * V::LANES));
                        for_vectors!(V, [x = start[X]], size, |lane| {
                            let Affine { mean, gain, bias, .. } = affines[tile.turn(&mut column)];
                            (x.load() - mean).mul_add(gain, bias).store(piece.add(lane));
                        });
                        blocks.run(piece, &reordered(start, 0), 1, size);
                    }
                }
            });
        });
    }

    unsafe fn backward(&self, tile: &Tile<N>, points: Range<usize>, totals: &[[V; 3]], scratch: &mut Scratch<V>) {
        let (is_frozen, fused, tile) = (self.problem.mode == Mode::BackwardFrozen, self.fused, *tile);
        let (Scratch { affines, corrections, .. }, share) = (scratch, -1.0 / self.sweep.len() as f64);
        let [x, out, residual, dy, y] = &self.ports;
        // SAFETY: see `Norm`. The residual's gradient is written only if there is one.
        vectorized!(V, unsafe {
            for (column, &[_, plain, weighted]) in totals.iter().enumerate() {
                let inverse = affines[column].inverse_deviation;
                corrections[column] = [plain * V::of(share), weighted * V::of(share) * inverse * inverse];
                if points.start == 0 {
                    self.write([slot::DSCALE, slot::DBIAS], &tile, column, [weighted * inverse, plain]);
                }
            }
            for Row { start: at, len } in self.sweep.rows(&tile, points) {
                let mut next = 0;
                for_vectors!(
                    V,
                    [x = at[X], dy = at[DY], y = at[Y], out = at[OUT], residual = at[RESIDUAL]],
                    len,
                    |_| {
                        let column = tile.turn(&mut next);
                        let (affine, [offset, slope]) = (&affines[column], corrections[column]);
                        let (centred, term) = Self::terms(fused, affine, [x, dy, y]);
                        out.store(affine.gain * if is_frozen { term } else { centred.mul_add(slope, term + offset) });
                        if fused.has_residual() {
                            residual.store(term);
                        }
                    }
                );
            }
        });
    }
}

/// Training's totals are a guess at the mean, and the sums of the differences from it and of their squares. The guess,
/// which all parts make alike, keeps the variance accurate far from zero.
impl<V: Vector, const N: usize> Passes<V, N, 3> for Norm<'_, V, N> {
    type Scratch = Scratch<V>;

    fn scratch(&self) -> Scratch<V> {
        vectorized!(V, {
            let zero = V::zero();
            let affine = Affine { mean: zero, inverse_deviation: zero, gain: zero, bias: zero };
            Scratch {
                sums: [[Sum::of(zero); 2]; COLUMNS],
                recent: [[zero; 2]; COLUMNS],
                affines: [affine; COLUMNS],
                corrections: [[zero; 2]; COLUMNS],
            }
        })
    }

    unsafe fn fold(&self, tile: &Tile<N>, points: Range<usize>, totals: &mut [[V; 3]], scratch: &mut Scratch<V>) {
        // SAFETY: `Sweep::run` gives its own tiles and points, each to one thread.
        unsafe {
            match self.problem.mode {
                Mode::Inference => {}
                Mode::Training => {
                    let (sample, affines) = (self.sweep.sample::<V>(), &mut scratch.affines[..tile.columns]);
                    vectorized!(V, affines.iter_mut().for_each(|affine| affine.mean = V::zero()));
                    self.sum::<false>(tile, sample.clone(), totals, scratch);
                    let guesses = totals.iter_mut().zip(&mut scratch.affines);
                    vectorized!(
                        V,
                        for (totals, affine) in guesses {
                            affine.mean = totals[1] / V::of(sample.len() as f64);
                            totals[0] = affine.mean;
                        }
                    );
                    self.sum::<false>(tile, points, totals, scratch);
                }
                Mode::Backward | Mode::BackwardFrozen => {
                    self.read_affines(tile, &mut scratch.affines);
                    self.sum::<true>(tile, points, totals, scratch);
                }
            }
        }
    }

    #[inline(always)]
    fn merge(&self, totals: &mut [V; 3], later: &[V; 3]) {
        (totals[1], totals[2]) = (totals[1] + later[1], totals[2] + later[2]);
    }

    unsafe fn apply(&self, tile: &Tile<N>, points: Range<usize>, totals: &[[V; 3]], scratch: &mut Scratch<V>) {
        // SAFETY: as in `fold`.
        unsafe {
            match self.problem.mode {
                Mode::Training => self.statistics(tile, points.start == 0, totals, &mut scratch.affines),
                Mode::Inference | Mode::Backward | Mode::BackwardFrozen => {
                    self.read_affines(tile, &mut scratch.affines)
                }
            }
            match (self.problem.dy, &self.epilogue) {
                (Some(_), _) => self.backward(tile, points, totals, scratch),
                (None, Some(epilogue)) if N == FUSED => self.forward_through(epilogue, tile, points, &scratch.affines),
                (None, _) => self.forward(tile, points, &scratch.affines),
            }
            self.ports[OUT].finish();
        }
    }
}
