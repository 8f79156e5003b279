//! Pooling, and local response normalisation.

use kernite::op::{Expression, Lrn, Pool, Reduction};

use super::Table;
use super::pad::with_borders;
use super::window::{Window, setting, spatial};
use crate::error::{Result, ensure};
use crate::graph::{Node, sizes_from};
use crate::step::{Kernel, Role};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("MaxPool", |t, call| pool(t, call, true)),
    ("AveragePool", |t, call| pool(t, call, false)),
    ("GlobalMaxPool", |t, call| Ok(vec![global(t, call.input(0)?, Reduction::Maximum)?])),
    ("GlobalAveragePool", |t, call| Ok(vec![global(t, call.input(0)?, Reduction::Mean)?])),
    ("GlobalLpPool", global_norm),
    ("LRN", local_response_norm),
];

fn global(t: &mut Tracer<'_>, x: Symbol, reduction: Reduction) -> Result<Symbol> {
    t.reduce(reduction, x, &Vec::from_iter(2..x.rank()))
}

fn global_norm(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, p) = (call.input(0)?, call.int("p")?.unwrap_or(2) as f64);
    let powers = t.map(x.element, [x], move |[x]| x.abs().pow(Expression::real(p)))?;
    let sum = global(t, powers, Reduction::Sum)?;
    Ok(vec![t.map(x.element, [sum], move |[sum]| sum.pow(Expression::real(1.0 / p)))?])
}

fn pool(t: &mut Tracer<'_>, call: &Call<'_>, is_max: bool) -> Result<Vec<Symbol>> {
    let mut x = call.input(0)?;
    x.check_float()?;
    call.required("kernel_shape", Node::ints)?;
    let image = spatial(&x)?.to_vec();
    let mut window = Window::over(call, &setting(call, "kernel_shape", image.len(), 1)?, &image)?;
    let is_dilated = window.dilations.iter().any(|&dilation| dilation > 1);
    ensure!(Unsupported: !is_dilated && !call.has_output(1), "dilations and indices are not supported");
    let (counts_padding, rounds_up) = (call.flag("count_include_pad", false)?, call.flag("ceil_mode", false)?);
    let mut counts = Vec::new();
    for (axis, size) in image.into_iter().enumerate() {
        let [taps, stride, before, after] =
            [&window.sizes, &window.strides, &window.before, &window.after].map(|it| it[axis]);
        let room = size + before + after + if rounds_up { stride - 1 } else { 0 };
        ensure!(
            room >= taps,
            "the window is {taps}, but the padded input has only {} positions",
            size + before + after
        );
        let count = (room - taps) / stride + 1;
        // A window that rounding adds may not start in the padding.
        let count = count - usize::from(rounds_up && count > 1 && (count - 1) * stride >= size + before);
        counts.push(count);
        // The core pads both sides alike, and its last window may hang over by less than a stride.
        let last = (count - 1) * stride;
        let fits = before < taps && last < size + before && last + taps < size + 2 * before + stride;
        if !fits || (counts_padding && before != after) {
            ensure!(Unsupported: is_max || counts_padding, "a mean that leaves out such padding is not supported");
            let value = t.filled(x.element, if is_max { f64::NEG_INFINITY } else { 0.0 }, &[])?;
            x = with_borders(t, x, axis + 2, [before, after], value)?;
            window.before[axis] = 0;
        }
    }
    let pool = if is_max { Pool::max(&window.sizes) } else { Pool::average(&window.sizes) };
    let pool = pool.stride(&window.strides).padding(&window.before).output_size(&counts).count_padding(counts_padding);
    let desc = x.layout_for(x.dtype(), pool.forward(x.desc())?.output().sizes())?;
    let kernel = Kernel::new(Role::Other, move |it| it.plan(pool.forward(&it.inputs[0])?.with_output(&it.outputs[0])?));
    Ok(vec![t.launch(kernel, &[x], x.element, desc)])
}

fn local_response_norm(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, size) = (call.input(0)?, sizes_from("size", &[call.required("size", Node::int)?])?[0]);
    let lrn = Lrn::new(size).alpha(call.float("alpha")?.unwrap_or(1e-4)).beta(call.float("beta")?.unwrap_or(0.75));
    let lrn = lrn.k(call.float("bias")?.unwrap_or(1.0));
    let kernel = Kernel::new(Role::Other, move |it| it.plan(lrn.forward(&it.inputs[0])?.with_output(&it.outputs[0])?));
    Ok(vec![t.launch(kernel, &[x], x.element, x.layout_for(x.dtype(), x.sizes())?)])
}
