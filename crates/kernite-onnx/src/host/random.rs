//! Operators that draw random numbers. A node with a seed draws the same ones at every run.

use std::hash::{BuildHasher, RandomState};

use super::arguments::{Arguments, Inputs, one, positive, sizes_of, type_named};
use super::layout::filled;
use super::numbers::Wide;
use crate::array::Value;
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::{Attribute, Node, sizes_from};

/// SplitMix64.
struct Generator(u64);

impl Generator {
    fn of(node: &Node) -> Self {
        let mut seeded = Self(match node.attribute("seed") {
            Some(Attribute::Float(seed)) => seed.to_bits(),
            Some(Attribute::Int(seed)) => *seed as u64,
            _ => RandomState::new().hash_one(()),
        });
        Self(seeded.bits())
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0 up to but not including 1, in steps that a float of this many digits holds exactly.
    fn fraction(&mut self, digits: u32) -> f64 {
        (self.bits() >> (64 - digits)) as i64 as f64 / (1i64 << digits) as f64
    }

    fn uniform(&mut self) -> f64 {
        self.fraction(f64::MANTISSA_DIGITS)
    }

    /// Two independent normal numbers, by the polar method.
    fn normal_pair(&mut self) -> [f64; 2] {
        loop {
            let point = [(); 2].map(|()| 2.0 * self.uniform() - 1.0);
            let square = point[0] * point[0] + point[1] * point[1];
            if square > 0.0 && square < 1.0 {
                let factor = (-2.0 * square.ln() / square).sqrt();
                return point.map(|coordinate| coordinate * factor);
            }
        }
    }
}

/// `RandomNormal`, `RandomUniform` and their forms that take the shape of an input.
pub(super) fn draw(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (sizes, element) = match node.operator.ends_with("Like") {
        true => (inputs.array(0)?.sizes().to_vec(), inputs.array(0)?.element_type()),
        false => (sizes_from("the shape", node.required("shape", Node::ints)?)?, ElementType::F32),
    };
    let (element, mut generator) = (type_named(node, "dtype", element)?, Generator::of(node));
    ensure!(element.is_float(), "the type is {element}; expected floating-point numbers");
    let mut values = filled(&sizes, 0.0)?;
    if node.operator.starts_with("RandomNormal") {
        let (mean, scale) = (node.float("mean")?.unwrap_or(0.0), node.float("scale")?.unwrap_or(1.0));
        for pair in values.chunks_mut(2) {
            pair.iter_mut().zip(generator.normal_pair()).for_each(|(value, drawn)| *value = mean + scale * drawn);
        }
    } else {
        let (low, high) = (node.float("low")?.unwrap_or(0.0), node.float("high")?.unwrap_or(1.0));
        let digits = match element {
            ElementType::F16 => kernite::f16::MANTISSA_DIGITS,
            ElementType::BF16 => kernite::bf16::MANTISSA_DIGITS,
            ElementType::F32 => f32::MANTISSA_DIGITS,
            _ => f64::MANTISSA_DIGITS,
        };
        values.fill_with(|| low + (high - low) * generator.fraction(digits));
    }
    one(f64::write(element, &sizes, &values))
}

pub(super) fn bernoulli(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (chances, mut generator) = (inputs.floats(0)?, Generator::of(node));
    let drawn = Vec::from_iter(chances.reals().into_iter().map(|chance| f64::from(generator.uniform() < chance)));
    one(f64::write(type_named(node, "dtype", chances.element_type())?, chances.sizes(), &drawn))
}

pub(super) fn multinomial(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (logits, mut generator) = (inputs.floats(0)?, Generator::of(node));
    let [batch, classes] = sizes_of("the input", logits)?;
    let samples = positive("sample_size", node.int("sample_size")?.unwrap_or(1))?;
    ensure!(classes > 0, "the input is {logits}, so there is no class to draw");
    let mut drawn = filled(&[batch, samples], 0.0)?;
    for (row, drawn) in logits.reals().chunks_mut(classes).zip(drawn.chunks_mut(samples)) {
        let (greatest, mut total) = (row.iter().copied().fold(f64::NEG_INFINITY, f64::greater), 0.0);
        ensure!(greatest.is_finite(), "the greatest log-probability of a row is {greatest}");
        for value in &mut *row {
            total += (*value - greatest).exp();
            *value = total;
        }
        for class in drawn {
            let point = generator.uniform() * total;
            *class = row.partition_point(|&below| below <= point).min(classes - 1) as f64;
        }
    }
    one(f64::write(type_named(node, "dtype", ElementType::I32)?, &[batch, samples], &drawn))
}

pub(super) fn dropout(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, mut generator) = (inputs.floats(0)?, Generator::of(node));
    let ratio = if inputs.int(2)?.unwrap_or(0) != 0 { inputs.real(1)?.unwrap_or(0.5) } else { 0.0 };
    ensure!((0.0..1.0).contains(&ratio), "the ratio is {ratio}; expected at least 0 and under 1");
    let mask = Vec::from_iter((0..data.len()).map(|_| f64::from(generator.uniform() >= ratio)));
    let values = Vec::from_iter(data.reals().iter().zip(&mask).map(|(value, kept)| value * kept / (1.0 - ratio)));
    let mask = f64::write(ElementType::Bool, data.sizes(), &mask)?;
    Ok(vec![f64::write(data.element_type(), data.sizes(), &values)?.into(), mask.into()])
}
