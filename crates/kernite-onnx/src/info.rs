//! What a model says of itself.

use std::collections::BTreeMap;
use std::fmt;

use crate::element::ElementType;

/// An input or an output, as the model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name.
    pub name: String,
    /// Its type. Only an output may have none.
    pub element_type: Option<ElementType>,
    /// Its axes, unless even their number is left open.
    pub shape: Option<Vec<Dimension>>,
}

/// The size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// This and no other.
    Fixed(usize),
    /// Any, under a name such as `batch`, which may be empty.
    Free(String),
}

/// A model's notes on itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The program that wrote it.
    pub producer: String,
    /// The name of its main graph.
    pub graph_name: String,
    /// Its own description.
    pub description: String,
    /// Its own version.
    pub version: i64,
    /// The version of the default domain that it uses.
    pub opset: i64,
    /// Its `metadata_props`.
    pub properties: BTreeMap<String, String>,
}

/// Such as `x: float32[batch, 3, 224, 224]`.
impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.element_type.map_or("any type", ElementType::name))?;
        let Some(shape) = &self.shape else { return f.write_str(" of any shape") };
        write!(f, "[{}]", Vec::from_iter(shape.iter().map(Dimension::to_string)).join(", "))
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Free(name) if name.is_empty() => f.write_str("?"),
            Self::Free(name) => f.write_str(name),
        }
    }
}
