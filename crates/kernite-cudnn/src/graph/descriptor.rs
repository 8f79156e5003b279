//! A descriptor as plain data: a kind, and the values of its attributes.

use std::any::Any;
use std::sync::Arc;

use kernite::Device;

use super::attribute::{Attribute, Count, Holds};
use super::kind::Kind;
use crate::status::{Result, failure, require};

#[derive(Clone)]
pub enum Value {
    /// Integers, enums and flags, or the bits of an f64.
    Numbers(Vec<i64>),
    /// These are finalised, so they never change, and outlive the caller's own.
    Links(Vec<Arc<Descriptor>>),
    Text(Vec<u8>),
    /// All that is kept of a handle, which the caller may destroy.
    Device(Device),
}

impl Value {
    pub fn len(&self) -> usize {
        match self {
            Self::Numbers(numbers) => numbers.len(),
            Self::Links(links) => links.len(),
            Self::Text(text) => text.len(),
            Self::Device(_) => 1,
        }
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Numbers(vec![number])
    }
}

impl From<&Arc<Descriptor>> for Value {
    fn from(link: &Arc<Descriptor>) -> Self {
        Self::Links(vec![link.clone()])
    }
}

#[derive(Clone)]
pub struct Descriptor {
    pub kind: Kind,
    values: Vec<(Attribute, Value)>,
    /// What finalising worked out: a graph's engines, or a plan's kernels.
    outcome: Option<Arc<dyn Any + Send + Sync>>,
}

impl Descriptor {
    pub fn new(kind: Kind) -> Self {
        Self { kind, values: Vec::new(), outcome: None }
    }

    /// Takes a value from the caller, or from a stored plan.
    pub fn set(&mut self, attribute: Attribute, value: Value) -> Result {
        attribute.counted(value.len() as i64)?;
        let all_are = |links: &[Arc<Self>], expected: &str, fits: &dyn Fn(Kind) -> bool| {
            let stranger = links.iter().find(|link| !fits(link.kind)).map(|link| link.kind);
            stranger.map_or(Ok(()), |kind| {
                Err(failure!(BAD_PARAM, "{attribute} is given a {kind:?} descriptor; expected {expected}"))
            })
        };
        match (attribute.holds(), &value) {
            (Holds::Enum(_, count), Value::Numbers(numbers)) => {
                let number = numbers[0];
                require!((0..count).contains(&number), "{attribute} is {number}; expected 0 to {}", count - 1);
            }
            (Holds::Link(kind), Value::Links(links)) => all_are(links, &format!("{kind:?}"), &|own| own == kind)?,
            (Holds::Operation, Value::Links(links)) => all_are(links, "an operation", &Kind::is_operation)?,
            (Holds::Input | Holds::Output | Holds::Seed, Value::Links(links)) => {
                all_are(links, "Tensor", &|own| own == Kind::Tensor)?
            }
            (Holds::Int64 | Holds::Int32 | Holds::Boolean | Holds::Real | Holds::Pointer, Value::Numbers(_))
            | (Holds::Seed, Value::Numbers(_))
            | (Holds::Text, Value::Text(_))
            | (Holds::Handle, Value::Device(_)) => {}
            _ => return Err(failure!(BAD_PARAM, "{attribute} is given the wrong type of value")),
        }
        self.put(attribute, value);
        Ok(())
    }

    /// Takes a value of the library's own.
    pub fn put(&mut self, attribute: Attribute, value: impl Into<Value>) {
        self.values.retain(|(known, _)| *known != attribute);
        self.values.push((attribute, value.into()));
    }

    pub fn check_complete(&self) -> Result {
        let mut needed = Attribute::ALL.iter().filter(
            |attribute| matches!(attribute.entry(), (kind, _, Count::One | Count::Several(_)) if kind == self.kind),
        );
        match needed.find(|&&attribute| self.value(attribute).is_none()) {
            Some(missing) => Err(failure!(BAD_PARAM, "{missing} has not been set")),
            None => Ok(()),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = (Attribute, &Value)> {
        self.values.iter().map(|(attribute, value)| (*attribute, value))
    }

    pub fn value(&self, attribute: Attribute) -> Option<&Value> {
        self.values().find(|&(known, _)| known == attribute).map(|(_, value)| value)
    }

    pub fn numbers(&self, attribute: Attribute) -> &[i64] {
        if let Some(Value::Numbers(numbers)) = self.value(attribute) { numbers } else { &[] }
    }

    pub fn number(&self, attribute: Attribute) -> Option<i64> {
        self.numbers(attribute).first().copied()
    }

    pub fn flag(&self, attribute: Attribute) -> bool {
        self.number(attribute).is_some_and(|number| number != 0)
    }

    pub fn real(&self, attribute: Attribute) -> Option<f64> {
        self.number(attribute).map(|bits| f64::from_bits(bits as u64))
    }

    pub fn links(&self, attribute: Attribute) -> &[Arc<Self>] {
        if let Some(Value::Links(links)) = self.value(attribute) { links } else { &[] }
    }

    pub fn link(&self, attribute: Attribute) -> Result<&Arc<Self>> {
        self.links(attribute).first().ok_or_else(|| failure!(BAD_PARAM, "{attribute} has not been set"))
    }

    pub fn device(&self, attribute: Attribute) -> Option<&Device> {
        if let Some(Value::Device(device)) = self.value(attribute) { Some(device) } else { None }
    }

    pub fn conclude(&mut self, outcome: impl Any + Send + Sync) {
        self.outcome = Some(Arc::new(outcome));
    }

    #[inline]
    pub fn outcome<T: Any>(&self) -> Option<&T> {
        self.outcome.as_deref()?.downcast_ref()
    }
}
