//! A pointwise step joins the kernel whose result it reads.

use kernite::DType;

use super::flow::Flow;
use super::formulas::{composed, place_among};
use crate::region::Region;
use crate::step::{Form, Formula, Kernel, Operation, Role, Step};

/// The kernel moves to the pointwise step's place, where all its other inputs are ready.
pub(super) fn attach(flow: &mut Flow<'_>, place: usize) -> Option<()> {
    let reader = flow.step(place)?;
    reader.formula()?;
    let each = reader.inputs.iter().filter_map(|read| attached(flow, reader, read));
    let (writer, fused) = each.max_by_key(|(writer, _)| *writer)?;
    flow.take(writer);
    flow.put(place, fused);
    Some(())
}

fn attached(flow: &Flow<'_>, reader: &Step, read: &Region) -> Option<(usize, Step)> {
    let (place, writer) = flow.private_writer(read)?;
    let (kernel, formula, written) = (writer.kernel()?, reader.formula()?, writer.outputs[0]);
    let (dtype, others) = (written.desc.dtype(), reader.inputs.iter().filter(|other| *other != read));
    let suits =
        |other: &Region| other.buffer != read.buffer && (other.desc.dtype() != DType::F64 || dtype == DType::F64);
    let is_copy = formula.form == Form::Copy;
    let is_open = matches!(kernel.role, Role::MatMul | Role::Conv | Role::Norm);
    if !is_open || !flow.is_whole(read) || reader.outputs[0].desc.dtype() != dtype || !others.clone().all(suits) {
        return None;
    }
    // The arguments of an epilogue are the result and then the inputs after the kernel's own.
    let (own, earlier) = kernel.epilogue.clone().unwrap_or_else(|| (writer.inputs.len(), Formula::copy()));
    let mut arguments = [&[written], &writer.inputs[own..]].concat();
    let (places, mut sources) = (Vec::from_iter(0..arguments.len()), Vec::new());
    for input in &reader.inputs {
        sources.push(if input == read {
            None
        } else {
            Some(place_among(&mut arguments, written.relocated(read, input)?))
        });
    }
    let (output, whole) =
        (written.relocated(read, &reader.outputs[0])?, composed((formula, sources), (&earlier, places))?);
    if kernel.epilogue.is_some() && !is_copy {
        whole.pointwise(&arguments, &output).ok()?;
    }
    let epilogue = if is_copy { kernel.epilogue.clone() } else { Some((own, whole)) };
    let (operation, inputs) =
        (Operation::Kernel(Kernel { epilogue, ..kernel.clone() }), [&writer.inputs[..own], &arguments[1..]].concat());
    Some((place, Step { operation, inputs, outputs: vec![output], label: writer.label.clone() }))
}
