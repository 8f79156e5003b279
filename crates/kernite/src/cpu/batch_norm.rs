//! Batch normalisation: a pass for the sums, and one for the results.

use std::ops::Range;

use super::activation::{activate, gradient};
use super::math::Sum;
use super::port::{Place, Port, for_vectors};
use super::simd::{Isa, Vector, dispatch, vectorized};
use super::sweep::{COLUMNS, Passes, Row, Sweep, Tile, for_line};
use super::{proposal, split};
use crate::backend::{Call, Proposal};
use crate::op::Activation;
use crate::op::batch_norm::{BatchNormProblem, Mode, slot};

// The tensors of the sweep.
const X: usize = 0;
const OUT: usize = 1;
const RESIDUAL: usize = 2;
const DY: usize = 3;
const Y: usize = 4;
const PARAMETERS: usize = 5;

/// The most columns whose sums are kept in registers.
const NARROW: usize = 4;
/// The rows that are added up without compensation.
const ROWS: usize = 16;

pub(super) fn propose(isa: Isa, problem: &BatchNormProblem) -> Proposal {
    let is_fused = problem.residual.is_some() || problem.activation.is_some();
    dispatch!(isa, problem.x.dtype(), V => if is_fused { plan::<V, true>(*problem) } else { plan::<V, false>(*problem) })
}

fn plan<V: Vector, const FUSED: bool>(problem: BatchNormProblem) -> Proposal {
    let BatchNormProblem { x, out, residual, dy, y, parameters, .. } = problem;
    let [residual, dy, y] = [residual, dy, y].map(|optional| optional.unwrap_or(x));
    let sweep = Sweep::new::<V>([&x, &out, &residual, &dy, &y, &parameters], problem.reduced);
    proposal(split::seconds(2 * x.len()), sweep.workspace::<V, 3>(), move |call| {
        // SAFETY: the call matches the problem, which the sweep was made from.
        unsafe { sweep.run(call.workspace, &Norm::<V, FUSED>::new(&problem, &sweep, call)) };
    })
}

struct Norm<'a, V: Vector, const FUSED: bool> {
    problem: &'a BatchNormProblem,
    sweep: &'a Sweep<6>,
    call: &'a Call,
    ports: [Port<V>; 5],
    fused: Fused<FUSED>,
}

/// Without `ANY`, loops are compiled with no test for either.
#[derive(Clone, Copy)]
struct Fused<const ANY: bool> {
    has_residual: bool,
    activation: Option<Activation>,
}

impl<const ANY: bool> Fused<ANY> {
    #[inline(always)]
    fn has_residual(self) -> bool {
        ANY && self.has_residual
    }

    #[inline(always)]
    fn activation(self) -> Option<Activation> {
        if ANY { self.activation } else { None }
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

impl<'a, V: Vector, const FUSED: bool> Norm<'a, V, FUSED> {
    fn new(problem: &'a BatchNormProblem, sweep: &'a Sweep<6>, call: &'a Call) -> Self {
        let (steps, dtype) = (sweep.steps(), problem.x.dtype());
        let input = |tensor: usize, slot: usize| Port::input(call.args[slot], dtype, steps[tensor]);
        let output = |tensor: usize, slot: usize| Port::output(call.args[slot], dtype, steps[tensor]);
        let residual =
            if problem.dy.is_some() { output(RESIDUAL, slot::RESIDUAL) } else { input(RESIDUAL, slot::RESIDUAL) };
        let inputs = [slot::X, slot::DY, slot::RESIDUAL].map(|slot| call.args[slot]);
        // Short runs end within cache lines, which streaming writes slowly.
        let streamed = if sweep.has_short_runs() { 0 } else { problem.x.len() };
        let out = output(OUT, slot::OUT).streaming(streamed, &inputs);
        // An absent operand must not keep the others out of the loop for direct ports.
        let optional = |desc: Option<_>, port| desc.map_or(Port::plain(std::ptr::null_mut()), |_| port);
        let (dy, y) = (optional(problem.dy, input(DY, slot::DY)), optional(problem.y, input(Y, slot::Y)));
        let ports = [input(X, slot::X), out, optional(problem.residual, residual), dy, y];
        Self {
            problem,
            sweep,
            call,
            ports,
            fused: Fused { has_residual: problem.residual.is_some(), activation: problem.activation },
        }
    }

    /// A column of the parameter or statistic in `slot`.
    #[inline(always)]
    unsafe fn read(&self, slot: usize, tile: &Tile<6>, column: usize) -> V {
        let (at, count) = self.sweep.column::<V>(tile, column);
        let port = Port::input(self.call.args[slot], self.problem.parameters.dtype(), self.sweep.steps()[PARAMETERS]);
        // SAFETY: the caller's promise.
        unsafe { port.load(at[PARAMETERS], count) }
    }

    #[inline(always)]
    unsafe fn write(&self, slots: [usize; 2], tile: &Tile<6>, column: usize, values: [V; 2]) {
        let ((at, count), step) = (self.sweep.column::<V>(tile, column), self.sweep.steps()[PARAMETERS]);
        for (slot, value) in slots.into_iter().zip(values) {
            // SAFETY: the caller's promise.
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
    unsafe fn affine(&self, tile: &Tile<6>, column: usize, mean: V, spread: V) -> Affine<V> {
        let BatchNormProblem { mode, epsilon, activation, dy, y, .. } = self.problem;
        let inverse_deviation =
            if *mode == Mode::Backward { spread } else { V::of(1.0) / (spread + V::of(*epsilon)).sqrt() };
        let has_bias = dy.is_none() || activation.is_some() && y.is_none();
        // SAFETY: the caller's promise.
        unsafe {
            let bias = if has_bias { self.read(slot::BIAS, tile, column) } else { V::zero() };
            Affine { mean, inverse_deviation, gain: self.read(slot::SCALE, tile, column) * inverse_deviation, bias }
        }
    }

    unsafe fn read_affines(&self, tile: &Tile<6>, affines: &mut [Affine<V>; COLUMNS]) {
        // SAFETY: the caller's promise.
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
    unsafe fn terms(fused: Fused<FUSED>, affine: &Affine<V>, [x, dy, y]: [Place<'_, V>; 3]) -> (V, V) {
        // SAFETY: the caller's promise.
        unsafe {
            let (centred, dy) = (x.load() - affine.mean, dy.load());
            let Some(activation) = fused.activation() else { return (centred, dy) };
            let point = if fused.has_residual() { y.load() } else { centred.mul_add(affine.gain, affine.bias) };
            (centred, gradient(activation, fused.has_residual(), point, dy))
        }
    }

    /// Sets the last two totals to the sums of `term` and of `term * (x - mean)`.
    ///
    /// The term is the gradient going backward, and otherwise `x - mean` again.
    unsafe fn sum<const BACKWARD: bool>(
        &self,
        tile: &Tile<6>,
        points: Range<usize>,
        totals: &mut [[V; 3]],
        scratch: &mut Scratch<V>,
    ) {
        let (Scratch { sums, recent, affines, .. }, &[x, out, _, dy, y], fused) = (scratch, &self.ports, self.fused);
        let (has_short_runs, tile) = (self.sweep.has_short_runs(), *tile);
        // SAFETY: the caller's promise.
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

    unsafe fn statistics(&self, tile: &Tile<6>, writes: bool, totals: &[[V; 3]], affines: &mut [Affine<V>; COLUMNS]) {
        let len = self.sweep.len() as f64;
        // SAFETY: the caller's promise.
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

    unsafe fn forward(&self, tile: &Tile<6>, points: Range<usize>, affines: &[Affine<V>; COLUMNS]) {
        let ([x, out, residual, ..], fused, tile) = (&self.ports, self.fused, *tile);
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe {
            for Row { start, len } in self.sweep.rows(&tile, points) {
                let mut column = 0;
                for_vectors!(V, [x = start[X], out = start[OUT], residual = start[RESIDUAL]], len, |_| {
                    let Affine { mean, gain, bias, .. } = affines[tile.turn(&mut column)];
                    let mut value = (x.load() - mean).mul_add(gain, bias);
                    if fused.has_residual() {
                        value = value + residual.load();
                    }
                    if let Some(activation) = fused.activation() {
                        value = activate(activation, value);
                    }
                    out.store(value);
                });
            }
        });
    }

    unsafe fn backward(&self, tile: &Tile<6>, points: Range<usize>, totals: &[[V; 3]], scratch: &mut Scratch<V>) {
        let (is_frozen, fused, tile) = (self.problem.mode == Mode::BackwardFrozen, self.fused, *tile);
        let (Scratch { affines, corrections, .. }, share) = (scratch, -1.0 / self.sweep.len() as f64);
        let [x, out, residual, dy, y] = &self.ports;
        // SAFETY: the caller's promise.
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
impl<V: Vector, const FUSED: bool> Passes<V, 6, 3> for Norm<'_, V, FUSED> {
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

    unsafe fn fold(&self, tile: &Tile<6>, points: Range<usize>, totals: &mut [[V; 3]], scratch: &mut Scratch<V>) {
        // SAFETY: the caller's promise.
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

    unsafe fn apply(&self, tile: &Tile<6>, points: Range<usize>, totals: &[[V; 3]], scratch: &mut Scratch<V>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.problem.mode {
                Mode::Training => self.statistics(tile, points.start == 0, totals, &mut scratch.affines),
                _ => self.read_affines(tile, &mut scratch.affines),
            }
            match self.problem.dy {
                Some(_) => self.backward(tile, points, totals, scratch),
                None => self.forward(tile, points, &scratch.affines),
            }
            self.ports[OUT].finish();
        }
    }
}
