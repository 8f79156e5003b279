//! A pointwise step joins the kernel whose result it reads.

use kernite::DType;

use super::flow::Flow;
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
    let is_open = matches!(kernel.role, Role::MatMul | Role::TakesEpilogue) && kernel.epilogue.is_none();
    if !is_open || !flow.is_whole(read) || reader.outputs[0].desc.dtype() != dtype || !others.clone().all(suits) {
        return None;
    }
    let output = written.relocated(read, &reader.outputs[0])?;
    let mut inputs = writer.inputs.clone();
    for other in others {
        inputs.push(written.relocated(read, other)?);
    }
    let (are_results, build) = (Vec::from_iter(reader.inputs.iter().map(|it| it == read)), formula.build.clone());
    let epilogue = Formula::new(Form::Other, move |arguments| {
        let mut others = arguments[1..].iter();
        let each =
            are_results.iter().filter_map(|&is_result| if is_result { arguments.first() } else { others.next() });
        build(&Vec::from_iter(each.cloned()))
    });
    let epilogue = (formula.form != Form::Copy).then_some((writer.inputs.len(), epilogue));
    let operation = Operation::Kernel(Kernel { epilogue, ..kernel.clone() });
    Some((place, Step { operation, inputs, outputs: vec![output], label: writer.label.clone() }))
}
