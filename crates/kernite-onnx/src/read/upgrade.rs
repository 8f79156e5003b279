//! Brings an operator to the form that it has in the newest opset.

use std::ops::RangeInclusive;

use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, error};
use crate::graph::{Attribute, Model, Node};

/// The versions of the default domain whose meanings are known.
pub(super) const OPSETS: RangeInclusive<i64> = 7..=29;

/// A number that was an attribute becomes an f32 constant, whatever the type of the operator's data.
pub(super) fn upgrade(node: &mut Node, model: &mut Model) -> Result<()> {
    let moved: &[(&str, usize)] = match (&*node.operator, node.opset) {
        ("Squeeze" | "Unsqueeze", ..13) => &[("axes", 1)],
        ("Split", ..13) => &[("split", 1)],
        ("Slice", ..10) => &[("starts", 1), ("ends", 2), ("axes", 3)],
        ("Pad", ..11) => &[("pads", 1), ("value", 2)],
        ("Clip", ..11) => &[("min", 1), ("max", 2)],
        ("TopK", ..10) => &[("k", 1)],
        ("Dropout", ..12) => &[("ratio", 1)],
        ("Upsample", ..9) => &[("scales", 1)],
        ("DFT", ..20) => {
            set_default(node, "axis", Attribute::Int(1));
            &[("axis", 2)]
        }
        (operator, ..18) if operator.starts_with("Reduce") => &[("axes", 1)],
        _ => &[],
    };
    for &(name, index) in moved {
        move_to_input(node, model, name, index)?;
    }
    match (&*node.operator, node.opset) {
        ("Upsample", _) | ("Resize", ..11) => upsample_to_resize(node)?,
        // Before opset 13 an unused input of Resize had to be given, as an empty tensor.
        ("Resize", _) => {
            for input in node.inputs.iter_mut().skip(1) {
                input.take_if(|value| model.constants.get(value).is_some_and(|array| array.len() == 0));
            }
        }
        ("Split", ..18) if node.input(1).is_none() => {
            set_default(node, "num_outputs", Attribute::Int(node.outputs.len() as i64));
        }
        ("Scatter", _) => node.operator = "ScatterElements".into(),
        ("RoiAlign", ..16) => set_default(node, "coordinate_transformation_mode", text("output_half_pixel")),
        ("GridSample", _) => rename_mode(node),
        ("HammingWindow", ..29) => {
            set_default(node, "alpha", Attribute::Float(25.0 / 46.0));
            set_default(node, "beta", Attribute::Float(21.0 / 46.0));
        }
        ("BatchNormalization", ..14) if node.has_output(1) => set_default(node, "training_mode", Attribute::Int(1)),
        _ => {}
    }
    Ok(())
}

fn text(text: &str) -> Attribute {
    Attribute::Text(text.into())
}

fn set_default(node: &mut Node, name: &str, value: Attribute) {
    if node.attribute(name).is_none() {
        node.attributes.push((name.into(), value));
    }
}

fn move_to_input(node: &mut Node, model: &mut Model, name: &str, index: usize) -> Result<()> {
    let Some(position) = node.attributes.iter().position(|(known, _)| known == name) else { return Ok(()) };
    let array = match node.attributes.remove(position).1 {
        // An empty list meant the same as none.
        Attribute::Ints(values) if values.is_empty() && name != "pads" => return Ok(()),
        Attribute::Int(value) => Array::list([value]),
        Attribute::Ints(values) => Array::list(values),
        Attribute::Float(value) => Array::scalar(value as f32),
        Attribute::Floats(values) => Array::from_reals(ElementType::F32, &[values.len()], values.into_iter())?,
        _ => return Err(error!("the attribute {name} is not made of numbers")),
    };
    node.inputs.resize(node.inputs.len().max(index + 1), None);
    node.inputs[index] = Some(model.new_constant(array));
    Ok(())
}

/// `bilinear` and `bicubic` lost their prefix.
fn rename_mode(node: &mut Node) {
    for (name, attribute) in &mut node.attributes {
        if let ("mode", Attribute::Text(mode)) = (&**name, attribute) {
            *mode = mode.trim_start_matches("bi").into();
        }
    }
}

fn upsample_to_resize(node: &mut Node) -> Result<()> {
    let scales = node.input(1).ok_or_else(|| error!("it has no scales"))?;
    node.operator = "Resize".into();
    node.inputs = vec![node.input(0), None, Some(scales)];
    rename_mode(node);
    set_default(node, "coordinate_transformation_mode", text("asymmetric"));
    // The old operators round up along an axis that shrinks, and otherwise down.
    set_default(node, "nearest_mode", text("by_scale"));
    Ok(())
}
