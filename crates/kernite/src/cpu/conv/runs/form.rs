//! A convolution as three matrices, in which pixels and taps play the same part.
//!
//! The input's position is `origin + pixel * stride + tap * dilation`. One side, the batch with the pixels or the
//! channels with the taps, lies along the lanes of a vector, and the other across them. So ten indices name every
//! product: the group, the filter, and each side's outer index and three spatial ones.

use std::array::from_fn;
use std::ops::Range;

use crate::cpu::blocks::staggered;
use crate::cpu::conv::correlation::{Correlation, Operand, Slide, common_factor};
use crate::cpu::gemm::runs::{ACROSS, ALONG, IMAGE};
use crate::op::conv::Pass;

pub(super) const INDICES: usize = 10;
pub(super) const GROUP: usize = 0;
pub(super) const FILTER: usize = 1;
/// The first of the four indices across the lanes, and of the four along them.
pub(super) const ROW: usize = 2;
pub(super) const LANE: usize = 6;

/// A number for each index.
pub(super) type Sizes = [usize; INDICES];

/// A range of each index.
pub(super) type Tile = [Range<usize>; INDICES];

/// Some positions of the input along each spatial axis.
pub(super) type Region = [Range<usize>; 3];

/// What lies along the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu::conv) enum Side {
    Taps,
    Pixels,
}

/// How tiles lie in scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// Whether the outer index along the lanes is the innermost, so that it lengthens the runs.
    pub interleaved: bool,
    /// Whether short gaps between windows are copied too, so that a row of the input moves as one run.
    pub keeps_gaps: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Form {
    pub correlation: Correlation,
    pub side: Side,
    pub layout: Layout,
    pub written: usize,
    pub sizes: Sizes,
    /// Each with the rows as its targets and the lanes as its taps.
    pub slides: [Slide; 3],
    pub operands: [Operand; 3],
    /// In each tensor. The image's spatial ones step from one position to the next.
    pub strides: [Sizes; 3],
}

/// Whether `matrix` has `index`.
pub(super) fn has(matrix: usize, index: usize) -> bool {
    match matrix {
        IMAGE => index != FILTER,
        ALONG => !(ROW..LANE).contains(&index),
        _ => index < LANE,
    }
}

/// `sizes` with 1 for the indices that `matrix` lacks.
pub(super) fn own(matrix: usize, sizes: Sizes) -> Sizes {
    from_fn(|index| if has(matrix, index) { sizes[index] } else { 1 })
}

pub(super) fn sizes_of(tile: &Tile) -> Sizes {
    from_fn(|index| tile[index].len())
}

impl Form {
    pub fn new(forward: &Correlation, pass: Pass, side: Side, layout: Layout) -> Self {
        let Correlation { groups, channels, filters, source, filter, target, .. } = *forward;
        let [[_, taps @ ..], pixels] = [forward.window(), forward.sizes()];
        let joined = |head: [usize; 2], pixels: [usize; 4], outer: usize, taps: &[usize]| -> Sizes {
            let window = [outer, taps[0], taps[1], taps[2]];
            let (rows, lanes) = if side == Side::Taps { (pixels, window) } else { (window, pixels) };
            from_fn(|index| match index {
                ..ROW => head[index],
                ROW..LANE => rows[index - ROW],
                _ => lanes[index - LANE],
            })
        };
        let image = (source, joined([source.group, 0], source.axes, source.channel, &source.axes[1..]));
        let filter = (filter, joined([filter.group, filter.axes[0]], [0; 4], filter.channel, &filter.axes[1..]));
        let target = (target, joined([target.group, target.channel], target.axes, 0, &[0; 3]));
        let matrices = if side == Side::Taps { [image, filter, target] } else { [image, target, filter] };
        let written = match (pass, side) {
            (Pass::BackwardData, _) => IMAGE,
            (Pass::Forward, Side::Taps) | (Pass::BackwardFilter, Side::Pixels) => ACROSS,
            (Pass::Forward, Side::Pixels) | (Pass::BackwardFilter, Side::Taps) => ALONG,
        };
        let turned = |slide: Slide| match side {
            Side::Taps => slide,
            Side::Pixels => {
                Slide { target: slide.taps, taps: slide.target, step: slide.dilation, dilation: slide.step, ..slide }
            }
        };
        Self {
            correlation: *forward,
            side,
            layout,
            written,
            sizes: joined([groups, filters], pixels, channels, &taps),
            slides: from_fn(|axis| turned(forward.slides[axis + 1])),
            operands: matrices.map(|(operand, _)| operand),
            strides: matrices.map(|(_, strides)| strides),
        }
    }

    /// The matrix that is the filter, and the first of its spatial indices.
    pub fn filter(&self) -> (usize, usize) {
        if self.side == Side::Taps { (ALONG, LANE + 1) } else { (ACROSS, ROW + 1) }
    }

    /// The indices that make up a run, from the innermost.
    pub fn run_order(&self) -> &'static [usize] {
        if self.layout.interleaved { &[LANE, LANE + 3, LANE + 2, LANE + 1] } else { &[LANE + 3, LANE + 2, LANE + 1] }
    }

    /// The least tile that has every product of `tile` whose position is in `region`.
    pub fn live(&self, mut tile: Tile, region: &Region) -> Option<Tile> {
        for (axis, slide) in self.slides.iter().enumerate() {
            let (rows, lanes) = (ROW + 1 + axis, LANE + 1 + axis);
            (tile[rows], tile[lanes]) = slide.cropped(&region[axis]).live(&tile[rows], &tile[lanes])?;
        }
        Some(tile)
    }

    /// The elements of a tensor.
    pub fn len(&self, matrix: usize) -> f64 {
        let mut sizes = own(matrix, self.sizes);
        for (axis, slide) in self.slides.iter().enumerate().filter(|_| matrix == IMAGE) {
            (sizes[ROW + 1 + axis], sizes[LANE + 1 + axis]) = (1, slide.source);
        }
        sizes.iter().map(|&size| size as f64).product()
    }

    /// The offset of a tile's first element in a tensor. A reversed filter has its last tap there.
    pub fn start(&self, matrix: usize, tile: &Tile) -> usize {
        let (filter, taps) = self.filter();
        let first =
            |index: usize| match self.correlation.reversed && matrix == filter && (taps..taps + 3).contains(&index) {
                true => self.sizes[index] - tile[index].end,
                false => tile[index].start,
            };
        (0..INDICES).map(|index| first(index) * self.strides[matrix][index]).sum()
    }

    /// The strides of each index in an image whose positions have the spatial lane indices' `strides`.
    pub fn stepped(&self, mut strides: Sizes) -> Sizes {
        for (axis, slide) in self.slides.iter().enumerate() {
            let position = strides[LANE + 1 + axis];
            strides[ROW + 1 + axis] = position.wrapping_mul(slide.step);
            strides[LANE + 1 + axis] = position.wrapping_mul(slide.dilation);
        }
        strides
    }

    /// Whether a staged image reaches outside the input along `axis`.
    pub fn is_padded(&self, axis: usize, tile: &Tile, image: &Staged) -> bool {
        let (slide, indices) = (&self.slides[axis], [ROW + 1 + axis, LANE + 1 + axis]);
        let [first, last] = [0, 1].map(|end| indices.map(|index| tile[index].start + end * (image.sizes[index] - 1)));
        slide.position(first[0], first[1]) < 0 || slide.position(last[0], last[1]) >= slide.source as isize
    }

    /// The positions that a tile of `sizes` meets along `axis`. A smaller tile never has more.
    pub fn phases(&self, axis: usize, sizes: &Sizes) -> Phases {
        let (slide, rows, lanes) = (&self.slides[axis], sizes[ROW + 1 + axis], sizes[LANE + 1 + axis]);
        let factor = common_factor(slide.step, slide.dilation);
        let (count, advance) = (slide.dilation / factor, slide.step / factor);
        let most = if self.layout.keeps_gaps && lanes > 1 { 2 * lanes } else { lanes - 1 };
        match count < rows && advance <= most {
            true => Phases { count, advance, len: (rows - 1) / count * advance + lanes },
            false => Phases { count: rows, advance: 0, len: lanes },
        }
    }

    /// Whether its layout differs from the one with neither option.
    pub fn is_distinct(&self) -> bool {
        let has_gaps = |slide: &Slide| slide.target > 1 && slide.taps > 1 && slide.step >= slide.taps * slide.dilation;
        (!self.layout.interleaved || self.sizes[LANE] > 1)
            && (!self.layout.keeps_gaps || self.slides.iter().any(has_gaps))
    }

    /// How `matrix` is held in scratch memory for a tile of `sizes`.
    pub fn staged(&self, matrix: usize, sizes: Sizes, element_bytes: usize) -> Staged {
        let (mut sizes, mut tensor) = (own(matrix, sizes), self.strides[matrix]);
        if matrix == IMAGE {
            tensor = self.stepped(tensor);
            for axis in 0..3 {
                let phases = self.phases(axis, &sizes);
                (sizes[ROW + 1 + axis], sizes[LANE + 1 + axis]) = (phases.count, phases.len);
            }
        }
        Staged::new(sizes, tensor, if matrix == ACROSS { &[] } else { self.run_order() }, element_bytes)
    }

    /// How a task holds its sums, for a tile of `sizes` and, if they are the image's, a region of `extent`.
    pub fn sums(&self, mut sizes: Sizes, extent: [usize; 3], element_bytes: usize) -> Staged {
        if self.written != IMAGE {
            return self.staged(self.written, sizes, element_bytes);
        }
        sizes[ROW + 1..LANE].fill(1);
        sizes[LANE + 1..].copy_from_slice(&extent);
        Staged::new(own(IMAGE, sizes), self.strides[IMAGE], self.run_order(), element_bytes)
    }
}

/// The positions that a tile meets along one axis, sorted so that a row's lanes are neighbours. Each is held once.
#[derive(Clone, Copy)]
pub(super) struct Phases {
    pub count: usize,
    /// How far apart the rows of one phase start.
    pub advance: usize,
    pub len: usize,
}

/// A block in scratch memory. Beyond its runs it keeps the tensor's order, so that moving it takes few loops.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    pub sizes: Sizes,
    pub strides: Sizes,
    pub tensor: Sizes,
    pub len: usize,
}

impl Staged {
    fn new(sizes: Sizes, tensor: Sizes, innermost: &[usize], element_bytes: usize) -> Self {
        let mut order: Sizes = from_fn(|index| index);
        order.sort_unstable_by_key(|&index| (tensor[index], index));
        let (mut strides, mut len) = ([0; INDICES], 1usize);
        let mut place = |index: usize, len: &mut usize| {
            strides[index] = *len;
            *len = len.saturating_mul(sizes[index]);
        };
        innermost.iter().for_each(|&index| place(index, &mut len));
        len = staggered(len.min(u32::MAX as usize), element_bytes);
        order.into_iter().filter(|index| !innermost.contains(index)).for_each(|index| place(index, &mut len));
        Self { sizes, strides, tensor, len }
    }

    /// Room for this block or any smaller one, however that is staggered, and for a vector at its last element.
    pub fn capacity(&self, lanes: usize) -> usize {
        self.len.saturating_add(self.len / 8 + lanes)
    }
}

/// The neighbours that a tile's lane indices have in both matrices, and which of those indices they take in.
pub(super) fn run(form: &Form, sizes: &Sizes, image: &Staged, along: &Staged) -> (usize, [bool; 4]) {
    let (mut len, mut is_taken) = (1usize, [false; 4]);
    for &index in form.run_order().iter().chain(&[LANE]) {
        if !is_taken[index - LANE] && (sizes[index] == 1 || [image.strides[index], along.strides[index]] == [len; 2]) {
            (len, is_taken[index - LANE]) = (len.saturating_mul(sizes[index]), true);
        }
    }
    (len, is_taken)
}
