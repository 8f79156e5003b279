//! Finalised tensors and operations, read as a graph of data flow.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use kernite::{DType, TensorDesc};

use super::attribute::Attribute::{self, *};
use super::attribute::Holds;
use super::descriptor::Descriptor;
use super::kind::Kind;
use crate::shape;
use crate::status::{Result, failure, require};

const BOOLEAN: i64 = 11;
const BYTE_BOOLEAN: i64 = 22;

/// Two are equal if their ids are.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(pub &'a Descriptor);

impl<'a> Tensor<'a> {
    /// What finalising asks, and the other methods rely on.
    pub fn check(self) -> Result {
        let (sizes, strides) = (self.0.numbers(TENSOR_DIMENSIONS), self.0.numbers(TENSOR_STRIDES));
        require!(sizes.len() == strides.len(), "{self} has sizes {sizes:?}, but strides {strides:?}");
        require!(sizes.iter().all(|&size| size >= 0), "{self} has sizes {sizes:?}; expected 0 or more");
        let is_forwards = sizes.iter().zip(strides).all(|(&size, &stride)| stride >= 0 || size <= 1);
        require!(is_forwards, "{self} has strides {strides:?}; expected 0 or more");
        require!(!(self.is_virtual() && self.is_by_value()), "{self} is both virtual and passed by value");
        require!(self.multiplier() > 0, "the ragged offset multiplier of {self} is {}", self.multiplier());
        let is_deep = self.offsets().and_then(Self::offsets).is_some();
        require!(NOT_SUPPORTED: !is_deep, "the ragged offsets of {self} are ragged themselves");
        Ok(())
    }

    pub fn id(self) -> i64 {
        self.0.number(TENSOR_UNIQUE_ID).unwrap_or(0)
    }

    pub fn sizes(self) -> Vec<usize> {
        self.0.numbers(TENSOR_DIMENSIONS).iter().map(|&size| size as usize).collect()
    }

    /// Those of a virtual tensor mean little, since clients copy them from any operand.
    pub fn strides(self) -> Vec<usize> {
        self.0.numbers(TENSOR_STRIDES).iter().map(|&stride| stride.max(0) as usize).collect()
    }

    pub fn is_virtual(self) -> bool {
        self.0.flag(TENSOR_IS_VIRTUAL)
    }

    pub fn is_by_value(self) -> bool {
        self.0.flag(TENSOR_IS_BY_VALUE) || self.0.value(TENSOR_CONSTANT_VALUE).is_some()
    }

    pub fn offsets(self) -> Option<Self> {
        self.0.links(TENSOR_RAGGED_OFFSET_DESC).first().map(|offsets| Self(offsets))
    }

    pub fn multiplier(self) -> i64 {
        self.0.number(TENSOR_RAGGED_OFFSET_MULTIPLIER).unwrap_or(1)
    }

    pub fn dtype(self) -> Result<DType> {
        match self.0.number(TENSOR_DATA_TYPE).unwrap_or(0) {
            BYTE_BOOLEAN => Ok(DType::U8),
            // In memory these take a bit each.
            BOOLEAN if self.is_virtual() => Ok(DType::U8),
            code => shape::dtype(&format!("the data type of {self}"), code as i32),
        }
    }

    /// The type of a tensor in the device's memory, whose elements lie where its strides say.
    pub fn stored_type(self) -> Result<DType> {
        require!(NOT_SUPPORTED: !self.is_virtual(), "{self} is virtual; expected it in memory");
        require!(NOT_SUPPORTED: !self.is_by_value(), "{self} is passed by value; expected it in memory");
        let is_vectorised = self.0.number(TENSOR_VECTOR_COUNT).is_some_and(|count| count != 1);
        require!(NOT_SUPPORTED: !is_vectorised, "{self} is vectorised");
        require!(NOT_SUPPORTED: !self.0.flag(TENSOR_REORDERING_MODE), "{self} is reordered");
        self.dtype()
    }

    pub fn desc(self) -> Result<TensorDesc> {
        require!(NOT_SUPPORTED: self.offsets().is_none(), "{self} is ragged, but is no operand of attention");
        Ok(TensorDesc::strided(self.stored_type()?, &self.sizes(), &self.strides())?)
    }
}

impl PartialEq for Tensor<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl fmt::Display for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {}", self.id())
    }
}

/// An operation.
#[derive(Clone, Copy)]
pub struct Node<'a>(pub &'a Descriptor);

impl<'a> Node<'a> {
    pub fn kind(self) -> Kind {
        self.0.kind
    }

    pub fn optional(self, attribute: Attribute) -> Option<Tensor<'a>> {
        self.0.links(attribute).first().map(|tensor| Tensor(tensor))
    }

    pub fn tensor(self, attribute: Attribute) -> Result<Tensor<'a>> {
        self.0.link(attribute).map(|tensor| Tensor(tensor))
    }

    pub fn inputs(self) -> impl Iterator<Item = Tensor<'a>> {
        self.tensors(&[Holds::Input, Holds::Seed])
    }

    pub fn outputs(self) -> impl Iterator<Item = Tensor<'a>> {
        self.tensors(&[Holds::Output])
    }

    fn tensors(self, roles: &'static [Holds]) -> impl Iterator<Item = Tensor<'a>> {
        let attributes = self.0.values().map(|(attribute, _)| attribute);
        attributes.filter(|attribute| roles.contains(&attribute.holds())).filter_map(move |one| self.optional(one))
    }

    /// The mode, if it is pointwise.
    pub fn mode(self) -> Option<i64> {
        self.0.links(POINTWISE_PW_DESCRIPTOR).first()?.number(POINTWISE_MODE)
    }

    /// The operator, if it is a reduction.
    pub fn operator(self) -> Option<i64> {
        self.0.links(REDUCTION_DESC).first()?.number(REDUCTION_OPERATOR)
    }
}

pub struct Flow<'a> {
    /// Each comes after those whose outputs it reads.
    pub nodes: Vec<Node<'a>>,
    producers: HashMap<i64, Node<'a>>,
}

impl<'a> Flow<'a> {
    pub fn new(operations: &'a [Arc<Descriptor>]) -> Result<Self> {
        let mut waiting = Vec::from_iter(operations.iter().map(|operation| Node(operation)));
        let (mut producers, mut known) = (HashMap::new(), HashMap::new());
        for &node in &waiting {
            for tensor in node.inputs().chain(node.outputs()) {
                let first: Tensor = *known.entry(tensor.id()).or_insert(tensor);
                let agrees = |attribute| first.0.numbers(attribute) == tensor.0.numbers(attribute);
                let is_same = agrees(TENSOR_DIMENSIONS) && first.is_virtual() == tensor.is_virtual();
                require!(is_same, "two different tensors have the id {}", tensor.id());
            }
            for output in node.outputs() {
                require!(!output.is_by_value(), "{output} is an output, but is passed by value");
                require!(producers.insert(output.id(), node).is_none(), "{output} is written twice");
            }
        }
        let (mut nodes, mut unwritten) = (Vec::new(), producers.clone());
        while !waiting.is_empty() {
            let is_ready = |node: &Node| node.inputs().all(|input| !unwritten.contains_key(&input.id()));
            let next = waiting.iter().position(is_ready).ok_or_else(|| failure!(BAD_PARAM, "the graph has a cycle"))?;
            waiting[next].outputs().for_each(|output| _ = unwritten.remove(&output.id()));
            nodes.push(waiting.remove(next));
        }
        Ok(Self { nodes, producers })
    }

    pub fn producer(&self, tensor: Tensor<'_>) -> Option<Node<'a>> {
        self.producers.get(&tensor.id()).copied()
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = Node<'a>> {
        self.nodes.iter().copied().filter(move |node| node.kind() == kind)
    }

    /// The tensors that it writes to memory.
    pub fn outputs(&self) -> impl Iterator<Item = Tensor<'a>> {
        self.nodes.iter().flat_map(|node| node.outputs()).filter(|output| !output.is_virtual())
    }
}
