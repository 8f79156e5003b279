//! Fourier transforms of any length, several signals at a time.

use std::f64::consts::{PI, TAU};

use super::arguments::{Arguments, Inputs, one, positive, sizes_of};
use super::layout::{around, filled, with_size};
use super::numbers::Wide;
use crate::array::Value;
use crate::error::{Result, ensure};
use crate::graph::{Node, axis_among};

/// The signals that are transformed side by side, so that the innermost loop is a vector's.
const LANES: usize = 4;
/// A length with a larger prime factor is transformed as a convolution, by Bluestein's method.
const MAX_RADIX: usize = 61;
const MAX_LENGTH: usize = 1 << 24;

/// The real and the imaginary part.
type Complex = [f64; 2];
/// One sample of each lane's signal: the real parts, then the imaginary ones.
type Samples = [[f64; LANES]; 2];
const SILENCE: Samples = [[0.0; LANES]; 2];

fn unit(angle: f64) -> Complex {
    [angle.cos(), angle.sin()]
}

#[inline]
fn times([re, im]: Samples, [cos, sin]: Complex) -> Samples {
    use std::array::from_fn;
    [from_fn(|lane| re[lane] * cos - im[lane] * sin), from_fn(|lane| re[lane] * sin + im[lane] * cos)]
}

/// Stockham's transform, for a length with small factors.
struct Stockham {
    radices: Vec<usize>,
    roots: Vec<Complex>,
    spare: Vec<Samples>,
}

impl Stockham {
    fn new(length: usize) -> Option<Self> {
        let (mut radices, mut rest) = (Vec::new(), length);
        for radix in [4].into_iter().chain(2..=MAX_RADIX) {
            while rest % radix == 0 {
                radices.push(radix);
                rest /= radix;
            }
        }
        let root = |index: usize| unit(-TAU * index as f64 / length as f64);
        (rest == 1).then(|| Self { radices, roots: (0..length).map(root).collect(), spare: vec![SILENCE; length] })
    }

    fn run(&mut self, signal: &mut Vec<Samples>) {
        let (length, mut stride) = (self.roots.len(), 1);
        for &radix in &self.radices {
            let part = length / radix;
            for (at, results) in self.spare.chunks_mut(stride).enumerate() {
                let (first, harmonic) = (at / radix * stride, at % radix);
                let (mut root, turn) = (first * harmonic, part * harmonic);
                results.fill(SILENCE);
                for term in 0..radix {
                    for (sum, &samples) in results.iter_mut().zip(&signal[first + term * part..]) {
                        let turned = times(samples, self.roots[root]);
                        sum.as_flattened_mut()
                            .iter_mut()
                            .zip(turned.as_flattened())
                            .for_each(|(sum, term)| *sum += term);
                    }
                    root = if root + turn >= length { root + turn - length } else { root + turn };
                }
            }
            std::mem::swap(signal, &mut self.spare);
            stride *= radix;
        }
    }
}

/// A forward transform of any length.
struct Fourier {
    inner: Stockham,
    /// For Bluestein's method: the chirp, and the spectrum of its conjugate.
    chirp: Option<(Vec<Complex>, Vec<Complex>)>,
}

impl Fourier {
    fn new(length: usize) -> Result<Self> {
        ensure!(length <= MAX_LENGTH, "a transform of length {length} is past the limit of {MAX_LENGTH}");
        Ok(match Stockham::new(length) {
            Some(inner) => Self { inner, chirp: None },
            None => {
                let padded = (2 * length).next_power_of_two();
                let mut inner = Stockham::new(padded).expect("a power of two has small factors");
                let angle = |index: u64| -PI * (index * index % (2 * length as u64)) as f64 / length as f64;
                let chirp = Vec::from_iter((0..length as u64).map(|index| unit(angle(index))));
                let mut filter = filled(&[padded], SILENCE)?;
                for (index, [cos, sin]) in chirp.iter().enumerate() {
                    filter[index] = [[cos / padded as f64; LANES], [-sin / padded as f64; LANES]];
                    filter[(padded - index) % padded] = filter[index];
                }
                inner.run(&mut filter);
                Self { inner, chirp: Some((chirp, filter.iter().map(|[re, im]| [re[0], im[0]]).collect())) }
            }
        })
    }

    fn run(&mut self, signal: &mut Vec<Samples>) {
        let Some((chirp, filter)) = &self.chirp else { return self.inner.run(signal) };
        let multiply = |signal: &mut [Samples], by: &[Complex]| {
            signal.iter_mut().zip(by).for_each(|(samples, &factor)| *samples = times(*samples, factor));
        };
        multiply(signal, chirp);
        signal.resize(filter.len(), SILENCE);
        self.inner.run(signal);
        multiply(signal, filter);
        // A second forward transform is the inverse, read backwards.
        self.inner.run(signal);
        signal[1..].reverse();
        signal.truncate(chirp.len());
        multiply(signal, chirp);
    }
}

/// Transforms `count` signals. `read` gives a sample of a signal, and `write` takes its first `bins` results.
fn transform(
    [count, length, bins]: [usize; 3],
    read: impl Fn(usize, usize) -> Complex,
    mut write: impl FnMut(usize, usize, Complex),
) -> Result<()> {
    let (mut fourier, mut signal) = (Fourier::new(length)?, filled(&[length], SILENCE)?);
    for first in (0..count).step_by(LANES) {
        let lanes = (first..count.min(first + LANES)).enumerate();
        for (lane, line) in lanes.clone() {
            signal.iter_mut().enumerate().for_each(|(at, [re, im])| [re[lane], im[lane]] = read(line, at));
        }
        fourier.run(&mut signal);
        for (lane, line) in lanes {
            signal[..bins].iter().enumerate().for_each(|(at, [re, im])| write(line, at, [re[lane], im[lane]]));
        }
    }
    Ok(())
}

/// The sample at `at` of a signal whose samples have one part or two.
fn sample(values: &[f64], parts: usize, at: usize) -> Complex {
    [values[at * parts], if parts == 2 { values[at * 2 + 1] } else { 0.0 }]
}

pub(super) fn dft(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.floats(0)?;
    let (rank, parts) = (data.sizes().len(), data.sizes().last().copied().unwrap_or(0));
    let axis = axis_among(inputs.int(2)?.unwrap_or(-2), rank)?;
    ensure!(matches!(parts, 1 | 2) && axis + 1 < rank, "{data} is no real or complex signal along axis {axis}");
    let (is_inverse, is_one_sided) = (node.flag("inverse", false)?, node.flag("onesided", false)?);
    let ([outer, size, inner], gives_real) = (around(&data.sizes()[..rank - 1], axis), is_inverse && is_one_sided);
    let usual = if gives_real { 2 * (size as i64 - 1) } else { size as i64 };
    let length = positive("dft_length", inputs.int(1)?.unwrap_or(usual))?;
    let (bins, out_parts) =
        (if is_one_sided && !is_inverse { length / 2 + 1 } else { length }, 2 - usize::from(gives_real));
    let sizes = with_size(&with_size(data.sizes(), axis, bins), rank - 1, out_parts);
    let (values, mut results) = (data.reals(), filled(&sizes, 0.0)?);
    // The inverse is the conjugate of the transform of the conjugate.
    let (sign, scale) = if is_inverse { (-1.0, (length as f64).recip()) } else { (1.0, 1.0) };
    let read = |line: usize, at: usize| {
        let (at, sign) = if gives_real && at > length / 2 { (length - at, -sign) } else { (at, sign) };
        let [re, im] = if at < size {
            sample(&values, parts, (line / inner * size + at) * inner + line % inner)
        } else {
            [0.0; 2]
        };
        [re, sign * im]
    };
    transform([outer * inner, length, bins], read, |line, bin, [re, im]| {
        let at = ((line / inner * bins + bin) * inner + line % inner) * out_parts;
        results[at..][..out_parts].copy_from_slice(&[scale * re, scale * sign * im][..out_parts]);
    })?;
    one(f64::write(data.element_type(), &sizes, &results))
}

pub(super) fn stft(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.floats(0)?;
    // PyTorch leaves out the last axis of a real signal.
    let [batch, size, parts] =
        if let &[batch, size] = data.sizes() { [batch, size, 1] } else { sizes_of("the signal", data)? };
    let hop = positive("frame_step", inputs.required(1, Arguments::int)?)?;
    let usual = inputs.optional(2)?.map_or(size, |window| window.len());
    let length = positive("frame_length", inputs.int(3)?.unwrap_or(usual as i64))?;
    ensure!(matches!(parts, 1 | 2) && length <= size, "{data} is no real or complex signal with frames of {length}");
    let (window, frames) = (inputs.sized(2, &[length])?, (size - length) / hop + 1);
    let bins = if node.flag("onesided", true)? { length / 2 + 1 } else { length };
    let (values, mut results) = (data.reals(), filled(&[batch, frames, bins], [0.0; 2])?);
    let starts = Vec::from_iter((0..batch * frames).map(|frame| frame / frames * size + frame % frames * hop));
    let read = |frame: usize, at: usize| {
        sample(&values, parts, starts[frame] + at).map(|part| part * window.as_ref().map_or(1.0, |window| window[at]))
    };
    transform([batch * frames, length, bins], read, |frame, bin, value| results[frame * bins + bin] = value)?;
    one(f64::write(data.element_type(), &[batch, frames, bins, 2], results.as_flattened()))
}
