//! One case of a property: its operands, and its run on every willing engine.

mod compare;
mod run;

use kernite::{DType, Device, Result, TensorDesc};

pub use compare::Accuracy;
use compare::Expectation;
pub use run::Views;

use crate::fenced::Fenced;
use crate::report::Report;
use crate::{Array, Random};

/// How the operands of a case lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Row-major, without gaps.
    Contiguous,
    /// Axis 1 innermost, without gaps.
    ChannelsLast,
    /// Each operand has an order of its own, and perhaps gaps.
    Arbitrary,
}

/// A tensor that a case has set up.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Its shape and layout.
    pub desc: TensorDesc,
    /// What it holds before the run, after rounding to its type.
    pub values: Array,
    /// The factor on an output's result, or on an input.
    pub alpha: f64,
    /// The factor on an output's old values.
    pub beta: f64,
    slot: usize,
}

impl Operand {
    /// `alpha * result + beta * old`.
    pub fn blend(&self, result: &Array) -> Array {
        let Self { alpha, beta, .. } = *self;
        let old = self.values.reshaped(&result.sizes);
        result.zip(&old, |result, old| if beta == 0.0 { alpha * result } else { alpha * result + beta * old })
    }

    /// The values of an input as the operation reads them.
    pub fn scaled(&self) -> Array {
        self.values.map(|value| self.alpha * value)
    }
}

struct Slot {
    name: &'static str,
    memory: Fenced,
    /// Inputs have none.
    expectation: Option<Expectation>,
}

/// One seeded case.
pub struct Trial<'a> {
    /// The source of every choice.
    pub random: Random,
    /// What [`desc`](Self::desc) gives. It starts as any of the three.
    pub layout: Layout,
    /// Whether operands start on a vector boundary, or only on an element.
    pub aligned: bool,
    seed: u64,
    slots: Vec<Slot>,
    devices: Vec<&'a Device>,
    report: &'a mut Report,
}

impl<'a> Trial<'a> {
    pub(crate) fn new(seed: u64, mut random: Random, devices: Vec<&'a Device>, report: &'a mut Report) -> Self {
        let layout = random.pick(&[Layout::Contiguous, Layout::ChannelsLast, Layout::Arbitrary]);
        let aligned = random.chance(if layout == Layout::Arbitrary { 0.5 } else { 0.85 });
        Self { random, layout, aligned, seed, slots: Vec::new(), devices, report }
    }

    /// A tensor of `sizes` in this case's layout. It never overlaps itself.
    pub fn desc(&mut self, dtype: DType, sizes: &[usize]) -> Result<TensorDesc> {
        let (rank, random) = (sizes.len(), &mut self.random);
        let channels_last =
            || if rank < 3 { (0..rank).collect() } else { [0].into_iter().chain(2..rank).chain([1]).collect() };
        let order: Vec<_> = match self.layout {
            Layout::Contiguous => (0..rank).collect(),
            Layout::ChannelsLast => channels_last(),
            Layout::Arbitrary => {
                let orders = [(0..rank).collect(), channels_last(), random.permutation(rank)];
                random.pick(&orders)
            }
        };
        let has_gaps = self.layout == Layout::Arbitrary && random.chance(0.6);
        let (mut strides, mut stride) = (vec![0; rank], if has_gaps && random.chance(0.25) { 2 } else { 1 });
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride = stride * sizes[axis].max(1) + if has_gaps { random.pick(&[0, 0, 1, 3, 8]) } else { 0 };
        }
        TensorDesc::strided(dtype, sizes, &strides)
    }

    /// An input in this case's layout, with values from -1 to 1.
    pub fn input(&mut self, name: &'static str, dtype: DType, sizes: &[usize]) -> Result<Operand> {
        self.input_from(name, dtype, sizes, |random| random.real(-1.0, 1.0))
    }

    /// An input in this case's layout, which if arbitrary may repeat along an axis.
    pub fn input_from(
        &mut self,
        name: &'static str,
        dtype: DType,
        sizes: &[usize],
        value: impl FnMut(&mut Random) -> f64,
    ) -> Result<Operand> {
        let mut strides = self.desc(dtype, sizes)?.strides().to_vec();
        if self.layout == Layout::Arbitrary && !sizes.is_empty() && self.random.chance(0.05) {
            strides[self.random.size(0..=sizes.len() - 1)] = 0;
        }
        Ok(self.generated(name, &TensorDesc::strided(dtype, sizes, &strides)?, value))
    }

    /// An operand laid out as `desc`, with each value drawn by `value`.
    pub fn generated(
        &mut self,
        name: &'static str,
        desc: &TensorDesc,
        mut value: impl FnMut(&mut Random) -> f64,
    ) -> Operand {
        let values = Array::filled(desc.sizes(), 0.0).map(|_| value(&mut self.random));
        self.given(name, desc, &values)
    }

    /// An operand laid out as `desc` that holds `values`.
    pub fn given(&mut self, name: &'static str, desc: &TensorDesc, values: &Array) -> Operand {
        let mut memory = Fenced::new(desc, if self.aligned { 0 } else { self.random.size(0..=3) });
        memory.store(values);
        let values = memory.load(&memory.bytes);
        self.slots.push(Slot { name, memory, expectation: None });
        Operand { desc: *desc, values, alpha: 1.0, beta: 0.0, slot: self.slots.len() - 1 }
    }

    /// An output in this case's layout, often with a blend.
    pub fn output(&mut self, name: &'static str, dtype: DType, sizes: &[usize]) -> Result<Operand> {
        let desc = self.desc(dtype, sizes)?;
        Ok(self.blended(name, &desc))
    }

    /// An output laid out as `desc`, often with a blend if its type can have one.
    pub fn blended(&mut self, name: &'static str, desc: &TensorDesc) -> Operand {
        let blends = [(1.0, 0.0), (1.0, 0.0), (1.0, 0.0), (-0.75, 0.0), (1.0, 1.0), (1.5, -0.5)];
        let (alpha, beta) = if desc.dtype().is_float() { self.random.pick(&blends) } else { (1.0, 0.0) };
        let old = if beta == 0.0 {
            self.blank(name, desc)
        } else {
            self.generated(name, desc, |random| random.real(-1.0, 1.0))
        };
        Operand { alpha, beta, ..old }
    }

    /// An output without a blend. It starts as NaN, which must never be read.
    pub fn blank(&mut self, name: &'static str, desc: &TensorDesc) -> Operand {
        self.given(name, desc, &Array::filled(desc.sizes(), if desc.dtype().is_float() { f64::NAN } else { 77.0 }))
    }

    /// Has an input be read times some factor, half the time.
    pub fn scale(&mut self, input: Operand) -> Operand {
        Operand { alpha: self.random.pick(&[1.0, 1.0, 0.5, -2.0]), ..input }
    }

    /// Expects `output` to take `result`, through its blend.
    pub fn expect(&mut self, output: &Operand, result: &Array, accuracy: Accuracy) {
        self.expect_stored(output, output.blend(result), accuracy);
    }

    /// Expects `output` to end as `stored`, which already has the blend.
    pub fn expect_stored(&mut self, output: &Operand, stored: Array, accuracy: Accuracy) {
        self.slots[output.slot].expectation = Some(Expectation::new(output, stored, accuracy));
    }
}
