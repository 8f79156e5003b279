//! Operators that make a tensor from a few numbers.

use std::f64::consts::TAU;

use super::arguments::{Arguments, Inputs, one, positive, sizes_of, type_named};
use super::layout::{filled, take};
use super::numbers::Wide;
use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::{Node, axis_among, place};

pub(super) fn range(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let element = inputs.array(0)?.element_type();
    if element.is_float() {
        let [start, limit, step] = [0, 1, 2].map(|index| inputs.required(index, Arguments::real));
        let (start, limit, step) = (start?, limit?, step?);
        // The count must round as it does in other runtimes, which subtract in the inputs' type.
        let span = if element == ElementType::F64 { limit - start } else { f64::from((limit - start) as f32) };
        let steps = span / step;
        ensure!(steps.is_finite(), "the range from {start} to {limit} by {step} has no end");
        let count = steps.ceil() as usize;
        one(Array::from_reals(element, &[count], (0..count).map(|index| start + index as f64 * step)))
    } else {
        let [start, limit, step] = [0, 1, 2].map(|index| inputs.required(index, Arguments::int));
        let (start, limit, step) = (start?, limit?, step?);
        ensure!(step != 0, "the step is 0");
        let span = if (limit > start) == (step > 0) { limit.abs_diff(start) } else { 0 };
        let count = span.div_ceil(step.unsigned_abs()) as usize;
        let values = (0..count).map(|index| start.wrapping_add(step.wrapping_mul(index as i64)));
        one(Array::from_ints(element, &[count], values))
    }
}

pub(super) fn eye_like(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (like, diagonal) = (inputs.array(0)?, node.int("k")?.unwrap_or(0));
    let [rows, columns] = sizes_of("the input", like)?;
    let values =
        Vec::from_iter((0..like.len()).map(|at| f64::from((at % columns) as i64 - (at / columns) as i64 == diagonal)));
    one(f64::write(type_named(node, "dtype", like.element_type())?, &[rows, columns], &values))
}

pub(super) fn one_hot(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (indices, values) = (inputs.array(0)?, inputs.array(2)?);
    let depth = positive("the depth", inputs.required(1, Arguments::real)? as i64)?;
    ensure!(values.len() == 2, "the values are {values}; expected two");
    let mut sizes = indices.sizes().to_vec();
    let axis = axis_among(node.int("axis")?.unwrap_or(-1), sizes.len() + 1)?;
    let inner: usize = sizes[axis..].iter().product();
    sizes.insert(axis, depth);
    let mut starts = filled(&sizes, 0)?;
    for (at, index) in indices.reals().into_iter().enumerate() {
        // An index that is out of range gives a row with nothing on.
        if let Ok(place) = place(index as i64, depth) {
            starts[(at / inner * depth + place) * inner + at % inner] = 1;
        }
    }
    one(take(values, &sizes, &starts))
}

/// The sums of cosines that taper a frame of sound.
pub(super) fn window(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let size = positive("the size", inputs.required(0, Arguments::int)?)?;
    let period = (size - usize::from(!node.flag("periodic", true)?)) as f64;
    let [constant, first, second] = match &*node.operator {
        "HannWindow" => [0.5, 0.5, 0.0],
        "BlackmanWindow" => [0.42, 0.5, 0.08],
        _ => [node.float("alpha")?.unwrap_or(0.54), node.float("beta")?.unwrap_or(0.46), 0.0],
    };
    let mut values = filled(&[size], 0.0)?;
    for (index, value) in values.iter_mut().enumerate() {
        let angle = TAU * index as f64 / period;
        *value = constant - first * angle.cos() + second * (2.0 * angle).cos();
    }
    one(f64::write(type_named(node, "output_datatype", ElementType::F32)?, &[size], &values))
}

pub(super) fn mel_weight_matrix(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let count = |index: usize, name: &str| positive(name, inputs.required(index, Arguments::int)?);
    let (bands, length, rate) = (count(0, "num_mel_bins")?, count(1, "dft_length")?, count(2, "sample_rate")?);
    let (low, high) = (inputs.required(3, Arguments::real)?, inputs.required(4, Arguments::real)?);
    let (bins, mel) = (length / 2 + 1, |hertz: f64| (hertz / 700.0).ln_1p());
    let bin = |hertz: f64| ((length + 1) as f64 * hertz / rate as f64).floor();
    let fits = (0.0..=high).contains(&low) && bin(high) <= bins as f64;
    ensure!(fits, "the band from {low} to {high} Hz does not lie within half of the sample rate, {rate}");
    let step = (mel(high) - mel(low)) / (bands + 2) as f64;
    let edge = |index: usize| (bin(700.0 * (mel(low) + index as f64 * step).exp_m1()) as usize).min(bins - 1);
    let mut weights = filled(&[bins, bands], 0.0)?;
    for band in 0..bands {
        let [left, peak, right] = [band, band + 1, band + 2].map(edge);
        (left..peak).for_each(|bin| weights[bin * bands + band] = (bin - left) as f64 / (peak - left) as f64);
        (peak..right).for_each(|bin| weights[bin * bands + band] = (right - bin) as f64 / (right - peak) as f64);
        weights[peak * bands + band] = 1.0;
    }
    one(f64::write(type_named(node, "output_datatype", ElementType::F32)?, &[bins, bands], &weights))
}
