//! Checked access to an operator's inputs and attributes.

use std::sync::Arc;

use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::Node;

/// One for each of a node's inputs. One that is left out is `None`.
pub(crate) type Inputs = [Option<Value>];

pub(crate) trait Arguments {
    fn value(&self, index: usize) -> Option<&Value>;

    fn optional(&self, index: usize) -> Result<Option<&Array>> {
        self.value(index).map(Value::array).transpose()
    }

    fn array(&self, index: usize) -> Result<&Array> {
        self.optional(index)?.ok_or_else(|| error!("input {index} is missing"))
    }

    /// A tensor of floating-point numbers.
    fn floats(&self, index: usize) -> Result<&Array> {
        let array = self.array(index)?;
        ensure!(array.element_type().is_float(), "input {index} is {array}; expected floating-point numbers");
        Ok(array)
    }

    fn sequence(&self, index: usize) -> Result<&Arc<Vec<Array>>> {
        match self.value(index) {
            Some(Value::Sequence(arrays)) => Ok(arrays),
            _ => Err(error!("input {index} is not a sequence")),
        }
    }

    fn ints(&self, index: usize) -> Result<Option<Vec<i64>>> {
        self.optional(index)?.map(Array::ints).transpose()
    }

    /// An input that holds one value, whatever its axes.
    fn single(&self, index: usize) -> Result<Option<&Array>> {
        match self.optional(index)? {
            Some(array) if array.len() != 1 => Err(error!("input {index} is {array}; expected one value")),
            found => Ok(found),
        }
    }

    fn int(&self, index: usize) -> Result<Option<i64>> {
        self.single(index)?.map(|array| Ok(array.ints()?[0])).transpose()
    }

    fn real(&self, index: usize) -> Result<Option<f64>> {
        Ok(self.single(index)?.map(|array| array.reals()[0]))
    }

    /// What a getter gives, which must be there: `inputs.required(1, Arguments::int)`.
    fn required<T>(&self, index: usize, get: fn(&Self, usize) -> Result<Option<T>>) -> Result<T> {
        get(self, index)?.ok_or_else(|| error!("input {index} is missing"))
    }

    /// The values of an optional input, which must have these sizes.
    fn sized(&self, index: usize, sizes: &[usize]) -> Result<Option<Vec<f64>>> {
        let Some(array) = self.optional(index)? else { return Ok(None) };
        ensure!(array.sizes() == sizes, "input {index} is {array}; expected sizes {sizes:?}");
        Ok(Some(array.reals()))
    }
}

impl Arguments for Inputs {
    fn value(&self, index: usize) -> Option<&Value> {
        self.get(index)?.as_ref()
    }
}

/// The outputs of an operator that has one.
pub(super) fn one(array: Result<Array>) -> Result<Vec<Value>> {
    Ok(vec![array?.into()])
}

/// The sizes of an array that must have `N` axes.
pub(super) fn sizes_of<const N: usize>(name: &str, array: &Array) -> Result<[usize; N]> {
    array.sizes().try_into().map_err(|_| error!("{name} is {array}; expected {N} axes"))
}

/// A count that must be at least one. None larger than a tensor's limit has any use.
pub(super) fn positive(name: &str, value: i64) -> Result<usize> {
    ensure!((1..=u32::MAX.into()).contains(&value), "{name} is {value}; expected 1 to {}", u32::MAX);
    Ok(value as usize)
}

/// The element type that an attribute names.
pub(super) fn type_named(node: &Node, name: &str, default: ElementType) -> Result<ElementType> {
    node.int(name)?.map_or(Ok(default), ElementType::from_code)
}

/// A text attribute that must be one of `known`, the first of which is the default.
pub(super) fn choice(node: &Node, name: &str, known: &[&'static str]) -> Result<&'static str> {
    let text = node.text(name)?.unwrap_or(known[0]);
    known
        .iter()
        .copied()
        .find(|&known| known == text)
        .ok_or_else(|| error!("{name} is {text:?}; expected one of {known:?}"))
}
