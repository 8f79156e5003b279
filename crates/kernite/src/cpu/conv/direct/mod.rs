//! Implicit GEMM: the plain sum of products, with the source addressed through tables instead of unfolded.

pub(super) mod filter_gradient;
pub(super) mod forward;

use super::correlation::{Correlation, Operand};
use super::panels::FilterMatrix;
use super::patch::{Layout, Patch};
use crate::cpu::blocks::Cut;
use crate::cpu::cost::{self, Registers};

/// The most rows of a planar patch that one product reads. Each is a line that must stay in the first-level cache.
const PLANE_ROWS: usize = 128;

/// What the lanes of a vector hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lanes {
    /// Neighbouring channels of the target.
    Filters,
    /// The same channel of neighbouring groups, for groups too small to fill a vector.
    Groups,
}

/// What every way of cutting up one correlation shares.
#[derive(Clone, Copy, Debug)]
struct Shape {
    correlation: Correlation,
    registers: Registers,
    lanes: Lanes,
    matrix: FilterMatrix,
    /// Each piece is as many groups as share a vector.
    groups: Cut,
    /// The elements that a channel takes in scratch memory.
    unit: usize,
    /// In elements.
    panel_width: usize,
}

impl Shape {
    fn new(correlation: &Correlation, registers: Registers, lanes: Lanes) -> Self {
        let unit = if lanes == Lanes::Groups { registers.lanes } else { 1 };
        Self {
            correlation: *correlation,
            registers,
            lanes,
            matrix: FilterMatrix::new(correlation, unit),
            groups: Cut { len: correlation.groups, size: unit },
            unit,
            panel_width: registers.panel_width(correlation.filters * unit),
        }
    }

    /// The target's channels in a panel.
    fn panel_filters(&self) -> usize {
        self.panel_width / self.unit
    }

    /// The elements that a buffer may hold.
    fn buffer_len(&self) -> usize {
        cost::BUFFER_BYTES / self.registers.lane_bytes
    }

    /// The patch of the source for blocks of `size` and `channels`, in a forward pass or for the filter's gradient.
    fn patch(&self, size: [usize; 4], channels: usize, is_forward: bool) -> Patch {
        let Correlation { source, slides, .. } = self.correlation;
        let is_plain = self.correlation.is_wide() && !slides.iter().any(|slide| slide.has_padding());
        // Transposing it pays where that lets a deep product serve many filters.
        let is_deep_product = self.correlation.taps() == 1
            && slides[3].step == 1
            && self.correlation.filters.min(self.correlation.channels) > PLANE_ROWS;
        let layout = match self.lanes {
            Lanes::Groups => Layout::Groups,
            Lanes::Filters if is_plain && is_forward && source.channel <= 1 => Layout::InPlace,
            Lanes::Filters if is_forward && is_deep_product => Layout::Pixels,
            Lanes::Filters if source.channel != 1 && slides[3].source > 1 => Layout::Planes,
            Lanes::Filters => Layout::Pixels,
        };
        Patch::new(self.correlation.source_image(), layout, size, channels, self.registers)
    }

    /// The cost of moving `filters` channels of the target for a block of `size`.
    fn target_cost(&self, size: [usize; 4], filters: usize) -> f64 {
        let target: &Operand = &self.correlation.target;
        let pixels: usize = size.iter().product();
        let run = if target.axes[2] == size[3] * target.axes[3] { size[2] * size[3] } else { size[3] };
        let row = (run, target.axes[3]);
        let each = match self.lanes {
            Lanes::Filters => cost::transfer(self.registers, (filters, target.channel), row),
            Lanes::Groups => target.groups_cost(self.registers, (filters, self.groups.len), row),
        };
        cost::CALL + (pixels / run) as f64 * each
    }
}

/// One table for full pieces of a cut and one for its last piece.
struct Tables {
    full: Vec<usize>,
    last: Vec<usize>,
    full_size: usize,
}

impl Tables {
    fn new(cut: Cut, make: impl Fn(usize) -> Vec<usize>) -> Self {
        Self { full: make(cut.size), last: make(cut.len % cut.size), full_size: cut.size }
    }

    fn get(&self, size: usize) -> &[usize] {
        if size == self.full_size { &self.full } else { &self.last }
    }
}
