//! Activation functions and their slopes.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use kernite::op;

use crate::Random;

const ROOT_OF_2_BY_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// An activation function, with its ceiling, slope or factor if it has one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "they are those of `op::Activation`")]
pub enum Activation {
    Relu,
    ClippedRelu(f64),
    LeakyRelu(f64),
    Elu(f64),
    Sigmoid,
    Tanh,
    Gelu,
    Swish(f64),
    Mish,
    GeluTanh,
    Softplus,
    HardSigmoid(f64),
    HardSwish,
}

impl Activation {
    /// One of each kind.
    pub const ALL: [Self; 13] = [
        Self::Relu,
        Self::ClippedRelu(0.75),
        Self::LeakyRelu(0.125),
        Self::Elu(1.25),
        Self::Sigmoid,
        Self::Tanh,
        Self::Gelu,
        Self::Swish(1.5),
        Self::Mish,
        Self::GeluTanh,
        Self::Softplus,
        Self::HardSigmoid(0.375),
        Self::HardSwish,
    ];

    /// What a layer might have fused in: none, ReLU, or any.
    pub fn fused(random: &mut Random) -> Option<Self> {
        let any = random.pick(&Self::ALL);
        random.pick(&[None, Some(Self::Relu), Some(any)])
    }

    /// The same function in Kernite's terms.
    pub fn operation(self) -> op::Activation {
        match self {
            Self::Relu => op::Activation::relu(),
            Self::ClippedRelu(ceiling) => op::Activation::clipped_relu(ceiling),
            Self::LeakyRelu(slope) => op::Activation::leaky_relu(slope),
            Self::Elu(alpha) => op::Activation::elu(alpha),
            Self::Sigmoid => op::Activation::sigmoid(),
            Self::Tanh => op::Activation::tanh(),
            Self::Gelu => op::Activation::gelu(),
            Self::Swish(beta) => op::Activation::swish(beta),
            Self::Mish => op::Activation::mish(),
            Self::GeluTanh => op::Activation::gelu_tanh(),
            Self::Softplus => op::Activation::softplus(),
            Self::HardSigmoid(slope) => op::Activation::hard_sigmoid(slope),
            Self::HardSwish => op::Activation::hard_swish(),
        }
    }

    /// The value at `x`.
    pub fn value(self, x: f64) -> f64 {
        match self {
            Self::Relu => x.clamp(0.0, f64::INFINITY),
            Self::ClippedRelu(ceiling) => x.clamp(0.0, ceiling),
            Self::LeakyRelu(_) | Self::Elu(_) if x > 0.0 => x,
            Self::LeakyRelu(slope) => slope * x,
            Self::Elu(alpha) => alpha * x.exp_m1(),
            Self::Sigmoid => sigmoid(x),
            Self::Tanh => x.tanh(),
            Self::Gelu => x * normal_share(x),
            Self::Swish(beta) => x * sigmoid(beta * x),
            Self::Mish => x * x.exp().ln_1p().tanh(),
            Self::GeluTanh => x * (1.0 + (ROOT_OF_2_BY_PI * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
            Self::Softplus if x > 100.0 => x,
            Self::Softplus => x.exp().ln_1p(),
            Self::HardSigmoid(slope) => (slope * x + 0.5).clamp(0.0, 1.0),
            Self::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        }
    }

    /// The slope at the input `x`.
    pub fn slope(self, x: f64) -> f64 {
        match self {
            Self::Gelu => normal_share(x) + x * (-x * x / 2.0).exp() * ROOT_OF_2_BY_PI / 2.0,
            Self::Swish(beta) => sigmoid(beta * x) * (1.0 + beta * x * sigmoid(-beta * x)),
            Self::Mish => {
                let gate = x.exp().ln_1p().tanh();
                gate + x * (1.0 - gate * gate) * sigmoid(x)
            }
            Self::GeluTanh => {
                let gate = (ROOT_OF_2_BY_PI * (x + 0.044715 * x.powi(3))).tanh();
                (1.0 + gate + x * (1.0 - gate * gate) * ROOT_OF_2_BY_PI * (1.0 + 3.0 * 0.044715 * x * x)) / 2.0
            }
            Self::HardSwish if x.abs() >= 3.0 => f64::from(x > 0.0),
            Self::HardSwish => (2.0 * x + 3.0) / 6.0,
            _ => self.slope_at_output(self.value(x)).expect("the other outputs determine their slopes"),
        }
    }

    /// The slope where the value is `y`, if that determines it.
    pub fn slope_at_output(self, y: f64) -> Option<f64> {
        Some(match self {
            Self::Gelu | Self::Swish(_) | Self::Mish | Self::GeluTanh | Self::HardSwish => return None,
            Self::Softplus => -(-y).exp_m1(),
            Self::HardSigmoid(slope) => slope * f64::from(0.0 < y && y < 1.0),
            Self::Sigmoid => y * (1.0 - y),
            Self::Tanh => 1.0 - y * y,
            Self::ClippedRelu(ceiling) if y >= ceiling => 0.0,
            _ if y > 0.0 => 1.0,
            Self::Relu | Self::ClippedRelu(_) => 0.0,
            Self::LeakyRelu(slope) => slope,
            Self::Elu(alpha) => y + alpha,
        })
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The share of a normal distribution below `x`, by a series whose terms all have one sign.
pub(super) fn normal_share(x: f64) -> f64 {
    let z = (x * FRAC_1_SQRT_2).clamp(-6.5, 6.5);
    let terms = (1..).scan(z, |term, n| Some(std::mem::replace(term, *term * 2.0 * z * z / f64::from(2 * n + 1))));
    let series: f64 = terms.take_while(|term| term.abs() > 1e-19).sum();
    match x {
        _ if x.abs() > 9.0 => f64::from(x > 0.0),
        _ => (1.0 + FRAC_2_SQRT_PI * (-z * z).exp() * series) / 2.0,
    }
}
