//! Local response normalisation.

use kernite::op;

use crate::Array;

/// The settings of `y = x * (k + alpha / window * sum of x^2)^-beta`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are those of the formula")]
pub struct Lrn {
    pub window: usize,
    pub alpha: f64,
    pub beta: f64,
    pub k: f64,
}

impl Lrn {
    /// The same settings in Kernite's terms.
    pub fn operation(&self) -> op::Lrn {
        op::Lrn::new(self.window).alpha(self.alpha).beta(self.beta).k(self.k)
    }

    /// The output.
    pub fn forward(&self, x: &Array) -> Array {
        x.zip(&self.bases(x), |x, base| x * base.powf(-self.beta))
    }

    /// The gradient of `x`.
    pub fn backward(&self, x: &Array, dy: &Array) -> Array {
        let bases = self.bases(x);
        let mut dx = dy.zip(&bases, |dy, base| dy * base.powf(-self.beta));
        for (at, base) in bases.values.iter().enumerate() {
            let of_base = dy.values[at] * x.values[at] * -self.beta * base.powf(-self.beta - 1.0);
            for near in self.neighbours(x, at) {
                dx.values[near] += of_base * self.alpha / self.window as f64 * 2.0 * x.values[near];
            }
        }
        dx
    }

    fn bases(&self, x: &Array) -> Array {
        let squares = |at| self.neighbours(x, at).map(|near| x.values[near].powi(2)).sum::<f64>();
        let values = (0..x.values.len()).map(|at| self.k + self.alpha / self.window as f64 * squares(at)).collect();
        Array { sizes: x.sizes.clone(), values }
    }

    /// The row-major positions in the window of the element at position `at`.
    fn neighbours(&self, x: &Array, at: usize) -> impl Iterator<Item = usize> + use<> {
        let (channels, pixels) = (x.sizes[1], x.sizes[2..].iter().product::<usize>());
        let channel = at / pixels % channels;
        let window = channel.saturating_sub((self.window - 1) / 2)..channels.min(channel + self.window / 2 + 1);
        window.map(move |near| at + near * pixels - channel * pixels)
    }
}
