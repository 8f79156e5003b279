//! Building an ONNX graph: its names, its constants, and the forms that a value takes.

use std::collections::HashMap;

use kernite_onnx::Array;
use kernite_onnx::proto::{AttributeProto, GraphProto, NodeProto, TensorProto};

use crate::model::Graph;
use crate::{Result, Weights};

/// How a value's axes are arranged, after that of the batch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Form {
    /// `[channels, height, width]`.
    Image,
    /// `[positions, channels]`.
    Rows,
    /// One axis, in the order of `Image`.
    Flat,
}

pub(super) struct Writer<'a> {
    pub graph: &'a Graph,
    pub weights: &'a Weights,
    pub proto: GraphProto,
    /// What the names of new nodes start with.
    pub layer: &'a str,
    /// For each value, its name in each form that it has so far. The first is how it was made.
    pub values: HashMap<usize, Vec<(Form, String)>>,
}

pub(super) fn int(name: &str, value: usize) -> AttributeProto {
    AttributeProto::from_int(name, value as i64)
}

pub(super) fn ints(name: &str, values: &[usize]) -> AttributeProto {
    AttributeProto::from_ints(name, &values.iter().map(|&value| value as i64).collect::<Vec<_>>())
}

pub(super) fn real(name: &str, value: f64) -> AttributeProto {
    AttributeProto::from_float(name, value as f32)
}

impl Writer<'_> {
    /// Adds a node, and gives the names of its outputs.
    pub fn several<const N: usize>(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: Vec<AttributeProto>,
    ) -> [String; N] {
        let name = format!("/{}/{operator}_{}", self.layer, self.proto.node.len());
        let outputs = std::array::from_fn(|index| format!("{name}:{index}"));
        let node = NodeProto::new(operator, inputs, &outputs.each_ref().map(String::as_str), attributes);
        self.proto.node.push(NodeProto { name, ..node });
        outputs
    }

    pub fn with(&mut self, operator: &str, inputs: &[&str], attributes: Vec<AttributeProto>) -> String {
        let [output] = self.several(operator, inputs, attributes);
        output
    }

    pub fn apply(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.with(operator, inputs, Vec::new())
    }

    /// An operator of `x` and one number.
    pub fn by(&mut self, operator: &str, x: &str, number: f64) -> Result<String> {
        let number = self.number(number)?;
        Ok(self.apply(operator, &[x, &number]))
    }

    pub fn number(&mut self, value: f64) -> Result<String> {
        self.reals(None, &[], &[value as f32])
    }

    pub fn reals(&mut self, name: Option<&str>, sizes: &[usize], values: &[f32]) -> Result<String> {
        Ok(self.constant(name, &Array::from_vec(sizes, values.to_vec())?))
    }

    pub fn integers(&mut self, values: &[usize]) -> Result<String> {
        let array = Array::from_vec(&[values.len()], values.iter().map(|&value| value as i64).collect())?;
        Ok(self.constant(None, &array))
    }

    pub fn constant(&mut self, name: Option<&str>, array: &Array) -> String {
        let name =
            name.map_or_else(|| format!("/{}/constant_{}", self.layer, self.proto.initializer.len()), String::from);
        self.proto.initializer.push(TensorProto::from_array(&name, array));
        name
    }

    /// Keeps the axis of the batch.
    pub fn reshape(&mut self, x: &str, sizes: &[usize]) -> Result<String> {
        let shape = self.integers(&[&[0], sizes].concat())?;
        Ok(self.apply("Reshape", &[x, &shape]))
    }

    pub fn transpose(&mut self, x: &str, order: &[usize]) -> String {
        self.with("Transpose", &[x], vec![ints("perm", order)])
    }

    /// The form that `value` was made in.
    pub fn form(&self, value: usize) -> Form {
        self.values[&value][0].0
    }

    /// The name of `value` in a form, which is made if it is the first to ask.
    pub fn read(&mut self, value: usize, form: Form) -> Result<String> {
        let known = &self.values[&value];
        if let Some((_, name)) = known.iter().find(|(known, _)| *known == form) {
            return Ok(name.clone());
        }
        let ((made, x), [channels, height, width]) = (known[0].clone(), self.graph.shape(value));
        let positions = height * width;
        let name = match (made, form) {
            (Form::Rows, Form::Image) if positions > 1 => {
                let pixels = self.reshape(&x, &[height, width, channels])?;
                self.transpose(&pixels, &[0, 3, 1, 2])
            }
            (_, Form::Image) => self.reshape(&x, &[channels, height, width])?,
            (_, Form::Rows) if positions == 1 => self.reshape(&x, &[1, channels])?,
            (_, Form::Rows) => {
                let image = self.read(value, Form::Image)?;
                let pixels = self.transpose(&image, &[0, 2, 3, 1]);
                self.reshape(&pixels, &[positions, channels])?
            }
            (_, Form::Flat) => {
                let ordered = if positions == 1 { x } else { self.read(value, Form::Image)? };
                self.apply("Flatten", &[&ordered])
            }
        };
        self.values.entry(value).or_default().push((form, name.clone()));
        Ok(name)
    }
}
