//! Optimiser steps.

use kernite::op;

/// How a weight moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are those of `op::Optimizer`")]
pub enum Rule {
    Sgd,
    Adam,
    AdamW,
    AmsGrad,
    AdaDelta,
}

/// A rule with its settings.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are those of `op::Optimizer`")]
pub struct Optimizer {
    pub rule: Rule,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
}

impl Optimizer {
    /// The same settings in Kernite's terms.
    pub fn operation(&self) -> op::Optimizer {
        let plain = match self.rule {
            Rule::Sgd => op::Optimizer::sgd(0.5),
            Rule::Adam => op::Optimizer::adam(),
            Rule::AdamW => op::Optimizer::adamw(),
            Rule::AmsGrad => op::Optimizer::amsgrad(),
            Rule::AdaDelta => op::Optimizer::adadelta(0.5),
        };
        plain.betas(self.betas[0], self.betas[1]).epsilon(self.epsilon).weight_decay(self.weight_decay)
    }

    /// The weight after step `number`, which updates its `state`.
    pub fn step(&self, rate: f64, number: f64, weight: f64, gradient: f64, state: &mut [f64; 3]) -> f64 {
        let Self { rule, betas: [first, second], epsilon, weight_decay } = *self;
        let (weight, gradient) = match rule {
            Rule::AdamW => (weight - rate * weight_decay * weight, gradient),
            _ => (weight, gradient + weight_decay * weight),
        };
        let direction = match rule {
            Rule::Sgd => {
                state[0] = first * state[0] + gradient;
                state[0]
            }
            Rule::AdaDelta => {
                state[0] = first * state[0] + (1.0 - first) * gradient * gradient;
                let delta = gradient * (state[1] + epsilon).sqrt() / (state[0] + epsilon).sqrt();
                state[1] = first * state[1] + (1.0 - first) * delta * delta;
                delta
            }
            Rule::Adam | Rule::AdamW | Rule::AmsGrad => {
                state[0] = first * state[0] + (1.0 - first) * gradient;
                state[1] = second * state[1] + (1.0 - second) * gradient * gradient;
                state[2] = state[2].max(state[1]);
                let squares = state[if rule == Rule::AmsGrad { 2 } else { 1 }] / (1.0 - second.powf(number));
                state[0] / (1.0 - first.powf(number)) / (squares.sqrt() + epsilon)
            }
        };
        weight - rate * direction
    }
}
