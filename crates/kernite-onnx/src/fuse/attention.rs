//! A product, a softmax and a second product become fused attention.

use kernite::op::{Attention, Expression};
use kernite::{DType, TensorDesc};

use super::flow::Flow;
use super::formulas::{composed, place_among};
use crate::region::{Region, row_major};
use crate::step::{Form, Formula, Kernel, Operation, Role, Step};

/// The most pointwise steps between the first product and the softmax.
const MAX_LINKS: usize = 6;

/// Scores as `scale` times a product, plus what their formula gives where that product is 0.
struct Scores {
    /// The product's place, and those of the steps after it.
    places: Vec<usize>,
    scale: f64,
    /// Its inputs have the sizes of the scores.
    bias: Option<(Formula, Vec<Region>)>,
}

pub(super) fn fuse(flow: &mut Flow<'_>, place: usize) -> Option<()> {
    let softmax = flow.step(place).filter(|step| has_role(step, Role::Softmax))?;
    let (scores, sizes) = (scores(flow, &softmax.inputs[0], MAX_LINKS)?, softmax.inputs[0].sizes().to_vec());
    let (batch, [queries, keys]) = sizes.split_last_chunk().map(|(batch, matrix)| (batch, *matrix))?;
    let (mut places, mut weights) = ([&scores.places[..], &[place]].concat(), softmax.outputs[0]);
    let second = loop {
        let (next, reader) = flow.only_reader(&weights)?;
        places.push(next);
        let read = reader.inputs[0];
        let is_in_order = weights.desc.is_contiguous() && read.desc.is_contiguous() && flow.is_whole(&read);
        if !is_in_order || read.buffer != weights.buffer {
            return None;
        }
        match reader.formula().map(|formula| formula.form) {
            Some(Form::Copy | Form::ZeroForNan) => weights = reader.outputs[0],
            None if has_role(reader, Role::MatMul) && read.sizes().ends_with(&[queries, keys]) => break reader,
            _ => return None,
        }
    };
    let first = flow.step(scores.places[0])?;
    let (mut scale, heads) = (scores.scale, batch.iter().skip(1).product::<usize>());
    let outer = if batch.len() > 1 { [batch[0], heads] } else { [1, batch.iter().product()] };
    // Each operand, stretched over its product's batch, as `[batch, heads, rows, columns]`.
    let as_heads = |region: Region, of: &Step| {
        let (all, own) = (of.outputs[0].sizes(), region.sizes());
        let (batch, matrix) = (&all[..all.len() - 2], &own[own.len() - 2..]);
        let desc = region.desc.broadcast_to(&[batch, matrix].concat()).ok()?;
        Some(Region { desc: desc.reshape(&[&outer, matrix].concat()).ok()?, ..region })
    };
    let mut unscaled = |region: Region| {
        let plain = before_scale(flow, &region).and_then(|(plain, factor)| Some((as_heads(plain, first)?, factor)));
        scale *= plain.map_or(1.0, |(_, factor)| factor);
        plain.map(|(plain, _)| plain).or_else(|| as_heads(region, first))
    };
    let (q, k) = (unscaled(first.inputs[0])?, unscaled(first.inputs[1])?);
    let k = Region { desc: k.desc.permute(&[0, 1, 3, 2]).ok()?, ..k };
    let (v, out) = (as_heads(second.inputs[1], second)?, as_heads(second.outputs[0], second)?);
    Attention::new().forward(&q.desc, &k.desc, &v.desc).ok()?.with_output(&out.desc).ok()?;
    if v.buffer == weights.buffer {
        return None;
    }

    let (label, mut inputs, mut bias_step) = (softmax.label.clone(), vec![q, k, v], None);
    let label = std::sync::Arc::new(crate::step::Label { operator: "Attention".into(), name: label.name.clone() });
    if let Some((formula, terms)) = scores.bias {
        let terms = unrepeated(&terms, &sizes)?;
        let bias = match (formula.form, &terms[..]) {
            (Form::Copy, &[only]) => only,
            _ => {
                let dtype = if q.desc.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                let bias = flow.fresh(row_major(dtype, terms.first().map_or(&[], Region::sizes)).ok()?);
                formula.pointwise(&terms, &bias).ok()?;
                let (operation, label) = (Operation::Pointwise(formula), label.clone());
                bias_step = Some(Step { operation, inputs: terms, outputs: vec![bias], label });
                bias
            }
        };
        let desc = bias.desc.broadcast_to(&sizes).ok()?.reshape(&[outer[0], outer[1], queries, keys]).ok()?;
        inputs.push(Region { desc, ..bias });
    }
    let kernel = Kernel::new(Role::Other, |it| {
        let attention = it.inputs.get(3).into_iter().fold(Attention::new(), Attention::bias);
        it.plan(attention.forward(&it.inputs[0], &it.inputs[1], &it.inputs[2])?.with_output(&it.outputs[0])?)
    });
    let operation = Operation::Kernel(Kernel { scalars: vec![scale], ..kernel });
    places.iter().for_each(|&place| drop(flow.take(place)));
    bias_step.into_iter().for_each(|step| flow.put(place, step));
    flow.put(*places.last()?, Step { operation, inputs, outputs: vec![out], label });
    Some(())
}

fn has_role(step: &Step, role: Role) -> bool {
    step.kernel().is_some_and(|kernel| kernel.role == role)
}

/// How the elements of `read` come from a product, through at most `links` steps that no one else reads.
fn scores(flow: &Flow<'_>, read: &Region, links: usize) -> Option<Scores> {
    let (place, writer) = flow.private_writer(read).filter(|_| flow.is_whole(read) && read.desc.rank() >= 2)?;
    let written = writer.outputs[0];
    let Some(formula) = writer.formula().filter(|_| links > 0) else {
        let is_product = has_role(writer, Role::MatMul) && written.desc.is_contiguous() && read.desc.is_contiguous();
        let has_rows = written.sizes().ends_with(&read.sizes()[read.desc.rank() - 2..]);
        return (is_product && has_rows).then(|| Scores { places: vec![place], scale: 1.0, bias: None });
    };
    let inputs: Vec<_> = writer.inputs.iter().map(|input| read.relocated(&written, input)).collect::<Option<_>>()?;
    let (candidates, factor) = match (formula.form, inputs.len()) {
        (Form::Copy | Form::Sum, count @ 1..) => (0..count, 1.0),
        (Form::Scale(factor), 1) => (0..1, factor),
        (Form::Mask, 2) => (1..2, 1.0),
        _ => return None,
    };
    let (main, mut found) = candidates.into_iter().find_map(|it| Some((it, scores(flow, &inputs[it], links - 1)?)))?;
    if inputs.iter().filter(|input| input.buffer == inputs[main].buffer).count() > 1 {
        return None;
    }
    found.places.push(place);
    found.scale *= factor;
    found.bias = match (found.bias, formula.form, &inputs[..]) {
        (None, Form::Copy | Form::Scale(_), _) => None,
        (None, Form::Sum, [_, _]) => Some((Formula::copy(), vec![inputs[1 - main]])),
        (earlier, ..) => {
            let zero = || (Formula::new(Form::Other, |_| Expression::real(0.0)), Vec::new());
            let (earlier, mut terms) = earlier.unwrap_or_else(zero);
            let own = Vec::from_iter(0..terms.len());
            let sources =
                (0..inputs.len()).map(|it| (it != main).then(|| place_among(&mut terms, inputs[it]))).collect();
            Some((composed((formula, sources), (&earlier, own))?, terms))
        }
    };
    Some(found)
}

/// The elements that a step multiplies by a number to make those of `region`, and that number.
fn before_scale(flow: &Flow<'_>, region: &Region) -> Option<(Region, f64)> {
    let (_, writer) = flow.writer(region)?;
    let (Form::Scale(factor), [input]) = (writer.formula()?.form, &writer.inputs[..]) else { return None };
    Some((region.relocated(&writer.outputs[0], input).filter(|it| it.desc.dtype() == region.desc.dtype())?, factor))
}

/// `regions`, which have `sizes`, with a size of 1 along each axis that they all repeat.
fn unrepeated(regions: &[Region], sizes: &[usize]) -> Option<Vec<Region>> {
    let size = |axis: usize| if regions.iter().all(|it| it.desc.strides()[axis] == 0) { 1 } else { sizes[axis] };
    let sizes = Vec::from_iter((0..sizes.len()).map(size));
    let cut = |it: &Region| {
        Some(Region { desc: TensorDesc::strided(it.desc.dtype(), &sizes, it.desc.strides()).ok()?, ..*it })
    };
    regions.iter().map(cut).collect()
}
