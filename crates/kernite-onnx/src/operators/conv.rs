//! Convolution and its transpose. Their results are channels-last.

use kernite::op::Conv;

use super::Table;
use super::pad::with_borders;
use super::window::{Same, Window, setting, spatial};
use crate::error::{Result, ensure};
use crate::graph::{Node, sizes_from};
use crate::region::row_major;
use crate::step::{Kernel, Role, plan_with_epilogue};
use crate::trace::{Call, Symbol, Tracer, same_element};

pub(super) const OPERATORS: Table = &[
    ("Conv", |t, call| convolve(t, call, call.input(0)?, call.input(1)?).and_then(|y| biased(t, call, y))),
    ("ConvTranspose", |t, call| convolve_transposed(t, call).and_then(|y| biased(t, call, y))),
];

fn settings(t: &Tracer<'_>, node: &Node, window: &Window) -> Result<Conv> {
    let conv = Conv::new().stride(&window.strides).dilation(&window.dilations).allow_tf32(t.allows_tf32());
    let groups = sizes_from("group", &[node.int("group")?.unwrap_or(1)])?[0];
    Ok(conv.uneven_padding(&window.before, &window.after).groups(groups))
}

/// The convolution that the attributes of `node` describe, with no bias.
pub(super) fn convolve(t: &mut Tracer<'_>, node: &Node, x: Symbol, w: Symbol) -> Result<Symbol> {
    let (element, conv) =
        (same_element(&[x, w])?, settings(t, node, &Window::over(node, spatial(&w)?, spatial(&x)?)?)?);
    let (x, w) = (t.multiplicand(x)?, t.multiplicand(w)?);
    let desc = row_major(x.dtype(), conv.forward(x.desc(), w.desc())?.output().sizes())?.channels_last();
    let kernel =
        Kernel::new(Role::Conv, move |it| plan_with_epilogue!(it, conv.forward(&it.inputs[0], &it.inputs[1])?));
    Ok(t.launch(kernel, &[x, w], element, desc))
}

pub(super) fn biased(t: &mut Tracer<'_>, call: &Call<'_>, y: Symbol) -> Result<Vec<Symbol>> {
    let Some(bias) = call.optional(2) else { return Ok(vec![y]) };
    ensure!(bias.len() == y.sizes()[1], "the bias is {bias}; expected one value for each channel of {y}");
    Ok(vec![t.add(y, bias.along(1, y.rank())?)?])
}

fn convolve_transposed(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Symbol> {
    let [x, w] = call.alike()?;
    let image = spatial(&x)?.to_vec();
    ensure!(w.rank() == x.rank() && !image.contains(&0), "the filter {w} does not fit the input {x}");
    let ((mut window, same), rank) = (Window::read(call, spatial(&w)?)?, image.len());
    let (mut extra, mut zeros) = (setting(call, "output_padding", rank, 0)?, vec![0; rank]);
    let wanted = call.ints("output_shape")?.map(|sizes| sizes_from("output_shape", sizes)).transpose()?;
    let wanted = wanted.filter(|sizes| sizes.len() >= rank).map(|sizes| sizes[sizes.len() - rank..].to_vec());
    for axis in 0..rank {
        let full = (image[axis] - 1) * window.strides[axis] + window.extent(axis) + extra[axis];
        if let Some(size) =
            wanted.as_ref().map(|sizes| sizes[axis]).or(same.map(|_| image[axis] * window.strides[axis]))
        {
            window.share_padding(axis, full.saturating_sub(size), same.unwrap_or(Same::Lower));
            extra[axis] += size.saturating_sub(full);
        }
        // Extra positions first take back padding. No tap reaches the rest.
        let taken = extra[axis].min(window.after[axis]);
        (window.after[axis], extra[axis]) = (window.after[axis] - taken, extra[axis] - taken);
        if extra[axis] >= window.strides[axis] {
            zeros[axis] = std::mem::take(&mut extra[axis]);
        }
    }
    let (element, conv) = (x.element, settings(t, call, &window)?);
    let (x, w) = (t.multiplicand(x)?, t.multiplicand(w)?);
    let desc = row_major(x.dtype(), conv.transposed(x.desc(), w.desc(), &extra)?.output().sizes())?.channels_last();
    let kernel = Kernel::new(Role::Other, move |it| {
        it.plan(conv.transposed(&it.inputs[0], &it.inputs[1], &extra)?.with_output(&it.outputs[0])?)
    });
    let (y, zero) = (t.launch(kernel, &[x, w], element, desc), t.filled(element, 0.0, &[])?);
    (0..rank).try_fold(y, |y, axis| with_borders(t, y, axis + 2, [0, zeros[axis]], zero))
}
