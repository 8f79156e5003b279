//! The convolutions of a client's network, and guessing from those so far which will follow.
//!
//! A client shows its layers one at a time, and waits for each one's kernels. But networks repeat their blocks: after a
//! change of width, the next layers are mostly the last few again, at that width.

use std::cmp::Ordering;
use std::collections::VecDeque;

use kernite::TensorDesc;
use kernite::op::Conv;

/// Enough for a block or two.
const REMEMBERED: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Forward,
    BackwardData,
    BackwardFilter,
}

/// A convolution, with the tensors of its forward pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub conv: Conv,
    pub x: TensorDesc,
    pub w: TensorDesc,
    pub y: TensorDesc,
}

impl Layer {
    /// Of the input and of the output.
    fn widths(&self) -> [usize; 2] {
        [self.x.sizes()[1], self.y.sizes()[1]]
    }

    fn window(&self) -> &[usize] {
        &self.w.sizes()[2..]
    }

    /// As in squeeze-and-excitation.
    pub fn is_on_one_pixel(&self) -> bool {
        self.y.sizes()[2..].iter().all(|&size| size == 1)
    }

    /// What tells its place in a block, at any width.
    fn role(&self) -> (&[usize], Ordering, bool) {
        let [channels, filters] = self.widths();
        (self.window(), filters.cmp(&channels), self.is_on_one_pixel())
    }

    /// This layer with `conv` for its settings and its widths times `new / old`, on images like `image`.
    fn scaled(&self, conv: Conv, [new, old]: [usize; 2], image: &TensorDesc) -> Option<Self> {
        let scale = |width: usize| width.checked_mul(new).filter(|it| it.is_multiple_of(old))?.checked_div(old);
        let [channels, filters] = [scale(self.widths()[0])?, scale(self.widths()[1])?];
        let groups = if self.w.sizes()[1] == 1 { channels } else { self.widths()[0].checked_div(self.w.sizes()[1])? };
        let tensor = |outer: [usize; 2], inner: &[usize]| {
            let desc = TensorDesc::new(image.dtype(), &[&outer, inner].concat()).ok()?;
            Some(if image.strides()[1] == 1 { desc.channels_last() } else { desc })
        };
        let pixels = if self.is_on_one_pixel() { self.x.sizes() } else { image.sizes() };
        let x = tensor([image.sizes()[0], channels], &pixels[2..])?;
        let (w, conv) = (tensor([filters, channels.checked_div(groups)?], self.window())?, conv.groups(groups));
        Some(Self { y: *conv.forward(&x, &w).ok()?.output(), conv, x, w })
    }
}

/// The last layers whose forward passes were planned.
pub struct Network(VecDeque<Layer>);

impl Network {
    pub const fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Adds `layer`, and gives the layers that are likely to follow it.
    pub fn extend(&mut self, layer: &Layer) -> Vec<Layer> {
        let peer = self.0.iter().rfind(|earlier| earlier.role() == layer.role()).map(|peer| peer.widths()[1]);
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(layer.clone());
        let [channels, filters] = layer.widths();
        let Some(old) = peer.filter(|_| filters != channels && !layer.is_on_one_pixel()) else { return Vec::new() };
        let mut guesses = Vec::new();
        for earlier in &self.0 {
            // The same window serves within a stage, and to leave it.
            let strides: &[usize] = if earlier.window().iter().any(|&taps| taps > 1) { &[1, 2] } else { &[1] };
            for &stride in strides {
                let conv = earlier.conv.clone().stride(vec![stride; earlier.window().len()]);
                let guess = earlier.scaled(conv, [filters, old], &layer.y);
                guesses.extend(guess.filter(|guess| !guesses.contains(guess) && !self.0.contains(guess)));
            }
        }
        guesses
    }
}

#[cfg(test)]
mod tests {
    use kernite::DType;

    use super::*;

    fn layer([channels, filters]: [usize; 2], size: usize, taps: usize, stride: usize) -> Layer {
        let groups = if taps > 1 { channels } else { 1 };
        let tensor = |sizes: [usize; 4]| TensorDesc::new(DType::F16, &sizes).unwrap().channels_last();
        let (x, w) = (tensor([8, channels, size, size]), tensor([filters, channels / groups, taps, taps]));
        let conv = Conv::new().stride([stride; 2]).padding([taps / 2; 2]).groups(groups);
        Layer { y: *conv.forward(&x, &w).unwrap().output(), conv, x, w }
    }

    #[test]
    fn a_new_width_brings_the_last_block_at_that_width() {
        let block = |width, size| {
            let wide = 6 * width;
            let filters = [1, 2].map(|stride| layer([wide; 2], size, 3, stride));
            [[layer([width, wide], size, 1, 1), layer([wide, width], size, 1, 1)], filters].concat()
        };
        let mut network = Network::new();
        assert!(block(24, 56).iter().all(|layer| network.extend(layer).is_empty()));
        let guesses = network.extend(&layer([144, 40], 28, 1, 1));
        assert_eq!(guesses, block(40, 28));
    }
}
