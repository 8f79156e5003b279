//! Pooling in all its forms, one spatial axis at a time, and `Col2Im`.

use super::arguments::{Arguments, Inputs, one, positive, sizes_of};
use super::layout::{around, filled, offsets, with_size};
use super::numbers::Wide;
use super::window::Slide;
use crate::array::{Array, Value, element_count};
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::{Node, sizes_from};

fn slides(node: &Node, data: &Array) -> Result<Vec<Slide>> {
    Slide::all(node, node.required("kernel_shape", Node::ints)?, data.sizes().get(2..).unwrap_or_default())
}

/// Folds each window, from the last axis to the first. `finish` sees each window's results along each axis.
fn fold_windows<T: Copy>(
    (mut values, mut sizes): (Vec<T>, Vec<usize>),
    slides: &[Slide],
    start: T,
    fold: impl Fn(&mut T, T),
    finish: impl Fn(&mut [T], &Slide, usize),
) -> Result<(Vec<T>, Vec<usize>)> {
    element_count(&Vec::from_iter(sizes[..2].iter().copied().chain(slides.iter().map(|slide| slide.output))))?;
    for (index, slide) in slides.iter().enumerate().rev() {
        let [_, size, inner] = around(&sizes, 2 + index);
        sizes = with_size(&sizes, 2 + index, slide.output);
        let mut folded = filled(&sizes, start)?;
        for (at, results) in folded.chunks_mut(inner.max(1)).enumerate() {
            let (row, window) = (at / slide.output, at % slide.output);
            for tap in slide.taps_of(window, false) {
                let source = &values[(row * size + slide.position(window, tap) as usize) * inner..];
                results.iter_mut().zip(source).for_each(|(result, &value)| fold(result, value));
            }
            finish(results, slide, window);
        }
        values = folded;
    }
    Ok((values, sizes))
}

pub(super) fn max_pool(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let (slides, own) = (slides(node, data)?, data.sizes());
    let is_narrow = data.element_type().is_float() || data.element_type().size() <= 4;
    ensure!(is_narrow, "the data is {data}; expected floating-point numbers or narrow integers");
    let indices = if node.flag("storage_order", false)? {
        // Each plane is numbered column by column.
        let plane: usize = own[2..].iter().product();
        let spatial = (2..own.len()).map(|axis| own[2..axis].iter().product());
        let steps = Vec::from_iter([own[1] * plane, plane].into_iter().chain(spatial).map(|step| step as isize));
        offsets(own, &steps, 0)?
    } else {
        (0..data.len()).collect()
    };
    let values = data.reals().into_iter().zip(indices).map(|(value, index)| (value, index as i64)).collect();
    let fold = |best: &mut (f64, i64), next: (f64, i64)| {
        if best.1 < 0 || next.0 > best.0 || (next.0.is_nan() && !best.0.is_nan()) {
            *best = next;
        }
    };
    let (found, sizes) = fold_windows((values, own.to_vec()), &slides, (f64::NEG_INFINITY, -1), fold, |_, _, _| ())?;
    let (values, indices): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    Ok(vec![f64::write(data.element_type(), &sizes, &values)?.into(), Array::from_vec(&sizes, indices)?.into()])
}

/// `AveragePool` and `LpPool`.
pub(super) fn sum_pool(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.floats(0)?;
    let (slides, mut values) = (slides(node, data)?, data.reals());
    let power = if node.operator == "LpPool" { Some(positive("p", node.int("p")?.unwrap_or(2))? as f64) } else { None };
    let counts_padding = node.flag("count_include_pad", false)?;
    if let Some(power) = power {
        values.iter_mut().for_each(|value| *value = value.abs().powf(power));
    }
    // The standard counts what `ceil_mode` adds as padding, and PyTorch, which has no dilations, does not.
    let counts_all = counts_padding && slides.iter().any(|slide| slide.dilation > 1);
    let average = |sums: &mut [f64], slide: &Slide, window: usize| {
        let taps = if counts_all { 0..slide.taps } else { slide.taps_of(window, counts_padding) };
        let count = if power.is_some() { 1 } else { (taps.end - taps.start).max(1) };
        sums.iter_mut().for_each(|sum| *sum /= count as f64);
    };
    let (mut sums, sizes) =
        fold_windows((values, data.sizes().to_vec()), &slides, 0.0, |sum, next| *sum += next, average)?;
    if let Some(power) = power {
        sums.iter_mut().for_each(|sum| *sum = sum.powf(power.recip()));
    }
    one(f64::write(data.element_type(), &sizes, &sums))
}

pub(super) fn col2im(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let [batch, rows, windows] = sizes_of("the input", data)?;
    let (image, block) = (inputs.required(1, Arguments::ints)?, inputs.required(2, Arguments::ints)?);
    let (image, taps) = (sizes_from("image_shape", &image)?, element_count(&sizes_from("block_shape", &block)?)?);
    let (plane, slides) = (element_count(&image)?, Slide::all(node, &block, &image)?);
    let outputs = Vec::from_iter(slides.iter().map(|slide| slide.output));
    let fits = rows % taps == 0 && windows == element_count(&outputs)?;
    ensure!(fits, "the input {data} does not hold {outputs:?} blocks of {block:?}");
    let is_exact = !matches!(data.element_type(), ElementType::I64 | ElementType::U64);
    ensure!(Unsupported: is_exact, "64-bit integers are not supported");
    let sizes = [&[batch, rows / taps], &*image].concat();
    let (mut sums, values) = (filled(&sizes, 0.0)?, data.reals());
    for column in 0..values.len().min(taps * windows) {
        let (mut tap, mut window, mut step, mut at) = (column / windows, column % windows, 1, Some(0));
        for (slide, &size) in slides.iter().zip(&image).rev() {
            let position = slide.position(window % slide.output, tap as i64 % slide.taps);
            at = at.filter(|_| (0..size as i64).contains(&position)).map(|at| at + position as usize * step);
            (tap, window, step) = (tap / slide.taps as usize, window / slide.output, step * size);
        }
        if let Some(at) = at {
            let planes = sums.chunks_mut(plane).zip(values.chunks(taps * windows));
            planes.for_each(|(sums, values)| sums[at] += values[column]);
        }
    }
    one(f64::write(data.element_type(), &sizes, &sums))
}
