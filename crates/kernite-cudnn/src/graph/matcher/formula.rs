//! Chains of pointwise operations as one expression.

use std::collections::HashMap;

use kernite::DType;
use kernite::op::Expression;

use super::mode::{self, Port};
use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::program::{Binding, Number, Program, Step};
use crate::status::{Result, failure, require};

/// Collects the operands of an expression while it is built.
pub struct Formula<'a> {
    flow: &'a Flow<'a>,
    /// The virtual tensors whose expressions are known.
    known: HashMap<i64, Expression>,
    /// The id of a virtual tensor that a temporary holds.
    pub held: Option<(i64, Binding)>,
    pub inputs: Vec<Binding>,
    pub scalars: Vec<Number>,
}

impl<'a> Formula<'a> {
    pub fn new(flow: &'a Flow<'a>) -> Self {
        Self { flow, known: HashMap::new(), held: None, inputs: Vec::new(), scalars: Vec::new() }
    }

    /// Has `tensor` stand for `expression`.
    pub fn define(&mut self, tensor: Tensor<'_>, expression: Expression) {
        self.known.insert(tensor.id(), expression);
    }

    pub fn input(&mut self, binding: Binding) -> Expression {
        Expression::input(place_in(&mut self.inputs, binding))
    }

    /// The value of `tensor`. One in memory is read from there, even if the graph writes it.
    pub fn value(&mut self, program: &mut Program, tensor: Tensor<'_>) -> Result<Expression> {
        if let Some(known) = self.known.get(&tensor.id()) {
            return Ok(known.clone());
        }
        if tensor.is_by_value() {
            let scalar = Expression::scalar(place_in(&mut self.scalars, Number::of(tensor)?));
            return Ok(if tensor.dtype()?.is_float() { scalar } else { scalar.cast(DType::I64) });
        }
        if !tensor.is_virtual() {
            return Ok(self.input(Binding::of(tensor)?));
        }
        if let Some((_, binding)) = self.held.filter(|&(id, _)| id == tensor.id()) {
            return Ok(self.input(binding));
        }
        let producer = self.flow.producer(tensor).filter(|node| node.mode().is_some());
        let producer = producer.ok_or_else(|| failure!(NOT_SUPPORTED, "no pointwise operation writes {tensor}"))?;
        let value = self.result(program, producer)?;
        // Reals stay unrounded, whatever type the tensor claims.
        let value = if tensor.dtype()?.is_float() { value } else { value.cast(tensor.dtype()?) };
        self.define(tensor, value.clone());
        Ok(value)
    }

    /// What the pointwise operation `node` writes.
    pub fn result(&mut self, program: &mut Program, node: Node<'_>) -> Result<Expression> {
        let (settings, mode) = (node.0.link(POINTWISE_PW_DESCRIPTOR)?, node.mode());
        if mode == Some(mode::GEN_INDEX) {
            let (sizes, axis) = (node.tensor(POINTWISE_XDESC)?.sizes(), settings.number(POINTWISE_AXIS).unwrap_or(-1));
            require!((0..sizes.len() as i64).contains(&axis), "the axis of an index is {axis}, in sizes {sizes:?}");
            let along = Vec::from_iter((0..).zip(&sizes).map(|(own, &size)| if own == axis { size } else { 1 }));
            let indices = program.indices(sizes[axis as usize])?;
            return Ok(self.input(indices.seen_as(indices.desc.reshape(&along)?)));
        }
        let [alpha1, alpha2] = [POINTWISE_ALPHA1, POINTWISE_ALPHA2].map(|alpha| node.0.real(alpha).unwrap_or(1.0));
        let mut operand = |port| {
            let (attribute, factor) = match port {
                Port::X => (POINTWISE_XDESC, alpha1),
                Port::B => (POINTWISE_BDESC, alpha2),
                Port::T => (POINTWISE_TDESC, 1.0),
                Port::Dy => (POINTWISE_DYDESC, 1.0),
            };
            let value = self.value(program, node.tensor(attribute)?)?;
            Ok(if factor == 1.0 { value } else { value * Expression::real(factor) })
        };
        // Clients leave out a residual this way, and it may then hold anything.
        if mode == Some(mode::ADD) && alpha2 == 0.0 { operand(Port::X) } else { mode::expression(settings, operand) }
    }

    pub fn step(self, expression: &Expression, output: Binding) -> Result<Step> {
        Ok(Step { scalars: self.scalars, ..Step::pointwise(expression, &self.inputs, output)? })
    }
}

fn place_in<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
