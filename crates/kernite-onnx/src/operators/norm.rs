//! Batch, layer, RMS, group and instance norm.

use kernite::op::{Expression, Norm, Reduction};

use super::Table;
use super::layout::axes_among;
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::{Node, axis_among, sizes_from};
use crate::step::{Kernel, Role, plan_with_epilogue};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("BatchNormalization", batch_norm),
    ("LayerNormalization", |t, call| layer_norm(t, call, true)),
    ("RMSNormalization", |t, call| layer_norm(t, call, false)),
    ("InstanceNormalization", |t, call| group_norm(t, call, None)),
    ("GroupNormalization", |t, call| group_norm(t, call, Some(call.required("num_groups", Node::int)?))),
    ("kernite.Normalization", spelled_out),
];

fn epsilon(call: &Call<'_>) -> Result<f64> {
    Ok(call.float("epsilon")?.unwrap_or(1e-5))
}

/// The type that statistics of `x` are kept in.
pub(super) fn wide(x: &Symbol) -> ElementType {
    if x.element == ElementType::F64 { ElementType::F64 } else { ElementType::F32 }
}

/// `norm` of `x`, with a scale and a bias of the sizes that the core takes.
fn normalise(t: &mut Tracer<'_>, mut norm: Norm, x: Symbol, [scale, bias]: [Option<Symbol>; 2]) -> Result<Symbol> {
    let (dtype, mut inputs) = (wide(&x).stored(), vec![x]);
    for (parameter, declare) in [(scale, Norm::scale as fn(_, _) -> _), (bias, Norm::bias)] {
        if let Some(parameter) = parameter {
            parameter.check_float()?;
            let parameter = t.stored_as(parameter, dtype)?;
            inputs.push(t.contiguous(parameter)?);
            norm = declare(norm, dtype);
        }
    }
    norm.forward(x.desc())?;
    let kernel = Kernel::new(Role::Norm, move |it| plan_with_epilogue!(it, norm.forward(&it.inputs[0])?));
    Ok(t.launch(kernel, &inputs, x.element, x.layout_for(x.dtype(), x.sizes())?))
}

/// The mean and the variance over `axes`.
fn moments(t: &mut Tracer<'_>, x: Symbol, axes: &[usize]) -> Result<[Symbol; 2]> {
    let x = t.map(wide(&x), [x], |[x]| x)?;
    let mean = t.reduce(Reduction::Mean, x, axes)?;
    let squares = t.map(x.element, [x, mean], |[x, mean]| (x - mean).pow(Expression::real(2.0)))?;
    Ok([mean, t.reduce(Reduction::Mean, squares, axes)?])
}

fn layer_norm(t: &mut Tracer<'_>, call: &Call<'_>, is_centered: bool) -> Result<Vec<Symbol>> {
    let (x, epsilon) = (call.input(0)?, epsilon(call)?);
    let axes = Vec::from_iter(axis_among(call.int("axis")?.unwrap_or(-1), x.rank())?..x.rank());
    let norm = if is_centered { Norm::layer(&axes) } else { Norm::rms(&axes) }.epsilon(epsilon);
    let (parameters, sizes) = ([Some(call.input(1)?), call.optional(2)], &x.sizes()[axes[0]..]);
    let mut outputs = if parameters.iter().flatten().all(|it| it.sizes() == sizes && it.element == x.element) {
        vec![normalise(t, norm, x, parameters)?]
    } else {
        let (y, scale) = (normalise(t, norm, x, [None; 2])?, call.input(1)?);
        let y = t.map(scale.element, [y, scale.broadcast_to(x.sizes())?], |[y, scale]| y * scale)?;
        vec![call.optional(2).map_or(Ok(y), |bias| t.add(y, bias.broadcast_to(x.sizes())?))?]
    };
    if call.has_output(1) || call.has_output(2) {
        let [mean, variance] = moments(t, x, &axes)?;
        let stash = ElementType::from_code(call.int("stash_type")?.unwrap_or(1))?;
        let inverse = move |[it]: [Expression; 1]| Expression::real(1.0) / (it + Expression::real(epsilon)).sqrt();
        outputs.extend([t.map(stash, [mean], |[mean]| mean)?, t.map(stash, [variance], inverse)?]);
    }
    Ok(outputs)
}

fn spelled_out(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let axes = axes_among(call.required("axes", Node::ints)?, x.rank())?;
    let norm = if call.flag("centered", true)? { Norm::layer(axes) } else { Norm::rms(axes) };
    Ok(vec![normalise(t, norm.epsilon(epsilon(call)?), x, [None; 2])?])
}

fn group_norm(t: &mut Tracer<'_>, call: &Call<'_>, groups: Option<i64>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    ensure!(x.rank() >= 2, "the input is {x}; expected a batch and channels");
    let channels = x.sizes()[1];
    let groups = groups.map_or(Ok(channels), |groups| sizes_from("num_groups", &[groups]).map(|it| it[0]))?;
    let mut parameter = |index| {
        let given = call.input(index)?;
        if given.len() == channels {
            return given.viewed(&[channels]).map(Some);
        }
        // Opset 18 had one for each group.
        ensure!(given.len() == groups && groups > 0, "a parameter is {given}; expected one value for each channel");
        t.reshape(given.viewed(&[groups, 1])?.broadcast_to(&[groups, channels / groups])?, &[channels]).map(Some)
    };
    let parameters = [parameter(1)?, parameter(2)?];
    Ok(vec![normalise(t, Norm::group(groups.max(1)).epsilon(epsilon(call)?), x, parameters)?])
}

fn batch_norm(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, epsilon) = (call.input(0)?, epsilon(call)?);
    x.check_float()?;
    let parameter = |index| {
        let given = call.input(index)?;
        // Before opset 9 there could be one for each position too.
        let is_list = given.rank() == 1 && x.rank() > 1;
        let fitted = if is_list { given.along(1, x.rank())? } else { given };
        fitted.broadcast_to(x.sizes()).map(|_| fitted)
    };
    let [scale, bias, mut mean, mut variance] = [parameter(1)?, parameter(2)?, parameter(3)?, parameter(4)?];
    let mut running = Vec::new();
    if call.flag("training_mode", false)? {
        let momentum = call.float("momentum")?.unwrap_or(0.9);
        let own = moments(t, x, &Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)))?;
        for (old, new) in [mean, variance].into_iter().zip(own) {
            let blend = move |[old, new]: [Expression; 2]| {
                old * Expression::real(momentum) + new * Expression::real(1.0 - momentum)
            };
            running.push(t.map(old.element, [old, new], blend)?.viewed(&[old.len()])?);
        }
        [mean, variance] = own;
    }
    let factor = t.once(&format!("batch norm factor {epsilon}"), &[scale, variance], |t| {
        t.map(wide(&x), [scale, variance], move |[scale, variance]| {
            scale / (variance + Expression::real(epsilon)).sqrt()
        })
    })?;
    let shift = t.once("batch norm shift", &[bias, mean, factor], |t| {
        t.map(factor.element, [bias, mean, factor], |[bias, mean, factor]| bias - mean * factor)
    })?;
    let y = t.map(x.element, [x, factor, shift], |[x, factor, shift]| x * factor + shift)?;
    Ok([vec![y], running].concat())
}
