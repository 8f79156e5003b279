//! A pointwise expression as source text, alone or as an epilogue: see `kernels/expression.h`.

use std::fmt::Write;

use crate::DType;
use crate::gpu::launch::{Factor, KernelLaunch, Name};
use crate::op::Activation;
use crate::op::pointwise::{Input, MAX_INPUTS, Program, RealUnaryFn, Step};

const EXPRESSION: &str = include_str!("../kernels/expression.h");
const ACTIVATIONS: &str = include_str!("../kernels/activation.h");

const INPUT_NAMES: [&str; MAX_INPUTS] =
    ["input0", "input1", "input2", "input3", "input4", "input5", "input6", "input7"];

/// Each input of a program, if there is one, with the name of its pointer.
pub(super) fn inputs<L: Copy>(program: Option<&Program<L>>) -> impl Iterator<Item = (&'static str, &Input<L>)> {
    INPUT_NAMES.into_iter().zip(program.into_iter().flat_map(Program::inputs))
}

/// About how many instructions one element takes, loads and their conversions included.
pub(super) fn instructions<L: Copy>(program: &Program<L>) -> f64 {
    let count = |step: &Step| match step {
        Step::Result | Step::Scalar(_) | Step::Constant(_) | Step::Integer(_) => 0.0,
        Step::Unary(..) | Step::Activate(..) | Step::Gradient { .. } => 6.0,
        _ => 1.5,
    };
    program.steps().iter().map(count).sum()
}

/// A literal of type `i64`.
pub(super) fn integer(value: i64) -> String {
    format!("((i64){value:#x})")
}

impl KernelLaunch {
    /// `evaluate`, which without a program gives its `result`. Each input then needs [`reads`](Self::reads).
    pub(super) fn expression<L: Copy>(self, program: Option<&Program<L>>, output: DType) -> Self {
        let steps = program.map_or(&[Step::Result][..], Program::steps);
        let mut writer = Writer { constants: Vec::new(), is_lone_step: steps.len() == 1 };
        let (mut launch, mut code) = (self, String::new());
        for (name, input) in inputs(program) {
            launch = launch.input(name, input.dtype, input.slot);
        }
        let slots: Vec<_> = inputs(program).map(|(_, input)| input.slot).collect();
        let kind = |step: Step| if step.is_integer() { "i64" } else { "real" };
        for (place, &step) in steps.iter().enumerate() {
            let _ = write!(code, "const {} v{place} = {}; ", kind(step), writer.value(step, &slots));
        }
        let names = || (0..writer.constants.len()).map(|place| format!("constant{place}"));
        launch = names().zip(&writer.constants).fold(launch, |launch, (name, &factor)| launch.scalar(name, factor));

        let (last, activates) =
            (steps.len() - 1, |step: &Step| matches!(step, Step::Activate(..) | Step::Gradient { .. }));
        // The sum of a product is already off by more than a rounding.
        let is_rough = output.size() < 4 || steps.contains(&Step::Result);
        launch
            .when(steps.iter().any(activates), |launch| launch.header(ACTIVATIONS).flag("IS_ROUGH", is_rough))
            .header(EXPRESSION)
            .flag("HAS_EPILOGUE", program.is_some())
            .define("EACH_INPUT(DO)", each(inputs(program).map(|(name, _)| name.into())))
            .define("EACH_CONSTANT(DO)", each(names().map(Name::from)))
            .define("VALUE_TYPE", kind(steps[last]))
            .define("STEPS", format!("{code}return v{last};"))
    }

    /// How the input `name` is read for a vector of `lanes` results, between which it moves by `step`.
    ///
    /// A vector starts at a sum of multiples of `lanes * step` and of the `other_strides`.
    pub(super) fn reads(self, name: &str, lanes: usize, step: usize, other_strides: &[usize]) -> Self {
        let lanes = if step == 0 { 1 } else { lanes };
        let is_whole = lanes == 1 || (step == 1 && other_strides.iter().all(|stride| stride % lanes == 0));
        self.define(format!("{name}_lanes"), lanes).flag(format!("{name}_is_whole"), is_whole)
    }

    /// `SLOPE(x)` and `SLOPE_FROM_OUTPUT(y)`, which are the identity's for `None`.
    pub(super) fn slopes(self, activation: Option<Activation>) -> Self {
        let kind = activation.map_or("Identity".into(), |activation| format!("{:?}", activation.kind));
        self.header(ACTIVATIONS)
            .flag("IS_ROUGH", false)
            .define("SLOPE(x)", format!("slope_of_{kind}(x, activation_coefficient)"))
            .define("SLOPE_FROM_OUTPUT(y)", format!("slope_from_value_of_{kind}(y, activation_coefficient)"))
            .scalar("activation_coefficient", activation.map_or(0.0, |activation| activation.coefficient))
    }
}

fn each(names: impl Iterator<Item = Name>) -> String {
    Vec::from_iter(names.map(|name| format!("DO({name})"))).join(" ")
}

struct Writer {
    /// Reals are arguments, so that a new value compiles nothing.
    constants: Vec<Factor>,
    is_lone_step: bool,
}

impl Writer {
    fn constant(&mut self, factor: impl Into<Factor>) -> String {
        self.constants.push(factor.into());
        format!("constants->constant{}", self.constants.len() - 1)
    }

    /// `slots` has that of each input.
    fn value(&mut self, step: Step, slots: &[usize]) -> String {
        match step {
            Step::Result => "result".into(),
            Step::Load(input) => {
                let (name, scale) = (INPUT_NAMES[input], self.constant(Factor::Alpha(slots[input])));
                format!("{scale} * DECODE({name}, STORED({name}))")
            }
            Step::LoadInteger(input) => format!("STORED({})", INPUT_NAMES[input]),
            Step::Scalar(slot) => self.constant(Factor::Alpha(slot)),
            Step::Constant(value) => self.constant(value),
            // This is a fill, whose reals are i64.
            Step::Integer(value) if self.is_lone_step && value as f64 as i64 == value => self.constant(value as f64),
            Step::Integer(value) => integer(value),
            Step::Unary(RealUnaryFn::Abs, a) => format!("fabs(v{a})"),
            Step::Unary(RealUnaryFn::Round, a) => format!("rint(v{a})"),
            Step::Unary(function, a) => format!("{function:?}(v{a})").to_lowercase(),
            Step::Binary(function, a, b) => format!("real_{function:?}(v{a}, v{b})"),
            Step::IntegerBinary(function, a, b) => format!("integer_{function:?}(v{a}, v{b})"),
            Step::Select(condition, yes, no) | Step::IntegerSelect(condition, yes, no) => {
                format!("v{condition} != 0 ? v{yes} : v{no}")
            }
            Step::Activate(Activation { kind, coefficient, propagate_nan }, a) => {
                format!("value_of_{kind:?}(v{a}, {}, {propagate_nan})", self.constant(coefficient))
            }
            Step::Gradient { activation: Activation { kind, coefficient, .. }, from_output, at, dy } => {
                let slope = if from_output { "slope_from_value_of" } else { "slope_of" };
                format!("through_slope(v{dy}, {slope}_{kind:?}(v{at}, {}))", self.constant(coefficient))
            }
            Step::Narrow(dtype, a) => format!("decode_{dtype}(encode_{dtype}(v{a}))"),
            Step::ToReal(a) => format!("(real)v{a}"),
            Step::ToInteger(a) => format!("encode_i64(v{a})"),
        }
    }
}
