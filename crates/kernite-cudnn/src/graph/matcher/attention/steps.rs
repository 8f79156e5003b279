//! What the forms of attention have in common, and the steps that run it.

use kernite::op::{Activation, Attention, Expression, Reduce, Reduction};
use kernite::{DType, TensorDesc};

use super::kept;
use super::operands::{Rows, Side, list};
use super::scores::Scores;
use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::matcher::formula::Formula;
use crate::graph::program::{Binding, Expectation, Number, Program, Step};
use crate::shape::same_sizes;
use crate::status::{Result, failure, require};

/// A mask's fill of this or less counts as minus infinity.
const HIGHEST_FILL: f64 = -1e9;

/// A factor that undoes dropout may have been rounded to half.
const FACTOR_TOLERANCE: f64 = 1e-3;

/// A seed or an offset.
#[derive(Clone, Copy)]
pub enum Counter<'a> {
    Tensor(Tensor<'a>),
    Fixed(i64),
}

#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    /// An f32, so that the forms agree to the bit.
    pub keep: f32,
    pub counters: [Counter<'a>; 2],
    /// Where the mask is to be written, if it is an output.
    pub mask: Option<Tensor<'a>>,
}

impl<'a> Dropout<'a> {
    pub fn of(generator: Node<'a>) -> Result<Self> {
        let settings = generator.0.link(RNG_DESC)?;
        let keep = settings.real(RNG_BERNOULLI_DIST_PROBABILITY).filter(|_| !settings.flag(RNG_DISTRIBUTION));
        let keep = keep.ok_or_else(|| failure!(NOT_SUPPORTED, "its random numbers are not Bernoulli's"))?;
        let counter = |attribute| match generator.optional(attribute) {
            Some(tensor) => Counter::Tensor(tensor),
            None => Counter::Fixed(generator.0.number(attribute).unwrap_or(0)),
        };
        let mask = generator.optional(RNG_YDESC).filter(|mask| !mask.is_virtual());
        Ok(Self { keep: keep as f32, counters: [RNG_SEED, RNG_OFFSET_DESC].map(counter), mask })
    }
}

/// What both passes read.
pub struct Core<'a> {
    /// The graph that the scores' addends are in.
    pub flow: &'a Flow<'a>,
    pub q: Rows<'a>,
    pub k: Rows<'a>,
    pub v: Rows<'a>,
    /// The most keys that an example has.
    pub keys: usize,
    pub scores: Scores<'a>,
    pub dropout: Option<Dropout<'a>>,
    /// Products of numbers that must each be 1.
    pub unit_factors: Vec<Number>,
}

pub struct Forward<'a> {
    pub out: Tensor<'a>,
    pub statistics: Option<Tensor<'a>>,
    /// A score for each head that takes part in the softmax, but has no value.
    pub sink: Option<Tensor<'a>>,
    pub is_base_2: bool,
}

pub struct Backward<'a> {
    pub out: Tensor<'a>,
    pub dout: Tensor<'a>,
    pub statistics: Tensor<'a>,
    /// Of the queries, keys and values.
    pub gradients: [Tensor<'a>; 3],
    pub dbias: Option<Tensor<'a>>,
    /// The sink and its gradient.
    pub sink: Option<[Tensor<'a>; 2]>,
}

/// The settings, with the inputs and scalars that they call for.
struct Settled {
    attention: Attention,
    inputs: Vec<Binding>,
    scalars: Vec<Number>,
}

impl<'a> Core<'a> {
    /// The probability that dropout keeps an element.
    pub fn keep(&self) -> Number {
        Number::Constant(self.dropout.map_or(1.0, |dropout| dropout.keep.into()))
    }

    pub fn forward(self, Forward { out, statistics, sink, is_base_2 }: Forward<'a>) -> Result<Program> {
        let (out, statistics, mut program) =
            (Rows::new(out)?, statistics.map(Rows::new).transpose()?, Program::default());
        let sides = [Side::new(&[self.q, out], statistics)?, Side::new(&[self.k, self.v], None)?];
        let Settled { attention, inputs, scalars } = self.settled(&sides, &mut program)?;
        let (out, wanted) = (sides[0].binding(out)?, statistics.map(|rows| sides[0].statistics(rows)).transpose()?);
        let is_plain = sink.is_none() && !is_base_2;
        require!(NOT_SUPPORTED: is_plain || !self.q.is_ragged(), "ragged queries take no sink or base 2");
        let statistics = match (wanted, sink) {
            (None, Some(_)) => Some(program.temporary(TensorDesc::new(DType::F32, &self.q.sizes[..3])?)?),
            _ => wanted,
        };
        let forward = attention.forward(&inputs[0].desc, &inputs[1].desc, &inputs[2].desc)?.with_output(&out.desc)?;
        let forward = statistics.iter().try_fold(forward, |forward, one| forward.with_statistics(&one.desc))?;
        program.push_main(Step {
            scalars,
            ..Step::new(forward, &inputs, &Vec::from_iter([out].into_iter().chain(statistics)))
        });

        let Some(statistics) = statistics.map(columned).transpose()? else { return Ok(program) };
        let (first, second) = (Expression::input(0), Expression::input(1));
        if let Some(sink) = sink.map(Binding::of).transpose()? {
            // The sink takes its share of each row's sum afterwards.
            let share = (second.clone() - Expression::input(2)).activate(Activation::sigmoid());
            program.steps.push(Step::pointwise(&(first.clone() * share), &[out, statistics, sink], out)?);
            let joined = first.clone().maximum(second.clone()) + (-(first.clone() - second).abs()).exp().ln_1p();
            program.steps.push(Step::pointwise(&joined, &[statistics, sink], statistics)?);
        }
        if is_base_2 {
            let rebased = first * Expression::real(std::f64::consts::LOG2_E);
            program.steps.push(Step::pointwise(&rebased, &[statistics], statistics)?);
        }
        Ok(program)
    }

    pub fn backward(self, Backward { out, dout, statistics, gradients, dbias, sink }: Backward<'a>) -> Result<Program> {
        let [out, dout, statistics] = [Rows::new(out)?, Rows::new(dout)?, Rows::new(statistics)?];
        let [dq, dk, dv] = [Rows::new(gradients[0])?, Rows::new(gradients[1])?, Rows::new(gradients[2])?];
        let sides =
            [Side::new(&[self.q, out, dout, dq], Some(statistics))?, Side::new(&[self.k, self.v, dk, dv], None)?];
        let mut program = Program::default();
        let Settled { attention, mut inputs, scalars } = self.settled(&sides, &mut program)?;
        let [out, dout, statistics] =
            [sides[0].binding(out)?, sides[0].binding(dout)?, sides[0].statistics(statistics)?];
        let mut outputs = vec![sides[0].binding(dq)?, sides[1].binding(dk)?, sides[1].binding(dv)?];
        outputs.extend(dbias.map(Binding::of).transpose()?);
        let [q, k, v] = [0, 1, 2].map(|index| inputs[index].desc);
        let backward = attention.backward(&q, &k, &v, &out.desc, &dout.desc, &statistics.desc)?;
        let backward = backward.with_gradients(&outputs[0].desc, &outputs[1].desc, &outputs[2].desc)?;
        let backward =
            outputs[3..].iter().try_fold(backward, |backward, one| backward.with_bias_gradient(&one.desc))?;
        inputs.extend([out, dout, statistics]);
        program.push_main(Step { scalars, ..Step::new(backward, &inputs, &outputs) });

        if let Some([sink, dsink]) = sink {
            require!(NOT_SUPPORTED: !self.q.is_ragged(), "ragged queries take no sink");
            let (terms, dsink) =
                (program.temporary(out.desc.contiguous().with_dtype(DType::F32))?, Binding::of(dsink)?);
            let [value, slope, own, all] = [0, 1, 2, 3].map(Expression::input);
            // Rows of padding have an output of 0, and may hold anything else.
            let term = value.clone().select(-(value * slope * (own - all).exp()), Expression::real(0.0));
            program.steps.push(Step::pointwise(&term, &[out, dout, Binding::of(sink)?, columned(statistics)?], terms)?);
            program.steps.push(Step::new(Reduce::new(Reduction::Sum, &terms.desc, &dsink.desc)?, &[terms], &[dsink]));
        }
        Ok(program)
    }

    fn settled(&self, [queries, keys]: &[Side; 2], program: &mut Program) -> Result<Settled> {
        let (mut attention, mask) = (Attention::new(), &self.scores.mask);
        let mut inputs = vec![queries.binding(self.q)?, keys.binding(self.k)?, keys.binding(self.v)?];
        let mut scales = self.scores.scales.iter().map(|&scale| Number::of(scale));
        let mut scalars = vec![scales.try_fold(Number::Constant(1.0), |product, scale| scale.map(|it| product * it))?];
        if let Some(bias) = self.bias(program)? {
            attention = attention.bias(&bias.desc);
            inputs.push(bias);
        }
        let lengths = [mask.lengths[0].map(list).transpose()?, mask.lengths[1].map(list).transpose()?];
        let pages = [self.k.table()?, self.v.table()?];
        let [lengths_of, pages_of] =
            [&lengths, &pages].map(|pair| pair.each_ref().map(|one| one.as_ref().map(|it| &it.desc)));
        attention = attention.lengths(lengths_of[0], lengths_of[1]);
        if let Some(ragged) = queries.ragged {
            attention = attention.ragged_queries(&ragged.offsets.desc, ragged.per_row, ragged.longest);
        }
        if let Some(ragged) = keys.ragged {
            attention = attention.ragged_keys(&ragged.offsets.desc, ragged.per_row, ragged.longest);
        }
        if pages != [None; 2] {
            attention = attention.paged(pages_of[0], pages_of[1], self.keys);
        }
        let offsets = [queries, keys].map(|side| side.ragged.map(|ragged| ragged.offsets));
        inputs.extend([lengths, offsets, pages].into_iter().flatten().flatten());
        program.is_ragged = offsets != [None; 2];
        match mask.diagonal()? {
            Some(diagonal) if mask.is_causal() => attention = attention.causal(diagonal),
            Some(diagonal) => {
                attention = attention.window(diagonal);
                let bounds = [&mask.before, &mask.after].map(|bound| bound.as_ref().map(|it| it.places.clone()));
                scalars.extend(bounds.map(|places| places.unwrap_or(Number::Constant(f64::INFINITY))));
            }
            None => {}
        }
        if let Some(Dropout { keep, counters, mask: Some(mask) }) = self.dropout {
            let ([batch, heads, rows, _], mask) = (self.q.sizes, Binding::of(mask)?);
            same_sizes("dropout's mask", &mask.desc, &[batch, heads, rows, self.keys])?;
            let counters = [on_device(counters[0], program)?, on_device(counters[1], program)?];
            kept::write(program, counters, keep, mask)?;
        }
        if let Some(Dropout { keep, counters, .. }) = self.dropout.filter(|dropout| dropout.keep != 1.0) {
            require!(keep > 0.0 && keep < 1.0, "dropout keeps with a probability of {keep}");
            let [seed, offset] = [on_device(counters[0], program)?, on_device(counters[1], program)?];
            attention = attention.dropout(&seed.desc, &offset.desc);
            inputs.extend([seed, offset]);
            scalars.push(self.keep());
        }
        for &fill in &self.scores.fills {
            let (number, range) = (Number::of(fill)?, f64::NEG_INFINITY..=HIGHEST_FILL);
            program.expectations.push(Expectation { what: "the score that a mask leaves", number, range });
        }
        for number in self.unit_factors.iter().filter(|&number| *number != Number::Constant(1.0)).cloned() {
            let (what, range) = ("the product of dropout's factors", 1.0 - FACTOR_TOLERANCE..=1.0 + FACTOR_TOLERANCE);
            program.expectations.push(Expectation { what, number, range });
        }
        Ok(Settled { attention, inputs, scalars })
    }

    /// The sum of the addends. Unless it is one tensor of the caller's, a step works it out in the workspace.
    fn bias(&self, program: &mut Program) -> Result<Option<Binding>> {
        match self.scores.addends[..] {
            [] => return Ok(None),
            [bias] if bias.desc().is_ok_and(|desc| desc.dtype().is_float()) => return Binding::of(bias).map(Some),
            _ => {}
        }
        let (mut formula, mut sum) = (Formula::new(self.flow), Expression::real(0.0));
        for &addend in &self.scores.addends {
            sum = sum + formula.value(program, addend)?;
        }
        let size = |back: usize| formula.inputs.iter().filter_map(|x| x.desc.sizes().iter().rev().nth(back)).max();
        let sizes = [3, 2, 1, 0].map(|back| size(back).copied().unwrap_or(1));
        let bias = program.temporary(TensorDesc::new(DType::F32, &sizes)?)?;
        program.steps.push(formula.step(&sum, bias)?);
        Ok(Some(bias))
    }
}

/// Statistics with an axis for the width, to broadcast along it.
fn columned(statistics: Binding) -> Result<Binding> {
    Ok(statistics.seen_as(statistics.desc.reshape(&[statistics.desc.sizes(), &[1]].concat())?))
}

/// Kernels read a counter from memory, so one that is passed by value is written to the workspace first.
fn on_device(counter: Counter<'_>, program: &mut Program) -> Result<Binding> {
    let shifts = [0, 1, 2].map(|digit| digit * Number::DIGIT_BITS);
    let fixed =
        |value: i64| shifts.map(|shift| Number::Constant(((value >> shift) & ((1 << Number::DIGIT_BITS) - 1)) as f64));
    let digits = match counter {
        Counter::Fixed(value) => fixed(value),
        Counter::Tensor(tensor) if !tensor.is_by_value() => return Binding::of(tensor),
        Counter::Tensor(tensor) => {
            let dtype = tensor.dtype()?;
            require!(NOT_SUPPORTED: !dtype.is_float(), "{tensor} seeds dropout, but is {dtype}");
            let given = || shifts.map(|shift| Number::Digit(tensor.id(), dtype, shift));
            tensor.0.number(TENSOR_CONSTANT_VALUE).map_or_else(given, fixed)
        }
    };
    let digit = |index: usize| Expression::scalar(index).cast(DType::I64) << Expression::integer(shifts[index].into());
    let whole = program.temporary(TensorDesc::new(DType::I64, &[1])?)?;
    let step = Step::pointwise(&(digit(0) | digit(1) | digit(2)), &[], whole)?;
    program.steps.push(Step { scalars: digits.into(), ..step });
    Ok(whole)
}
