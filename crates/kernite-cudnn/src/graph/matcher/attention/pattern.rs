//! Reading a graph backwards, from a tensor to the operation that writes it.

use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::kind::Kind;
use crate::graph::matcher::mode;
use crate::graph::program::Number;
use crate::status::{Result, failure, require};

/// Far more than a product, a sum or a mask of attention has. A graph that reuses its parts could have 2^250.
pub const MOST_TERMS: usize = 16;

/// The operands of a product, however it is bracketed.
#[derive(Default)]
pub struct Factors<'a> {
    /// Those that are passed by value.
    pub numbers: Vec<Tensor<'a>>,
    /// The generator of a dropout mask.
    pub generator: Option<Node<'a>>,
    pub others: Vec<Tensor<'a>>,
}

impl Factors<'_> {
    pub fn number(&self) -> Result<Number> {
        self.numbers.iter().try_fold(Number::Constant(1.0), |product, &factor| Ok(product * Number::of(factor)?))
    }
}

impl<'a> Flow<'a> {
    /// The pointwise operation of this mode that writes `tensor`, unless it scales its operands.
    pub fn pointwise(&self, tensor: Tensor<'_>, mode: i64) -> Option<Node<'a>> {
        let is_plain = |node: &Node| {
            [POINTWISE_ALPHA1, POINTWISE_ALPHA2].iter().all(|&alpha| node.0.real(alpha).unwrap_or(1.0) == 1.0)
        };
        self.producer(tensor).filter(|node| node.mode() == Some(mode) && is_plain(node))
    }

    pub fn unary(&self, tensor: Tensor<'_>, mode: i64) -> Option<Tensor<'a>> {
        self.pointwise(tensor, mode)?.optional(POINTWISE_XDESC)
    }

    pub fn binary(&self, tensor: Tensor<'_>, mode: i64) -> Option<[Tensor<'a>; 2]> {
        let node = self.pointwise(tensor, mode)?;
        Some([node.optional(POINTWISE_XDESC)?, node.optional(POINTWISE_BDESC)?])
    }

    /// What `pick` makes of the operands of a commutative operation, in whichever order suits it.
    pub fn either<T>(
        &self,
        tensor: Tensor<'_>,
        mode: i64,
        pick: impl Fn(Tensor<'a>, Tensor<'a>) -> Option<T>,
    ) -> Option<T> {
        let [x, b] = self.binary(tensor, mode)?;
        pick(x, b).or_else(|| pick(b, x))
    }

    pub fn written_by(&self, tensor: Tensor<'_>, kind: Kind) -> Option<Node<'a>> {
        self.producer(tensor).filter(|node| node.kind() == kind)
    }

    /// The input of the reduction by `operator` that writes `tensor`.
    pub fn reduced(&self, tensor: Tensor<'_>, operator: i64) -> Option<Tensor<'a>> {
        self.producer(tensor).filter(|node| node.operator() == Some(operator))?.optional(REDUCTION_XDESC)
    }

    /// The same, if it reduces the last of four axes alone.
    pub fn reduced_by_row(&self, tensor: Tensor<'_>, operator: i64) -> Option<Tensor<'a>> {
        self.reduced(tensor, operator)
            .filter(|x| matches!(x.sizes()[..], [b, h, s, _] if tensor.sizes() == [b, h, s, 1]))
    }

    /// The tensor of which `tensor` is a view with the last two axes exchanged.
    pub fn transposed(&self, tensor: Tensor<'_>) -> Option<Tensor<'a>> {
        let node = self.written_by(tensor, Kind::Reshape).filter(|node| !node.0.flag(RESHAPE_MODE))?;
        let x = node.optional(RESHAPE_XDESC)?;
        let [b, h, rows, columns] = x.sizes()[..] else { return None };
        let is_row_major = |tensor: Tensor| tensor.strides()[2] > tensor.strides()[3];
        // A virtual input's own strides may be those of a bias. Scores are taken as row-major.
        let is_turned = || rows != columns || rows == 1 || is_row_major(tensor) != (x.is_virtual() || is_row_major(x));
        (tensor.sizes() == [b, h, columns, rows] && is_turned()).then_some(x)
    }

    /// The operands of the tree of `mode` operations that writes `root`. It goes through no other tensor in memory.
    pub fn terms(&self, root: Tensor<'a>, mode: i64) -> Result<Vec<Tensor<'a>>> {
        let (mut waiting, mut terms) = (vec![root], Vec::new());
        while let Some(tensor) = waiting.pop() {
            match self.binary(tensor, mode).filter(|_| tensor.is_virtual() || tensor == root) {
                Some(operands) => waiting.extend(operands),
                None => terms.push(tensor),
            }
            require!(NOT_SUPPORTED: terms.len() + waiting.len() <= MOST_TERMS, "{root} has too many terms");
        }
        Ok(terms)
    }

    pub fn factors(&self, root: Tensor<'a>) -> Result<Factors<'a>> {
        let mut factors = Factors::default();
        for term in self.terms(root, mode::MUL)? {
            match self.written_by(term, Kind::Rng).filter(|_| factors.generator.is_none()) {
                Some(generator) => factors.generator = Some(generator),
                None if term.is_by_value() => factors.numbers.push(term),
                None => factors.others.push(term),
            }
        }
        Ok(factors)
    }

    /// Checks that the graph writes nothing to memory but `accounted`.
    pub fn writes_only(&self, accounted: &[Option<Tensor<'a>>]) -> Result {
        let stray = self.outputs().find(|&output| !accounted.contains(&Some(output)));
        stray.map_or(Ok(()), |stray| Err(failure!(NOT_SUPPORTED, "{stray} is an output that Kernite does not give")))
    }
}

/// A part of the pattern that must be there.
pub fn found<T>(part: Option<T>, what: &str) -> Result<T> {
    part.ok_or_else(|| failure!(NOT_SUPPORTED, "it lacks {what}"))
}
