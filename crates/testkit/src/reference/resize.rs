//! Resizing, as a dense matrix for each spatial axis.

use kernite::op::Rounding;

use crate::Array;

/// How a result is made of the pixels around its coordinate.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each is the constructor of `Resize` that it names")]
pub enum Interpolation {
    Nearest(Rounding),
    Linear,
    Cubic(f64),
}

/// A resizing whose coordinates are fractions, so that ties are exact.
#[derive(Clone, Debug)]
pub struct Resize {
    /// The filter.
    pub interpolation: Interpolation,
    /// For each spatial axis `[a, b, c]`, where result `i` lies at `(a * i + b) / c`.
    pub coordinates: Vec<[i64; 3]>,
    /// Whether taps outside the source are left out, or take the pixel at the edge.
    pub excludes_outside: bool,
    /// Whether the filter widens along axes that shrink.
    pub antialias: bool,
}

impl Resize {
    /// The weight of each of `pixels` in `result`.
    fn weights(&self, [a, b, c]: [i64; 3], result: usize, pixels: usize) -> Vec<f64> {
        let (numerator, last, mut weights) = (a * result as i64 + b, pixels as i64 - 1, vec![0.0; pixels]);
        if let Interpolation::Nearest(rounding) = self.interpolation {
            let (before, past) = (numerator.div_euclid(c), numerator.rem_euclid(c));
            let is_after = match rounding {
                Rounding::Up => past > 0,
                Rounding::HalfDown => 2 * past > c,
                Rounding::HalfUp => 2 * past >= c,
                _ => false,
            };
            weights[(before + i64::from(is_after)).clamp(0, last) as usize] = 1.0;
            return weights;
        }
        let width = if self.antialias { (a as f64 / c as f64).abs().max(1.0) } else { 1.0 };
        let at = numerator as f64 / c as f64;
        let at = if self.excludes_outside { at.clamp(-width / 2.0, last as f64 + width / 2.0) } else { at };
        for pixel in (at - 2.0 * width).floor() as i64..=(at + 2.0 * width).ceil() as i64 {
            let d = (pixel as f64 - at).abs() / width;
            weights[pixel.clamp(0, last) as usize] += match self.interpolation {
                _ if self.excludes_outside && !(0..=last).contains(&pixel) => 0.0,
                Interpolation::Linear if d < 1.0 => 1.0 - d,
                Interpolation::Cubic(a) if d < 1.0 => (a + 2.0) * d.powi(3) - (a + 3.0) * d.powi(2) + 1.0,
                Interpolation::Cubic(a) if d < 2.0 => a * (d.powi(3) - 5.0 * d.powi(2) + 8.0 * d - 4.0),
                _ => 0.0,
            };
        }
        let total: f64 = weights.iter().sum();
        weights.iter().map(|weight| weight / total).collect()
    }

    /// `x` with the spatial `sizes`.
    pub fn forward(&self, x: &Array, sizes: &[usize]) -> Array {
        self.coordinates.iter().zip(sizes).zip(2..).fold(x.clone(), |x, ((&along, &size), axis)| {
            mixed(&x, axis, &Vec::from_iter((0..size).map(|result| self.weights(along, result, x.sizes[axis]))))
        })
    }

    /// The gradient of an input with the spatial `sizes`.
    pub fn backward(&self, dy: &Array, sizes: &[usize]) -> Array {
        self.coordinates.iter().zip(sizes).zip(2..).fold(dy.clone(), |dy, ((&along, &size), axis)| {
            let rows = Vec::from_iter((0..dy.sizes[axis]).map(|result| self.weights(along, result, size)));
            mixed(&dy, axis, &Vec::from_iter((0..size).map(|pixel| rows.iter().map(|row| row[pixel]).collect())))
        })
    }
}

/// The product of `matrix` with each line of `x` along `axis`. A weight of 0 hides even an infinite value.
fn mixed(x: &Array, axis: usize, matrix: &[Vec<f64>]) -> Array {
    let weighty = |row: &Vec<f64>| Vec::from_iter(row.iter().copied().enumerate().filter(|&(_, weight)| weight != 0.0));
    let (taps, mut sizes) = (Vec::from_iter(matrix.iter().map(weighty)), x.sizes.clone());
    sizes[axis] = matrix.len();
    Array::from_fn(&sizes, |index| {
        let mut from = index.to_vec();
        let terms = taps[index[axis]].iter().map(|&(pixel, weight)| {
            from[axis] = pixel;
            weight * x.at(&from)
        });
        terms.sum()
    })
}
