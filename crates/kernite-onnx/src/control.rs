//! Operators that run a nested graph.

use std::sync::Arc;

use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Node, axis_among, empty_output_name};
use crate::host::{Arguments, Inputs, entry, stack};

pub(crate) const OPERATORS: [&str; 4] = ["If", "Loop", "Scan", "SequenceMap"];

/// The most times that one `Loop` or `Scan` runs its body.
const MAX_ITERATIONS: usize = 1 << 20;

/// Runs a nested graph on its inputs.
type Run<'a> = dyn FnMut(&Graph, Vec<Value>) -> Result<Vec<Value>> + 'a;

/// The outputs of one of [`OPERATORS`].
pub(crate) fn evaluate(node: &Node, inputs: &Inputs, run: &mut Run) -> Result<Vec<Value>> {
    match &*node.operator {
        "If" => {
            let name = if is_true(inputs.array(0)?)? { "then_branch" } else { "else_branch" };
            run(body(node, name, 0, node.outputs.len())?, Vec::new())
        }
        "Loop" => repeat(node, inputs, run),
        "Scan" if node.opset < 9 => scan_batch(node, inputs, run),
        "Scan" => scan(node, &given(inputs)?, "scan_input_directions", run),
        _ => map(node, inputs, run),
    }
}

fn is_true(condition: &Array) -> Result<bool> {
    let is_one = condition.element_type() == ElementType::Bool && condition.len() == 1;
    ensure!(is_one, "the condition is {condition}; expected one bool");
    Ok(condition.as_bytes()[0] != 0)
}

fn body<'a>(node: &'a Node, name: &str, inputs: usize, outputs: usize) -> Result<&'a Graph> {
    let graph = node.required(name, Node::graph)?;
    let found = (graph.inputs.len(), graph.outputs.len());
    ensure!(
        found == (inputs, outputs),
        "the {name} has {found:?} inputs and outputs; expected {:?}",
        (inputs, outputs)
    );
    Ok(graph)
}

fn given(inputs: &Inputs) -> Result<Vec<Value>> {
    inputs.iter().map(|input| input.clone().ok_or_else(|| error!("an input is left out"))).collect()
}

fn append(lists: &mut [Vec<Array>], values: Vec<Value>) -> Result<()> {
    lists.iter_mut().zip(values).try_for_each(|(list, value)| value.array().map(|array| list.push(array.clone())))
}

/// What the body's output `index` gave over all iterations, along a new axis.
fn stacked(node: &Node, index: usize, parts: &[Array], axis: i64) -> Result<Value> {
    if !parts.is_empty() {
        return Ok(stack(parts, axis)?.into());
    }
    let Some(empty) = node.array(&empty_output_name(index))? else {
        return Ok(Array::from_vec::<f32>(&[0], Vec::new())?.into());
    };
    let mut sizes = empty.sizes().to_vec();
    let axis = axis_among(axis, sizes.len())?;
    sizes[..=axis].rotate_left(1);
    Ok(empty.reshaped(&sizes)?.into())
}

fn repeat(node: &Node, inputs: &Inputs, run: &mut Run) -> Result<Vec<Value>> {
    let mut carried = given(inputs.get(2..).unwrap_or_default())?;
    let count = carried.len();
    let outputs = node.required("body", Node::graph)?.outputs.len().max(1 + count.max(node.outputs.len()));
    let graph = body(node, "body", 2 + count, outputs)?;
    let most = inputs.int(0)?.unwrap_or(i64::MAX);
    let mut goes_on = inputs.optional(1)?.map_or(Ok(true), is_true)?;
    let mut gathered = vec![Vec::new(); outputs - 1 - count];
    let yes = Array::scalar(1u8).converted(ElementType::Bool)?;
    let mut iteration = 0;
    while goes_on && iteration < most {
        ensure!(iteration < MAX_ITERATIONS as i64, "the loop is past the limit of {MAX_ITERATIONS} iterations");
        carried.splice(..0, [Array::scalar(iteration).into(), yes.clone().into()]);
        carried = run(graph, carried)?;
        goes_on = is_true(carried.remove(0).array()?)?;
        append(&mut gathered, carried.split_off(count))?;
        iteration += 1;
    }
    for (index, parts) in gathered.iter().enumerate() {
        carried.push(stacked(node, 1 + count + index, parts, 0)?);
    }
    Ok(carried)
}

/// The number of a `Scan`'s inputs that are states.
fn state_count(node: &Node, inputs: usize) -> Result<usize> {
    let scanned = node.required("num_scan_inputs", Node::int)?;
    ensure!((1..=inputs as i64).contains(&scanned), "num_scan_inputs is {scanned}, but there are {inputs} inputs");
    Ok(inputs - scanned as usize)
}

fn scan(node: &Node, inputs: &[Value], directions: &str, run: &mut Run) -> Result<Vec<Value>> {
    let count = state_count(node, inputs.len())?;
    let graph = body(node, "body", inputs.len(), node.outputs.len().max(count))?;
    let setting = |name: &str, index: usize| -> Result<i64> {
        Ok(node.ints(name)?.and_then(|values| values.get(index).copied()).unwrap_or(0))
    };
    let mut scanned = Vec::new();
    for (index, input) in inputs[count..].iter().enumerate() {
        let array = input.array()?;
        let axis = axis_among(setting("scan_input_axes", index)?, array.sizes().len())?;
        scanned.push((array, axis, setting(directions, index)? != 0));
    }
    let lengths = Vec::from_iter(scanned.iter().map(|&(array, axis, _)| array.sizes()[axis]));
    let length = lengths[0];
    ensure!(lengths.iter().all(|&other| other == length), "the scanned inputs have different lengths: {lengths:?}");
    ensure!(length <= MAX_ITERATIONS, "the scan is past the limit of {MAX_ITERATIONS} iterations");
    let mut states = inputs[..count].to_vec();
    let mut gathered = vec![Vec::new(); graph.outputs.len() - count];
    for step in 0..length {
        for &(array, axis, is_backward) in &scanned {
            states.push(entry(array, axis, if is_backward { length - 1 - step } else { step })?.into());
        }
        states = run(graph, states)?;
        append(&mut gathered, states.split_off(count))?;
    }
    for (index, mut parts) in gathered.into_iter().enumerate() {
        if setting("scan_output_directions", index)? != 0 {
            parts.reverse();
        }
        states.push(stacked(node, count + index, &parts, setting("scan_output_axes", index)?)?);
    }
    Ok(states)
}

/// In opset 8 every input and output has a batch axis in front.
fn scan_batch(node: &Node, inputs: &Inputs, run: &mut Run) -> Result<Vec<Value>> {
    ensure!(Unsupported: inputs.optional(0)?.is_none(), "sequence_lens is not supported");
    let arrays = (1..inputs.len()).map(|index| inputs.array(index)).collect::<Result<Vec<_>>>()?;
    let batch = arrays.first().and_then(|array| array.sizes().first().copied()).unwrap_or(0);
    let agree = arrays.iter().all(|array| array.sizes().first() == Some(&batch));
    ensure!(agree && (1..=MAX_ITERATIONS).contains(&batch), "the inputs {arrays:?} do not share a batch axis");
    let mut gathered = vec![Vec::new(); node.outputs.len()];
    for sample in 0..batch {
        let own = arrays.iter().map(|array| Ok(entry(array, 0, sample)?.into())).collect::<Result<Vec<_>>>()?;
        append(&mut gathered, scan(node, &own, "directions", run)?)?;
    }
    gathered.iter().map(|parts| Ok(stack(parts, 0)?.into())).collect()
}

fn map(node: &Node, inputs: &Inputs, run: &mut Run) -> Result<Vec<Value>> {
    let (length, inputs) = (inputs.sequence(0)?.len(), given(inputs)?);
    let graph = body(node, "body", inputs.len(), node.outputs.len())?;
    let mut gathered = vec![Vec::new(); node.outputs.len()];
    for index in 0..length {
        let own = inputs.iter().map(|input| match input {
            Value::Sequence(arrays) if arrays.len() == length => Ok(arrays[index].clone().into()),
            Value::Sequence(arrays) => Err(error!("the sequences have {length} and {} entries", arrays.len())),
            other => Ok(other.clone()),
        });
        append(&mut gathered, run(graph, own.collect::<Result<_>>()?)?)?;
    }
    Ok(gathered.into_iter().map(|arrays| Value::Sequence(Arc::new(arrays))).collect())
}
