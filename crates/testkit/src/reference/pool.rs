//! Pooling.

use kernite::op;

use crate::{Array, indices};

/// A pooling layer's settings, with one value for each spatial axis.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "they are those of `op::Pool`")]
pub struct Pool {
    pub is_max: bool,
    pub window: Vec<usize>,
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub ceil: bool,
    pub count_padding: bool,
    pub propagate_nan: bool,
}

/// The row-major numbers of the pixels in one window, and what their sum is divided by.
struct Window {
    pixels: Vec<usize>,
    divisor: f64,
}

impl Pool {
    /// The same settings in Kernite's terms.
    pub fn operation(&self) -> op::Pool {
        let pool = if self.is_max { op::Pool::max(&self.window) } else { op::Pool::average(&self.window) };
        let pool = pool.stride(&self.stride).padding(&self.padding).ceil_mode(self.ceil);
        pool.count_padding(self.count_padding).propagate_nan(self.propagate_nan)
    }

    /// The sizes of the output for an input of sizes `x`.
    pub fn output_sizes(&self, x: &[usize]) -> Vec<usize> {
        let along = |axis: usize| {
            let (stride, pad, size) = (self.stride[axis], self.padding[axis], x[axis + 2]);
            let overhang = if self.ceil { stride - 1 } else { 0 };
            let fits = |start: &usize| start + self.window[axis] <= size + 2 * pad + overhang && *start < size + pad;
            (0..).step_by(stride).take_while(fits).count()
        };
        x[..2].iter().copied().chain((0..x.len() - 2).map(along)).collect()
    }

    /// The output.
    pub fn forward(&self, x: &Array) -> Array {
        if self.is_max {
            return self.select(x, &self.indices(x));
        }
        self.pooled(x, |plane, window, _| window.pixels.iter().map(|&pixel| plane[pixel]).sum::<f64>() / window.divisor)
    }

    /// The gradient of `x`.
    pub fn backward(&self, x: &Array, dy: &Array) -> Array {
        if self.is_max {
            return self.unpool(dy, &self.indices(x), &x.sizes);
        }
        self.spread(&x.sizes, |window, _, at| dy.values[at] / window.divisor)
    }

    /// Where in its image each maximum is.
    pub fn indices(&self, x: &Array) -> Array {
        self.pooled(x, |plane, Window { pixels, .. }, _| {
            let first = |is_wanted: &dyn Fn(f64) -> bool| pixels.iter().find(|&&pixel| is_wanted(plane[pixel]));
            let greatest = pixels.iter().map(|&pixel| plane[pixel]).fold(f64::NAN, f64::max);
            let winner = first(&|value| self.propagate_nan && value.is_nan()).or(first(&|value| value == greatest));
            *winner.unwrap_or(&pixels[0]) as f64
        })
    }

    /// The elements of `x` that `picks` names, or 0 for one outside its window.
    pub fn select(&self, x: &Array, picks: &Array) -> Array {
        self.pooled(x, |plane, window, at| {
            window.pixels.iter().find(|&&pixel| pixel as f64 == picks.values[at]).map_or(0.0, |&pixel| plane[pixel])
        })
    }

    /// `y` put back where `picks` says, in zeros of sizes `x`.
    pub fn unpool(&self, y: &Array, picks: &Array, x: &[usize]) -> Array {
        self.spread(x, |_, pixel, at| if pixel as f64 == picks.values[at] { y.values[at] } else { 0.0 })
    }

    /// `result` of each output's input plane, window and position.
    fn pooled(&self, x: &Array, result: impl Fn(&[f64], &Window, usize) -> f64) -> Array {
        let (windows, planes) = (self.windows(&x.sizes), x.values.chunks(x.sizes[2..].iter().product()));
        let outputs = planes.flat_map(|plane| windows.iter().map(move |window| (plane, window)));
        let values = outputs.enumerate().map(|(at, (plane, window))| result(plane, window, at)).collect();
        Array { sizes: self.output_sizes(&x.sizes), values }
    }

    /// The sums of `part`, which takes a window, one of its pixels, and its output's position.
    fn spread(&self, x: &[usize], part: impl Fn(&Window, usize, usize) -> f64) -> Array {
        let (windows, mut sums) = (self.windows(x), Array::filled(x, 0.0));
        for (number, plane) in sums.values.chunks_mut(x[2..].iter().product()).enumerate() {
            for (at, window) in (number * windows.len()..).zip(&windows) {
                window.pixels.iter().for_each(|&pixel| plane[pixel] += part(window, pixel, at));
            }
        }
        sums
    }

    fn windows(&self, x: &[usize]) -> Vec<Window> {
        let window = |output: Vec<usize>| {
            let (mut pixels, mut with_padding) = (vec![0], 1);
            for (axis, &size) in x[2..].iter().enumerate() {
                let (start, pad) = (output[axis] * self.stride[axis], self.padding[axis]);
                let taps = start..(start + self.window[axis]).min(size + 2 * pad);
                with_padding *= taps.len();
                let inside = taps.filter(|tap| (pad..pad + size).contains(tap));
                pixels =
                    pixels.iter().flat_map(|outer| inside.clone().map(move |tap| outer * size + tap - pad)).collect();
            }
            Window { divisor: if self.count_padding { with_padding } else { pixels.len() } as f64, pixels }
        };
        indices(&self.output_sizes(x)[2..]).map(window).collect()
    }
}
