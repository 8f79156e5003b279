//! Convolution and the matrix product.

use kernite::op;

use crate::{Array, indices};

/// A convolution's settings, with one value for each spatial axis.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "they are those of `op::Conv`")]
pub struct Conv {
    pub stride: Vec<usize>,
    pub dilation: Vec<usize>,
    pub pad_before: Vec<usize>,
    pub pad_after: Vec<usize>,
    pub groups: usize,
    pub flip: bool,
}

impl Conv {
    /// One group and no dilation, with the same stride and padding along each of `rank` axes.
    pub fn uniform(rank: usize, stride: usize, pad: usize) -> Self {
        let [stride, dilation, pad_before, pad_after] = [stride, 1, pad, pad].map(|value| vec![value; rank]);
        Self { stride, dilation, pad_before, pad_after, groups: 1, flip: false }
    }

    /// The same settings in Kernite's terms.
    pub fn operation(&self) -> op::Conv {
        let conv = op::Conv::new().stride(&self.stride).dilation(&self.dilation).groups(self.groups);
        conv.uneven_padding(&self.pad_before, &self.pad_after).flip_filter(self.flip)
    }

    /// The sizes of the output, from those of the input and the filter.
    pub fn output_sizes(&self, x: &[usize], w: &[usize]) -> Vec<usize> {
        let along = |axis: usize| {
            let padded = self.pad_before[axis] + x[axis + 2] + self.pad_after[axis];
            (padded - (w[axis + 2] - 1) * self.dilation[axis] - 1) / self.stride[axis] + 1
        };
        [x[0], w[0]].into_iter().chain((0..x.len() - 2).map(along)).collect()
    }

    /// The output.
    pub fn forward(&self, x: &Array, w: &Array) -> Array {
        let y = Array::filled(&self.output_sizes(&x.sizes, &w.sizes), 0.0);
        let [_, _, y] = self.accumulate([x, w, &y], |x, w, y| *y += x.iter().zip(w).map(|(x, w)| x * *w).sum::<f64>());
        y
    }

    /// The gradient of an input of sizes `x`.
    pub fn backward_data(&self, dy: &Array, w: &Array, x: &[usize]) -> Array {
        let add = |dx: &mut [f64], w: &mut [f64], dy: &mut f64| add_multiple(dx, *dy, w);
        let [dx, _, _] = self.accumulate([&Array::filled(x, 0.0), w, dy], add);
        dx
    }

    /// The gradient of a filter of sizes `w`.
    pub fn backward_filter(&self, x: &Array, dy: &Array, w: &[usize]) -> Array {
        let [_, dw, _] = self.accumulate([x, &Array::filled(w, 0.0), dy], |x, dw, dy| add_multiple(dw, *dy, x));
        dw
    }

    /// Calls `meet` with a group's channels of one input pixel, those of one tap, and the output that they make.
    fn accumulate(&self, arrays: [&Array; 3], meet: impl Fn(&mut [f64], &mut [f64], &mut f64)) -> [Array; 3] {
        let [x_sizes, w_sizes, y_sizes] = arrays.map(|array| &array.sizes[..]);
        let [pixels, taps, outputs] = arrays.map(|array| array.sizes[2..].iter().product::<usize>());
        let (filters, width) = (w_sizes[0], w_sizes[1]);
        let [mut x, mut w, mut y] =
            arrays.map(|array| transposed(&array.values, array.sizes[1], array.sizes[2..].iter().product()));
        let firsts: Vec<_> = (0..filters).map(|filter| filter / (filters / self.groups) * width).collect();
        let window: Vec<_> = indices(&w_sizes[2..]).collect();
        for (output, output_index) in indices(&y_sizes[2..]).enumerate() {
            for (tap, tap_index) in window.iter().enumerate() {
                let Some(pixel) = self.pixel(&output_index, tap_index, &x_sizes[2..]) else { continue };
                let tap = if self.flip { taps - 1 - tap } else { tap };
                for image in 0..x_sizes[0] {
                    for (filter, first) in firsts.iter().enumerate() {
                        meet(
                            &mut x[(image * pixels + pixel) * x_sizes[1] + first..][..width],
                            &mut w[(filter * taps + tap) * width..][..width],
                            &mut y[(image * outputs + output) * filters + filter],
                        );
                    }
                }
            }
        }
        [(x, x_sizes, pixels), (w, w_sizes, taps), (y, y_sizes, outputs)]
            .map(|(values, sizes, rows)| Array { values: transposed(&values, rows, sizes[1]), sizes: sizes.into() })
    }

    /// The row-major number of the input pixel under `tap`, unless that is padding.
    fn pixel(&self, output: &[usize], tap: &[usize], input: &[usize]) -> Option<usize> {
        (0..input.len()).try_fold(0, |pixel, axis| {
            let padded = output[axis] * self.stride[axis] + tap[axis] * self.dilation[axis];
            let at = padded.checked_sub(self.pad_before[axis]).filter(|&at| at < input[axis])?;
            Some(pixel * input[axis] + at)
        })
    }
}

fn add_multiple(sums: &mut [f64], factor: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// Each `[rows, columns]` matrix of `values`, transposed.
fn transposed(values: &[f64], rows: usize, columns: usize) -> Vec<f64> {
    let matrices = values.chunks(rows * columns);
    matrices
        .flat_map(|matrix| (0..columns).flat_map(move |column| matrix[column..].iter().step_by(columns)))
        .copied()
        .collect()
}

/// The products of `[batch, m, k]` by `[batch, k, n]`, where either batch may be 1 or absent.
pub fn matmul(a: &Array, b: &Array) -> Array {
    let rank = a.sizes.len().max(b.sizes.len());
    let [a, b] = [a, b].map(|array| array.reshaped(&[&vec![1; rank - array.sizes.len()][..], &array.sizes].concat()));
    let (m, k, n) = (a.sizes[rank - 2], a.sizes[rank - 1], b.sizes[rank - 1]);
    let batch: Vec<_> =
        (0..rank - 2).map(|axis| if a.sizes[axis] == 1 { b.sizes[axis] } else { a.sizes[axis] }).collect();
    let sizes = |rows: usize, columns: usize| [&batch[..], &[rows, columns]].concat();
    let (a, b, mut c) = (a.broadcast(&sizes(m, k)), b.broadcast(&sizes(k, n)), Array::filled(&sizes(m, n), 0.0));
    for (item, row) in (0..batch.iter().product()).flat_map(|item| (0..m).map(move |row| (item, row))) {
        for inner in 0..k {
            let factor = a.values[(item * m + row) * k + inner];
            let terms = &b.values[(item * k + inner) * n..][..n];
            add_multiple(&mut c.values[(item * m + row) * n..][..n], factor, terms);
        }
    }
    c
}
