//! Chains of pointwise steps become one.

use kernite::DType;

use super::flow::Flow;
use crate::region::Region;
use crate::step::{Form, Formula, Operation, Step};

/// Building a formula calls each of its parts, and checks the whole again for each that is added.
const MAX_PARTS: usize = 24;

/// Where `regions` has `region`, which is added if it is new.
pub(super) fn place_among(regions: &mut Vec<Region>, region: Region) -> usize {
    regions.iter().position(|known| *known == region).unwrap_or_else(|| {
        regions.push(region);
        regions.len() - 1
    })
}

/// `outer`, with `inner` in place of each argument that has no place. The others say where their arguments now are.
pub(super) fn composed(outer: (&Formula, Vec<Option<usize>>), inner: (&Formula, Vec<usize>)) -> Option<Formula> {
    let form = if (outer.0.form, inner.0.form) == (Form::Copy, Form::Copy) { Form::Copy } else { Form::Other };
    let parts = Some(outer.0.parts + inner.0.parts).filter(|&parts| parts <= MAX_PARTS)?;
    let ((outer, sources), (inner, places)) = ((outer.0.build.clone(), outer.1), (inner.0.build.clone(), inner.1));
    let whole = Formula::new(form, move |arguments| {
        let value = inner(&Vec::from_iter(places.iter().map(|&place| arguments[place].clone())));
        outer(&Vec::from_iter(sources.iter().map(|source| source.map_or(&value, |place| &arguments[place]).clone())))
    });
    Some(Formula { parts, ..whole })
}

/// Has the pointwise step at `place` compute one of its own inputs.
pub(super) fn merge(flow: &mut Flow<'_>, place: usize) -> Option<()> {
    let reader = flow.step(place)?;
    reader.formula()?;
    let (writer, merged) = reader.inputs.iter().find_map(|read| merged(flow, reader, read))?;
    flow.take(writer);
    flow.put(place, merged);
    Some(())
}

fn merged(flow: &Flow<'_>, reader: &Step, read: &Region) -> Option<(usize, Step)> {
    let (place, writer) = flow.private_writer(read)?;
    let (outer, inner, written) = (reader.formula()?, writer.formula()?, writer.outputs[0]);
    let is_read_once = reader.inputs.iter().all(|other| other.buffer != read.buffer || other == read);
    // One f64 operand makes all of a formula f64, and an epilogue may have none that its kernel lacks.
    let is_wide = |region: &Region| region.desc.dtype() == DType::F64;
    if !is_read_once || read.is_broadcast() || (is_wide(read) && !is_wide(&reader.outputs[0])) {
        return None;
    }
    let mut inputs = Vec::new();
    let own = writer.inputs.iter().map(|input| Some(place_among(&mut inputs, read.relocated(&written, input)?)));
    let own = own.collect::<Option<_>>()?;
    let sources = reader.inputs.iter().map(|input| (input != read).then(|| place_among(&mut inputs, *input))).collect();
    let formula = composed((outer, sources), (inner, own))?;
    formula.pointwise(&inputs, &reader.outputs[0]).ok()?;
    let label = if outer.form == Form::Copy { &writer.label } else { &reader.label }.clone();
    Some((place, Step { operation: Operation::Pointwise(formula), inputs, outputs: reader.outputs.clone(), label }))
}
