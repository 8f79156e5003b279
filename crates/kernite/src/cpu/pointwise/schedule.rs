//! A program as passes over a block of elements, each from a few registers to another.
//!
//! A register is a block's worth of scratch memory. To save passes, every operand comes with a factor, and a sum of up
//! to three operands is one pass together with the activation that follows it. So a bias, a residual and any activation
//! take one pass, while the code has only one loop for each function.

use crate::DType;
use crate::op::Activation;
use crate::op::activation::ActivationKind;
use crate::op::pointwise::{IntegerFn, MAX_INPUTS, MAX_STEPS, Program, RealFn, RealUnaryFn, Step, Value};

/// The most operands of a pass.
pub(super) const OPERANDS: usize = 3;

/// A real that is the same for all elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Number {
    Zero,
    One,
    /// That of the step at this place.
    Constant(u8),
    /// The `alpha` of this slot.
    Scalar(u8),
}

/// A register times a factor, or without a register the factor itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Operand {
    pub register: Option<u8>,
    pub factor: Number,
    pub is_negated: bool,
}

impl Operand {
    /// -0, which added to anything changes nothing.
    pub const ABSENT: Self = Self { register: None, factor: Number::Zero, is_negated: true };
}

/// An activation whose coefficient is the constant of the step at the place `step`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Curve {
    pub kind: ActivationKind,
    pub step: u8,
    pub propagates_nan: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Work {
    /// Makes the operation's result readable. Like `Fetch`, it copies only what it cannot use where it lies.
    FetchResult,
    Fetch(u8),
    Sum(Option<Curve>),
    Gradient {
        curve: Curve,
        from_output: bool,
    },
    Unary(RealUnaryFn),
    Binary(RealFn),
    Select,
    /// The first operand, times the second where it is below 0: PReLU.
    Leak,
    Narrow(DType),
    ToReal,
    FetchInteger(u8),
    /// The constant of the step at this place.
    Integer(u8),
    IntegerBinary(IntegerFn),
    IntegerSelect,
    ToInteger,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub work: Work,
    pub operands: [Operand; OPERANDS],
    /// A register that none of its operands is in.
    pub out: u8,
}

/// It is kept small, since each tiling that a convolution's engines weigh has a copy.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Schedule {
    /// No step makes more than one.
    passes: [Pass; MAX_STEPS],
    len: usize,
    /// The bits of each step's constant or coefficient.
    pub(super) constants: [u64; MAX_STEPS],
    /// The slot and the type of each input.
    inputs: [Option<(u8, DType)>; MAX_INPUTS],
    pub(super) registers: usize,
    /// What is stored.
    pub(super) last: Operand,
    pub(super) has_integers: bool,
    pub(super) stores_integers: bool,
}

impl Schedule {
    pub fn new<L: Copy>(program: &Program<L>) -> Self {
        let steps = program.steps();
        let mut builder = Builder { steps, sums: Vec::new(), passes: Vec::new() };
        for (place, &step) in steps.iter().enumerate() {
            let sum = builder.step(place as u8, step);
            builder.sums.push(sum);
        }
        let (mut last, mut passes) = (builder.single(steps.len() - 1), builder.passes);
        let registers = share_registers(&mut passes, &mut last);
        let bits = |step: &Step| match *step {
            Step::Constant(value) => value.to_bits(),
            Step::Integer(value) => value as u64,
            Step::Activate(activation, _) | Step::Gradient { activation, .. } => activation.coefficient.to_bits(),
            _ => 0,
        };
        let unused = Pass { work: Work::FetchResult, operands: [Operand::ABSENT; OPERANDS], out: 0 };
        let mut inputs = program.inputs().map(|input| (input.slot as u8, input.dtype));
        Self {
            passes: std::array::from_fn(|place| passes.get(place).copied().unwrap_or(unused)),
            len: passes.len(),
            constants: std::array::from_fn(|place| steps.get(place).map_or(0, bits)),
            inputs: std::array::from_fn(|_| inputs.next()),
            registers,
            last,
            has_integers: steps.iter().any(|step| step.is_integer()),
            stores_integers: steps[steps.len() - 1].is_integer(),
        }
    }

    /// The slot and the type of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (usize, DType)> {
        self.inputs.iter().map_while(|input| input.map(|(slot, dtype)| (slot.into(), dtype)))
    }

    pub(super) fn activation(&self, Curve { kind, step, propagates_nan }: Curve) -> Activation {
        Activation {
            kind,
            coefficient: f64::from_bits(self.constants[usize::from(step)]),
            propagate_nan: propagates_nan,
        }
    }

    pub(super) fn passes(&self) -> &[Pass] {
        &self.passes[..self.len]
    }
}

/// Until registers are shared, each pass writes the one of its own number.
struct Builder<'a> {
    steps: &'a [Step],
    /// Each step so far as a sum, which gets a pass only when something needs it as one operand.
    sums: Vec<Vec<Operand>>,
    passes: Vec<Pass>,
}

impl Builder<'_> {
    fn step(&mut self, place: u8, step: Step) -> Vec<Operand> {
        let uniform = |factor| vec![Operand { register: None, factor, is_negated: false }];
        let curve = |activation: Activation| Curve {
            kind: activation.kind,
            step: place,
            propagates_nan: activation.propagate_nan,
        };
        if let Some(([x, slope], _)) = self.leak(step) {
            let operands = [self.single(x), self.single(slope)];
            return vec![self.pass(Work::Leak, &operands)];
        }
        let own = usize::from(place);
        let mut leaks = self.steps[own..].iter().filter_map(|&later| self.leak(later));
        if leaks.any(|(_, parts)| parts.contains(&own)) && self.uses(own) == 1 {
            return Vec::new();
        }
        let work = match step {
            Step::Constant(_) => return uniform(Number::Constant(place)),
            Step::Scalar(slot) => return uniform(Number::Scalar(slot as u8)),
            Step::Binary(function @ (RealFn::Add | RealFn::Subtract), a, b) => {
                return self.add(a, b, function == RealFn::Subtract);
            }
            Step::Binary(RealFn::Multiply, a, b) => match self.scaled(a, b).or_else(|| self.scaled(b, a)) {
                Some(product) => return vec![product],
                None => Work::Binary(RealFn::Multiply),
            },
            Step::Activate(activation, x) => {
                let sum = self.terms(x, OPERANDS);
                return vec![self.pass(Work::Sum(Some(curve(activation))), &sum)];
            }
            Step::Result => Work::FetchResult,
            Step::Load(input) => Work::Fetch(input as u8),
            Step::Unary(function, _) => Work::Unary(function),
            Step::Binary(function, ..) => Work::Binary(function),
            Step::Select(..) => Work::Select,
            Step::Gradient { activation, from_output, .. } => Work::Gradient { curve: curve(activation), from_output },
            Step::Narrow(dtype, _) => Work::Narrow(dtype),
            Step::ToReal(_) => Work::ToReal,
            Step::LoadInteger(input) => Work::FetchInteger(input as u8),
            Step::Integer(_) => Work::Integer(place),
            Step::IntegerBinary(function, ..) => Work::IntegerBinary(function),
            Step::IntegerSelect(..) => Work::IntegerSelect,
            Step::ToInteger(_) => Work::ToInteger,
        };
        let operands: Vec<_> = step.arguments().into_iter().map(|argument| self.single(argument)).collect();
        vec![self.pass(work, &operands)]
    }

    /// Where `step` is `x < 0 ? slope * x : x`, those two, and the comparison and the product that it stands for.
    fn leak(&self, step: Step) -> Option<([Value; 2], [Value; 2])> {
        let Step::Select(test, product, x) = step else { return None };
        let (Step::Binary(RealFn::Less, tested, zero), Step::Binary(RealFn::Multiply, a, b)) =
            (self.steps[test], self.steps[product])
        else {
            return None;
        };
        let is_leak = tested == x && self.steps[zero] == Step::Constant(0.0) && (a == x || b == x);
        is_leak.then_some(([x, if a == x { b } else { a }], [test, product]))
    }

    fn uses(&self, value: Value) -> usize {
        self.steps.iter().flat_map(|step| step.arguments()).filter(|&argument| argument == value).count()
    }

    /// Only exchanges the two sides, so every rounding is one that the program has.
    fn add(&mut self, a: Value, b: Value, subtracts: bool) -> Vec<Operand> {
        let signed = |operand: Operand| Operand { is_negated: operand.is_negated != subtracts, ..operand };
        if self.sums[b].len() > self.sums[a].len() {
            let right = self.terms(b, OPERANDS - 1);
            right.into_iter().map(signed).chain([self.single(a)]).collect()
        } else {
            self.terms(a, OPERANDS - 1).into_iter().chain([signed(self.single(b))]).collect()
        }
    }

    /// `x` times `by` without a pass, if `by` is a number and `x` has no factor yet.
    fn scaled(&mut self, x: Value, by: Value) -> Option<Operand> {
        let [by @ Operand { register: None, .. }] = self.sums[by][..] else { return None };
        let x = self.single(x);
        (x.factor == Number::One).then_some(Operand { register: x.register, ..by })
    }

    /// A step as a sum of at most so many operands. One that others need too is summed just once.
    fn terms(&mut self, value: Value, most: usize) -> Vec<Operand> {
        if self.uses(value) == 1 && self.sums[value].len() <= most {
            self.sums[value].clone()
        } else {
            vec![self.single(value)]
        }
    }

    fn single(&mut self, value: Value) -> Operand {
        if self.sums[value].len() > 1 {
            self.sums[value] = vec![self.pass(Work::Sum(None), &self.sums[value].clone())];
        }
        self.sums[value][0]
    }

    fn pass(&mut self, work: Work, operands: &[Operand]) -> Operand {
        let out = self.passes.len() as u8;
        let operands = std::array::from_fn(|place| operands.get(place).copied().unwrap_or(Operand::ABSENT));
        self.passes.push(Pass { work, operands, out });
        Operand { register: Some(out), factor: Number::One, is_negated: false }
    }
}

/// Has passes reuse the registers of values that nothing needs any more, and gives how many that leaves.
fn share_registers(passes: &mut [Pass], last: &mut Operand) -> usize {
    let mut last_use = vec![0; passes.len()];
    for (time, operands) in passes.iter().map(|pass| &pass.operands[..]).chain([&[*last][..]]).enumerate() {
        operands.iter().filter_map(|operand| operand.register).for_each(|value| last_use[usize::from(value)] = time);
    }
    let (mut busy_until, mut homes) = (Vec::<usize>::new(), Vec::<u8>::new());
    let rename =
        |operand: &mut Operand, homes: &[u8]| operand.register = operand.register.map(|old| homes[usize::from(old)]);
    for (time, pass) in passes.iter_mut().enumerate() {
        pass.operands.iter_mut().for_each(|operand| rename(operand, &homes));
        let free = busy_until.iter().position(|&until| until < time).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(free + 1), 0);
        (busy_until[free], pass.out) = (last_use[time], free as u8);
        homes.push(pass.out);
    }
    rename(last, &homes);
    busy_until.len()
}
