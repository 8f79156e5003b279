//! Random pointwise expressions and their operands.

use kernite::op::Expression;
use kernite::{DType, Result, TensorDesc, View};
use testkit::reference::{Activation, Domain, FUNCTIONS, Formula, Function};
use testkit::{Array, DTYPES, Operand, Random, Trial, Views, rounded};

use crate::map::broadcast;

/// The operands of an expression over an output of `sizes`.
pub struct Operands {
    pub sizes: Vec<usize>,
    pub inputs: Vec<Operand>,
    pub scalars: Vec<f64>,
}

impl Operands {
    pub fn new(sizes: &[usize]) -> Self {
        Self { sizes: sizes.into(), inputs: Vec::new(), scalars: Vec::new() }
    }

    pub fn input(&mut self, input: Operand) -> Formula {
        let values = input.scaled().broadcast(&self.sizes);
        let formula = Formula::leaf(Expression::input(self.inputs.len()), input.desc.dtype(), &values);
        self.inputs.push(input);
        formula
    }

    pub fn descs(&self) -> Vec<TensorDesc> {
        self.inputs.iter().map(|input| input.desc).collect()
    }

    pub fn views<'a>(&self, on: &Views<'a>) -> Vec<View<'a>> {
        self.inputs.iter().map(|input| on.read(input)).collect()
    }

    /// Up to `steps` functions of inputs, scalars and constants. Every value on the way is one that f32 holds, so
    /// every device gets the same, comparisons and roundings included. The scalars are all used.
    pub fn exact(&mut self, trial: &mut Trial, usual: DType, steps: usize) -> Result<Formula> {
        let mut pool = vec![self.leaf(trial, usual)?];
        let mut last = pool[0].clone();
        for _ in 0..steps {
            let name = trial.random.pick(&["+", "-", "*", "", "", ""]);
            let function = if name.is_empty() { trial.random.pick(FUNCTIONS) } else { Function::named(name) };
            let scalars = self.scalars.len();
            let mut arguments = vec![last.clone()];
            for _ in 1..function.arity {
                let is_new = trial.random.chance(0.6);
                arguments.push(if is_new { self.leaf(trial, usual)? } else { trial.random.pick(&pool) });
            }
            arguments.rotate_left(trial.random.size(0..=function.arity - 1));
            let takes = match function.domain {
                Domain::Any => true,
                Domain::ExactForIntegers | Domain::Integers => !arguments.iter().any(Formula::is_real),
                Domain::Rounded => false,
            };
            // These two take many steps each.
            let fits = steps < 5 || !["modulo", "sign"].contains(&function.name);
            match (takes && fits).then(|| function.of(&Vec::from_iter(&arguments))).filter(is_exact) {
                Some(next) => {
                    last = if trial.random.chance(0.1) { next.activate(Activation::Relu) } else { next };
                    pool.extend(arguments);
                }
                None => self.scalars.truncate(scalars),
            }
        }
        Ok(last)
    }

    /// An epilogue in which an error of `result` never grows, since no more than an activation's slope multiplies it.
    pub fn epilogue(&mut self, trial: &mut Trial, dtype: DType, result: &Array) -> Result<(Formula, f64)> {
        let mut value = Formula::leaf(Expression::result(), dtype, result);
        let mut largest = result.magnitude();
        for _ in 0..trial.random.size(1..=3) {
            value = match trial.random.pick(&["+", "+", "-", "*", "maximum", "select", "activate", "activate"]) {
                "activate" => value.activate(trial.random.pick(&Activation::ALL)),
                "*" => {
                    let gain = broadcast(trial, "gain", dtype, &self.sizes, |random| random.real(-1.0, 1.0))?;
                    Function::named("*").of(&[&value, &self.input(gain)])
                }
                "select" => {
                    let (condition, other) = (self.exact(trial, dtype, 1)?, self.leaf(trial, dtype)?);
                    Function::named("select").of(&[&condition, &value, &other])
                }
                name => Function::named(name).of(&[&self.exact(trial, dtype, 1)?, &value]),
            };
            largest = largest.max(value.array(&self.sizes).magnitude());
        }
        Ok((value, largest))
    }

    /// Small whole numbers and quarters, which tie often.
    fn leaf(&mut self, trial: &mut Trial, usual: DType) -> Result<Formula> {
        let quarter = |random: &mut Random| (random.real(-3.0, 3.0) * 4.0).round() / 4.0;
        let (value, random) = (quarter(&mut trial.random), &mut trial.random);
        let uniform = |expression, dtype, value| Formula::leaf(expression, dtype, &Array::filled(&self.sizes, value));
        Ok(match random.size(0..=7) {
            0 => uniform(Expression::integer(value as i64), DType::I64, value.trunc()),
            1 if self.scalars.len() < 8 => {
                self.scalars.push(value);
                uniform(Expression::scalar(self.scalars.len() - 1), DType::F64, value)
            }
            3.. if self.inputs.len() < 6 => {
                let others = DTYPES.map(|dtype| if dtype == DType::F64 { usual } else { dtype });
                let dtype = if random.chance(0.6) { usual } else { random.pick(&others) };
                let input = broadcast(trial, "an input", dtype, &self.sizes, quarter)?;
                self.input(if dtype.is_float() { trial.scale(input) } else { input })
            }
            _ => uniform(Expression::real(value), DType::F64, value),
        })
    }
}

fn is_exact(formula: &Formula) -> bool {
    formula
        .values
        .iter()
        .map(|value| value.real())
        .all(|value| value.abs() < 1e4 && rounded(DType::F32, value) == value)
}
