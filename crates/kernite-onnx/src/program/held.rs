//! A value between two programs.

use std::sync::Arc;

use kernite::{Stream, Tensor};

use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::Result;
use crate::memory;
use crate::runtime::Runtime;

#[derive(Clone)]
pub(crate) enum Held {
    Host(Value),
    /// Row-major, on a GPU.
    Device(ElementType, Arc<Tensor>),
}

impl Held {
    /// The type and the sizes, if it is a tensor.
    pub fn shape(&self) -> Option<(ElementType, &[usize])> {
        match self {
            Self::Host(Value::Array(array)) => Some((array.element_type(), array.sizes())),
            Self::Host(Value::Sequence(_) | Value::Nothing) => None,
            Self::Device(element, tensor) => Some((*element, tensor.desc().sizes())),
        }
    }

    pub fn host_array(&self) -> Option<&Array> {
        match self {
            Self::Host(Value::Array(array)) => Some(array),
            _ => None,
        }
    }

    pub fn into_value(self, stream: &Stream) -> Result<Value> {
        match self {
            Self::Host(value) => Ok(value),
            Self::Device(element, tensor) => memory::download(tensor.view(), element, stream).map(Value::Array),
        }
    }

    /// A tensor that nothing else shares.
    pub fn into_tensor(self, runtime: &Runtime, stream: &Stream) -> Result<(ElementType, Tensor)> {
        match self {
            Self::Host(value) => {
                let (array, element) = (value.array()?, value.array()?.element_type());
                Ok((element, memory::upload(array, element.stored(), &runtime.device, stream)?))
            }
            Self::Device(element, tensor) => {
                let copy =
                    |shared: Arc<Tensor>| memory::duplicate(shared.view(), (&runtime.device, &runtime.plans), stream);
                Ok((element, Arc::try_unwrap(tensor).or_else(copy)?))
            }
        }
    }
}

impl From<Array> for Held {
    fn from(array: Array) -> Self {
        Self::Host(Value::Array(array))
    }
}
