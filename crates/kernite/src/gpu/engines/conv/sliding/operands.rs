//! A pass as `sliding.cu` sees it, whatever its tile.

use std::array::from_fn;

use crate::DType;
use crate::gpu::engines::conv::phase::Gather;
use crate::gpu::engines::conv::staging::Layout;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::{Context, require};
use crate::gpu::launch::KernelLaunch;
use crate::op::conv::{ConvProblem, Pass, slot};

/// A pixel has a bit for each tap of the depth and each phase of the width.
const PRESENCE_BITS: usize = 32;

pub(super) struct Operands {
    pub dtype: DType,
    gather: Gather,
    source_slot: usize,
    pub source: Layout,
    pub output: Output,
    /// The groups of the filter that make one group of the images.
    merged: usize,
    /// The stride phases, along the height and the width, that are channels to the products: the source's, and the
    /// output's.
    pub fold: [usize; 2],
    pub unfold: [usize; 2],
    /// The output's pixels that are missing from the first folded one, along the height and the width.
    skipped: [usize; 2],
    /// Where the first result's window begins in the source.
    pub lower: [isize; 3],
    pub results: [usize; 3],
    pub is_source_in_vectors: bool,
    pub is_filter_in_vectors: bool,
}

impl Operands {
    /// The kernel reads the images of `plain`, and the filter of `folded`: the same problem at stride 1, or with more
    /// groups.
    pub fn new(plain: &ConvProblem, folded: &ConvProblem, context: Context<'_>) -> Result<Self, String> {
        let (gather, geometry) = (Gather::of(folded)?, &plain.geometry);
        let [deep, down, across] = geometry.stride;
        require!(deep == 1, "needs stride 1 along the depth");
        require!(geometry.dilation[1] == 1 || geometry.window[1] == 1, "takes no dilation along the height");
        require!(geometry.window[0] * across <= PRESENCE_BITS, "takes windows up to {PRESENCE_BITS} deep");
        let pad: [usize; 3] = from_fn(|axis| geometry.pad[axis] - folded.geometry.pad[axis]);
        let lower = gather.axes.each_ref().map(|axis| axis.reach(&axis.phases[0]).0);
        let (source, lanes) = (Layout::of(plain, gather.source_slot), 16 / plain.dtype.size());
        let filter = Layout::of(folded, slot::W);
        let has_vectors = |layout: &Layout, axis: usize| {
            context.aligned && layout.sizes[axis].is_multiple_of(lanes) && layout.has_lines_along(axis, lanes)
        };
        let forward = Self {
            dtype: plain.dtype,
            source_slot: gather.source_slot,
            gather,
            source,
            output: Output::of(plain, context.aligned),
            merged: folded.groups / plain.groups,
            fold: [down, across],
            unfold: [1; 2],
            skipped: [0; 2],
            lower: from_fn(|axis| lower[axis] - pad[axis] as isize),
            results: geometry.output,
            is_source_in_vectors: has_vectors(&source, 2) && down * across == 1,
            is_filter_in_vectors: has_vectors(&filter, 2),
        };
        let first = |axis: usize| pad[axis] / geometry.stride[axis];
        Ok(match plain.pass {
            Pass::Forward => forward,
            _ => Self {
                fold: [1; 2],
                unfold: [down, across],
                skipped: [pad[1] % down, pad[2] % across],
                lower: from_fn(|axis| lower[axis] + first(axis) as isize),
                results: from_fn(|axis| {
                    (geometry.input[axis] + pad[axis]).div_ceil(geometry.stride[axis]) - first(axis)
                }),
                is_source_in_vectors: has_vectors(&source, 2),
                is_filter_in_vectors: has_vectors(&filter, 0),
                ..forward
            },
        })
    }

    pub fn window(&self) -> [usize; 3] {
        self.gather.window
    }

    pub fn unfolds(&self) -> bool {
        self.unfold != [1; 2]
    }

    pub fn stores_planes(&self) -> bool {
        self.output.access(1).along_rows && !self.unfolds()
    }

    /// Images and strips start at multiples of this, so that planes can be stored in vectors.
    pub fn alignment(&self) -> usize {
        let is_in_fours =
            self.output.access(4).vector == 4 && self.results[2].is_multiple_of(4) && self.output.strides.rows[3] == 1;
        if self.stores_planes() && is_in_fours { 4 } else { 1 }
    }

    /// The channels that a product sums over.
    pub fn depth(&self) -> usize {
        self.source.sizes[2] * self.fold[0] * self.fold[1]
    }

    pub fn columns(&self) -> usize {
        self.output.columns * self.unfold[0] * self.unfold[1]
    }

    fn dilation(&self, axis: usize) -> usize {
        self.gather.axes[axis].source_step.unsigned_abs()
    }

    /// The pixels that a window reaches past its first, along the width.
    pub fn halo(&self) -> usize {
        (self.window()[2] - 1) * self.dilation(2)
    }

    /// The least distance between images side by side. One's right padding may be the next one's left.
    pub fn least_pitch(&self) -> usize {
        let (results, lower) = (self.results[2], self.lower[2]);
        let reach = results + self.halo();
        let shared = (self.source.sizes[5] as isize - lower).max(reach as isize + lower);
        if self.fold[1] > 1 { reach } else { shared.clamp(results as isize, reach as isize) as usize }
    }

    /// The bytes between the filter's elements that neighbouring threads load.
    pub fn filter_spacing(&self) -> usize {
        self.dtype.size() * if self.is_filter_in_vectors { 1 } else { self.gather.filter.outer.max(1) }
    }

    pub fn bind(&self, mut launch: KernelLaunch) -> KernelLaunch {
        let (source, filter, mut filter_start) = (&self.source.strides, &self.gather.filter, 0);
        for (axis, name) in ["d", "h", "w"].into_iter().enumerate() {
            let (taps, step) = (self.window()[axis], filter.spatial[axis]);
            // The kernel counts taps in the source's order.
            let is_mirrored = self.gather.axes[axis].source_step < 0;
            filter_start += if is_mirrored { (taps - 1) * step } else { 0 };
            launch = launch
                .define(format!("WINDOW_{}", name.to_uppercase()), taps)
                .signed(format!("filter_{name}"), if is_mirrored { -(step as isize) } else { step as isize })
                .signed(format!("lower_{name}"), self.lower[axis])
                .index(format!("size_{name}"), self.source.sizes[3 + axis])
                .index_or_one(format!("source_{name}"), source.spatial[axis]);
        }
        for (axis, name) in ["H", "W"].into_iter().enumerate() {
            launch = launch
                .define(format!("FOLD_{name}"), self.fold[axis])
                .define(format!("UNFOLD_{name}"), self.unfold[axis])
                .index(format!("skipped_{}", name.to_lowercase()), self.skipped[axis]);
        }
        launch
            .when(self.unfolds(), |launch| launch.define("UNFOLDED_CHANNELS", self.output.columns))
            .define("MERGED", self.merged)
            .define("GROUP_COLUMNS", if self.merged > 1 { self.columns() / self.merged } else { 1 })
            .define("CHANNELS", self.source.sizes[2])
            .define("DILATION_W", self.dilation(2))
            .flag("SOURCE_IN_VECTORS", self.is_source_in_vectors)
            .flag("FILTER_IN_VECTORS", self.is_filter_in_vectors)
            .input("source", self.dtype, self.source_slot)
            .index("source_n", source.outer)
            .index("source_group", source.group)
            .index_or_one("source_channel", source.channel)
            .input("filter", self.dtype, slot::W)
            .index("filter_start", filter_start)
            .index("filter_group", filter.group)
            .index_or_one("filter_channel", filter.channel)
            .index("filter_column", filter.outer)
            .index("filter_columns", self.columns())
            .index("batch", self.source.sizes[0])
            .index("dilation_d", self.dilation(0))
            .divisor("result_d", self.results[0])
            .divisor("result_h", self.results[1])
            .index("result_w", self.results[2])
            .divisor("groups", self.output.groups)
    }
}
