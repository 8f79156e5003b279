//! The CTC loss and its gradient, with a task for each example and vectors along its states.

use std::f64::consts::{LN_2, LOG2_E};
use std::sync::Arc;

use super::blocks::{Part, Scratch};
use super::math::exp;
use super::port::{Port, load_integer, vectors};
use super::simd::{Isa, MAX_LANES, Real, Stored, Vector, dispatch, vectorized};
use super::threads::parallel_for;
use super::{cost, split};
use crate::TensorDesc;
use crate::backend::{Address, Call, PlannedKernel, Proposal, Queue};
use crate::error::{Result, ensure};
use crate::op::ctc::{CtcProblem, NEVER, slot};

/// Rows of states have this many impossible ones at either end, so that neighbours and whole vectors can be loaded.
const MARGIN: usize = MAX_LANES + 2;

struct Lattice {
    problem: CtcProblem,
    /// The elements of a row of states.
    pitch: usize,
    scratch: Scratch,
    /// The class of each state, and the exponent of a path's leave to reach it from two states before.
    classes: Part<u32>,
    skips: Part,
    /// One step's logits, and then their gradient.
    row: Part,
    /// The greatest logit of each step, and the logarithm of its softmax's sum.
    normalisers: Part,
    /// Mantissas and then exponents: the logits of the states, two rows going back, and the rows going forward.
    chances: Part,
    example: unsafe fn(&Self, &Call, usize, Address),
}

pub(super) fn propose(isa: Isa, problem: &CtcProblem) -> Proposal {
    let (dtype, &[steps, batch, classes]) = (problem.logits.dtype(), problem.logits.sizes()) else { unreachable!() };
    let (pitch, bytes) =
        ((2 * problem.longest + 1 + 2 * MARGIN).next_multiple_of(MAX_LANES), dtype.accumulator().size());
    let (mut scratch, kept) = (Scratch::default(), if problem.gradient.is_some() { steps + 1 } else { 2 });
    let (state_classes, skips) = (scratch.reserve(pitch * size_of::<u32>()), scratch.reserve(pitch * bytes));
    let [row, normalisers, chances] =
        [classes + MAX_LANES, 2 * steps, 2 * (3 + kept) * pitch].map(|len| scratch.reserve(len * bytes));
    let example = dispatch!(isa, dtype, V => Lattice::run_example::<V> as unsafe fn(&Lattice, &Call, usize, Address));
    let kernel = Lattice {
        problem: *problem,
        pitch,
        scratch,
        classes: state_classes,
        skips,
        row,
        normalisers,
        chances,
        example,
    };
    let seconds = split::seconds(steps.saturating_mul(batch).saturating_mul(4 * classes + 16 * problem.longest));
    Proposal {
        seconds,
        pack_seconds: 0.0,
        workspace: scratch.bytes * cost::workers(batch),
        packed: 0,
        kernel: Arc::new(kernel),
    }
}

impl PlannedKernel for Lattice {
    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: the call is valid, each worker has scratch memory of its own, and each task an example.
        unsafe {
            self.check(call)?;
            parallel_for(self.problem.loss.len(), |example, worker| {
                (self.example)(self, call, example, self.scratch.of(worker, call.workspace))
            });
        }
        Ok(())
    }
}

/// A chance for each lane: a mantissa, and an exponent of 2.
#[derive(Clone, Copy)]
struct Chance<V>(V, V);

impl<V: Vector> Chance<V> {
    /// The mantissa that it has under another exponent.
    #[inline(always)]
    fn under(self, exponent: V) -> V {
        self.0 * V::of(8.0).min((self.1 - exponent).max(V::of(-V::Real::EXPONENT_BIAS))).power_of_two()
    }

    #[inline(always)]
    fn sum([a, b, c]: [Self; 3]) -> Self {
        let exponent = a.1.max(b.1).max(c.1);
        Self(a.under(exponent) + b.under(exponent) + c.under(exponent), exponent)
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        let (mantissa, carry) = (self.0 * other.0).split_exponent();
        Self(mantissa, (self.1 + other.1 + carry).max(V::of(NEVER)))
    }

    #[inline(always)]
    fn of_logarithm(logarithm: V) -> Self {
        let power = (logarithm * V::of(LOG2_E)).max(V::of(NEVER));
        Self(exp((power - power.round()) * V::of(LN_2)), power.round())
    }
}

/// State 0 of a row of mantissas, whose exponents are `pitch` later.
#[derive(Clone, Copy)]
struct States<T>(*mut T, usize);

impl<T: Real> States<T> {
    /// # Safety
    /// The vector from `state` on lies within the row and its margins.
    #[inline(always)]
    unsafe fn load<V: Vector<Real = T>>(self, state: isize) -> Chance<V> {
        // SAFETY: so it does among the exponents.
        unsafe { Chance(V::load(self.0.offset(state)), V::load(self.0.offset(state).add(self.1))) }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    unsafe fn store<V: Vector<Real = T>>(self, state: isize, chance: Chance<V>) {
        // SAFETY: so it does among the exponents.
        unsafe { (chance.0.store(self.0.offset(state)), chance.1.store(self.0.offset(state).add(self.1))) };
    }

    /// Leaves no chance to `states`, but for the one that is `certain`.
    ///
    /// # Safety
    /// The states lie within the row and its margins.
    #[inline(always)]
    unsafe fn clear(self, states: std::ops::Range<isize>, certain: Option<isize>) {
        for state in states {
            let exponent = if certain == Some(state) { T::ZERO } else { T::from_f64(NEVER) };
            // SAFETY: so they do among the exponents.
            unsafe { (*self.0.offset(state), *self.0.offset(state).add(self.1)) = (T::ONE, exponent) };
        }
    }
}

impl Lattice {
    /// An element of the lengths or of the labels.
    ///
    /// # Safety
    /// The operand in `slot` is valid as `desc`, and has that element.
    unsafe fn integer(call: &Call, slot: usize, desc: &TensorDesc, index: &[usize]) -> i64 {
        let offset = index.iter().zip(desc.strides()).map(|(index, stride)| index * stride).sum();
        // SAFETY: that is the element's offset.
        unsafe { load_integer(call.args[slot].address, desc.dtype(), offset) }
    }

    /// The steps and the labels of an example.
    ///
    /// # Safety
    /// `call` is valid, and the batch has the example.
    unsafe fn lengths(&self, call: &Call, example: usize) -> [i64; 2] {
        let each = [(slot::LENGTHS, &self.problem.lengths), (slot::LABEL_LENGTHS, &self.problem.label_lengths)];
        // SAFETY: both have an element for each example.
        each.map(|(slot, desc)| unsafe { Self::integer(call, slot, desc, &[example]) })
    }

    /// # Safety
    /// `call` is valid, and the example has this label. The examples before it have `before` labels together.
    unsafe fn label(&self, call: &Call, example: usize, before: usize, index: usize) -> i64 {
        let labels = &self.problem.labels;
        let index = if labels.rank() == 1 { [before + index, 0] } else { [example, index] };
        // SAFETY: that is where the label lies.
        unsafe { Self::integer(call, slot::LABELS, labels, &index) }
    }

    /// # Safety
    /// `call` is valid.
    unsafe fn check(&self, call: &Call) -> Result<()> {
        let CtcProblem { blank, longest, logits, labels, .. } = self.problem;
        let (steps, classes, mut before) = (logits.sizes()[0], logits.sizes()[2], 0);
        for example in 0..self.problem.loss.len() {
            // SAFETY: the batch has the example.
            let [length, count] = unsafe { self.lengths(call, example) };
            ensure!((0..=steps as i64).contains(&length), "lengths[{example}] is {length}; expected 0 to {steps}");
            ensure!(
                (0..=longest as i64).contains(&count),
                "label_lengths[{example}] is {count}; expected 0 to {longest}"
            );
            let (end, all) = (before + count as usize, labels.len());
            ensure!(end <= all, "label_lengths reach {end} at example {example}, but there are {all} labels");
            for index in 0..count as usize {
                // SAFETY: the lengths so far were checked.
                let label = unsafe { self.label(call, example, before, index) };
                ensure!(
                    (0..classes as i64).contains(&label) && label != blank as i64,
                    "label {index} of example {example} is {label}; expected one below {classes}, but not {blank}"
                );
            }
            before = end;
        }
        Ok(())
    }

    /// # Safety
    /// `call` is valid and was checked, nothing else uses `scratch` or the example's outputs, and the logits are summed
    /// in `V`.
    unsafe fn run_example<V: Vector>(&self, call: &Call, example: usize, scratch: Address) {
        let CtcProblem { blank, logits, loss, gradient, unspelled, .. } = self.problem;
        let (pitch, [all_steps, classes]) = (self.pitch, [0, 2].map(|axis| logits.sizes()[axis]));
        let [skips, row, normalisers, chances] =
            [&self.skips, &self.row, &self.normalisers, &self.chances].map(|part| part.reals::<V::Real>(scratch));
        let states_at = |index: usize| States(chances.wrapping_add(2 * index * pitch + MARGIN), pitch);
        let forward = |step: usize| states_at(3 + if gradient.is_some() { step } else { step % 2 });
        let start = |desc: &TensorDesc, step: usize| step * desc.strides()[0] + example * desc.strides()[1];
        let (input, spelled) =
            (Port::<V>::input(call.args[slot::LOGITS], logits.dtype(), logits.strides()[2]), states_at(0).0);

        // SAFETY: the checked lengths and labels keep every index within its operand or its part of the scratch memory.
        vectorized!(V, unsafe {
            let [steps, labels] = self.lengths(call, example).map(|length| length as usize);
            let before = (0..example).map(|earlier| self.lengths(call, earlier)[1] as usize).sum();
            let (count, whole) = (2 * labels + 1, (2 * labels + 1).next_multiple_of(V::LANES));
            let (last, class_of) =
                (count as isize - 1, std::slice::from_raw_parts_mut(self.classes.within(scratch), whole + 2));
            for state in 0..whole + 2 {
                let is_label = state % 2 == 1 && state < count;
                class_of[state] =
                    if is_label { self.label(call, example, before, state / 2) as u32 } else { blank as u32 };
                let may_skip = is_label && state > 1 && class_of[state] != class_of[state - 2];
                *skips.add(state) = Stored::from_f64(if may_skip { 0.0 } else { NEVER });
            }

            // Copies a step's logits to `row`, and those of the states to `spelled`.
            macro_rules! fetch {
                ($step:expr) => {
                    for (at, lanes) in vectors::<V>(classes) {
                        let values = input.load(start(&logits, $step) + at * logits.strides()[2], lanes);
                        V::select(V::first(lanes), values, V::of(f64::NEG_INFINITY)).store(row.add(at));
                    }
                    for (state, &class) in class_of[..whole].iter().enumerate() {
                        *spelled.add(state) = *row.add(class as usize);
                    }
                };
            }

            let mut is_nan = false;
            forward(0).clear(-2..whole as isize, Some(0));
            for step in 0..steps {
                fetch!(step);
                let (mut most, mut sum) = (V::of(f64::NEG_INFINITY), V::zero());
                for (at, _) in vectors::<V>(classes) {
                    most = V::load(row.add(at)).max(most);
                }
                let most = most.greatest();
                for (at, _) in vectors::<V>(classes) {
                    sum = sum + exp(V::load(row.add(at)) - V::splat(most));
                }
                let log_sum = sum.sum().to_f64().ln();
                (*normalisers.add(2 * step), *normalisers.add(2 * step + 1)) = (most, Stored::from_f64(log_sum));
                is_nan |= log_sum.is_nan();
                let (from, to) = (forward(step), forward(step + 1));
                to.clear(-2..0, None);
                for at in (0..whole as isize).step_by(V::LANES) {
                    let far = from.load::<V>(at - 2);
                    let reached = Chance::sum([
                        from.load(at),
                        from.load(at - 1),
                        Chance(far.0, far.1 + V::load(skips.offset(at))),
                    ]);
                    let logarithm = V::load(spelled.offset(at)) - V::splat(most) - V::of(log_sum);
                    to.store(at, reached.times(Chance::of_logarithm(logarithm)));
                }
            }

            let end = forward(steps);
            let total = Chance::sum([end.load::<V>(last), end.load(last - 1), Chance(V::of(1.0), V::of(2.0 * NEVER))]);
            let [mantissa, exponent] = [total.0.lanes()[0].to_f64(), total.1.lanes()[0].to_f64()];
            let is_spelled = exponent > NEVER / 2.0;
            let value = if is_spelled { 0.0 - (mantissa.ln() + exponent * LN_2) } else { unspelled };
            let output = Port::<V>::output(call.args[slot::LOSS], loss.dtype(), 1);
            output.store(example * loss.strides()[0], 1, V::of(if is_nan { f64::NAN } else { value }));

            let Some(gradient) = gradient else { return };
            let output = Port::<V>::output(call.args[slot::GRADIENT], gradient.dtype(), gradient.strides()[2]);
            // Going back, a state's chance is that of finishing from it, its own step included.
            let backward = |step: usize| states_at(1 + step % 2);
            backward(steps).clear(0..whole as isize + 2, Some(last));
            for step in (0..all_steps).rev() {
                let is_constant = step >= steps || is_nan || !is_spelled;
                if !is_constant {
                    fetch!(step);
                    let (most, log_sum) =
                        (V::splat(*normalisers.add(2 * step)), V::splat(*normalisers.add(2 * step + 1)));
                    let (from, to) = (backward(step + 1), backward(step));
                    for at in (0..whole as isize).step_by(V::LANES) {
                        let far = from.load::<V>(at + 2);
                        let rest = Chance::sum([
                            from.load(at),
                            from.load(at + 1),
                            Chance(far.0, far.1 + V::load(skips.offset(at + 2))),
                        ]);
                        to.store(at, rest.times(Chance::of_logarithm(V::load(spelled.offset(at)) - most - log_sum)));
                        let share =
                            rest.times(forward(step + 1).load(at)).under(V::of(exponent)) * V::of(1.0 / mantissa);
                        share.store(spelled.offset(at));
                    }
                    to.clear(last + 1..whole as isize + 2, None);
                    for (at, _) in vectors::<V>(classes) {
                        exp(V::load(row.add(at)) - most - log_sum).store(row.add(at));
                    }
                    let mut blanks = *spelled;
                    for label in (1..count).step_by(2) {
                        *row.add(class_of[label] as usize) += -*spelled.add(label);
                        blanks += *spelled.add(label + 1);
                    }
                    *row.add(blank) += -blanks;
                }
                let constant = V::of(if is_nan && step < steps { f64::NAN } else { 0.0 });
                for (at, lanes) in vectors::<V>(classes) {
                    let values = if is_constant { constant } else { V::load(row.add(at)) };
                    output.store(start(&gradient, step) + at * gradient.strides()[2], lanes, values);
                }
            }
        })
    }
}
