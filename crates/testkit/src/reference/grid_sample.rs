//! The grid sampler and the affine grid.

use kernite::op::GridPadding;

use crate::{Array, indices};

/// A sampler of `[batch, channels, height, width]` images.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the setting of `GridSample` that it names")]
pub struct GridSample {
    pub align_corners: bool,
    pub padding: GridPadding,
    pub nearest: bool,
}

/// A pixel along one side, its weight, and the slope of that over the grid's coordinate.
type Tap = (usize, f64, f64);

impl GridSample {
    /// Where a coordinate of the grid lies along a side of `size`, in pixels, before any padding.
    fn position(&self, value: f64, size: usize) -> f64 {
        let size = size as f64;
        if self.align_corners { (value + 1.0) / 2.0 * (size - 1.0) } else { ((value + 1.0) * size - 1.0) / 2.0 }
    }

    fn taps(&self, mut value: f64, size: usize) -> Vec<Tap> {
        let (mut slope, last) = (self.position(1.0, size) - self.position(0.0, size), size as f64 - 1.0);
        while self.padding == GridPadding::Reflection && value.abs() > 1.0 {
            (value, slope) = (2.0 * value.signum() - value, -slope);
        }
        let mut at = self.position(value, size);
        if self.padding != GridPadding::Zeros && (at <= 0.0 || at >= last) {
            (at, slope) = (at.clamp(0.0, last), 0.0);
        }
        let taps = match self.nearest {
            true => vec![(at.round_ties_even(), 1.0, 0.0)],
            false => vec![(at.floor(), 1.0 + at.floor() - at, -slope), (at.floor() + 1.0, at - at.floor(), slope)],
        };
        let inside = taps.into_iter().filter(|(pixel, ..)| (0.0..=last).contains(pixel));
        inside.map(|(pixel, weight, slope)| (pixel as usize, weight, slope)).collect()
    }

    /// Visits each element of the result with each element of `x` that it takes, and their two taps.
    fn for_terms(&self, x: &Array, grid: &Array, mut visit: impl FnMut([usize; 4], [usize; 4], [Tap; 2])) {
        for point in indices(&grid.sizes[..3]) {
            let [n, h, w] = point[..] else { unreachable!("a point has three indices") };
            let [rows, columns] = [1, 0].map(|side| self.taps(grid.at(&[n, h, w, side]), x.sizes[3 - side]));
            for taps in rows.iter().flat_map(|&row| columns.iter().map(move |&column| [row, column])) {
                (0..x.sizes[1]).for_each(|c| visit([n, c, h, w], [n, c, taps[0].0, taps[1].0], taps));
            }
        }
    }

    /// The result.
    pub fn forward(&self, x: &Array, grid: &Array) -> Array {
        let mut y = Array::filled(&[x.sizes[0], x.sizes[1], grid.sizes[1], grid.sizes[2]], 0.0);
        self.for_terms(x, grid, |to, from, [row, column]| *y.at_mut(&to) += row.1 * column.1 * x.at(&from));
        y
    }

    /// The gradients of `x` and of the grid.
    pub fn backward(&self, x: &Array, grid: &Array, dy: &Array) -> (Array, Array) {
        let (mut dx, mut dgrid) = (x.map(|_| 0.0), grid.map(|_| 0.0));
        self.for_terms(x, grid, |to @ [n, _, h, w], from, [row, column]| {
            *dx.at_mut(&from) += row.1 * column.1 * dy.at(&to);
            *dgrid.at_mut(&[n, h, w, 0]) += row.1 * column.2 * x.at(&from) * dy.at(&to);
            *dgrid.at_mut(&[n, h, w, 1]) += row.2 * column.1 * x.at(&from) * dy.at(&to);
        });
        (dx, dgrid)
    }
}

/// `[u, v, 1]` at each point of a grid, as `[height, width, 3]`.
fn homogeneous(sizes: &[usize], align_corners: bool) -> Array {
    let along = |index: usize, size: usize| match size {
        1 => 0.0,
        _ if align_corners => 2.0 * index as f64 / (size - 1) as f64 - 1.0,
        _ => (2 * index + 1) as f64 / size as f64 - 1.0,
    };
    Array::from_fn(&[sizes[0], sizes[1], 3], |at| [along(at[1], sizes[1]), along(at[0], sizes[0]), 1.0][at[2]])
}

/// The grid of the matrices `theta`, with this height and width.
pub fn affine_grid(theta: &Array, sizes: [usize; 2], align_corners: bool) -> Array {
    let points = homogeneous(&sizes, align_corners);
    Array::from_fn(&[theta.sizes[0], sizes[0], sizes[1], 2], |at| {
        (0..3).map(|term| theta.at(&[at[0], at[3], term]) * points.at(&[at[1], at[2], term])).sum()
    })
}

/// The gradient of those matrices.
pub fn affine_grid_backward(dgrid: &Array, align_corners: bool) -> Array {
    let points = homogeneous(&dgrid.sizes[1..], align_corners);
    Array::from_fn(&[dgrid.sizes[0], 2, 3], |at| {
        let terms = indices(&dgrid.sizes[1..3]);
        terms.map(|point| dgrid.at(&[at[0], point[0], point[1], at[1]]) * points.at(&[point[0], point[1], at[2]])).sum()
    })
}
