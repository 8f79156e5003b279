//! The operands of a convolution as batches of images: see `kernels/images.h`.

use crate::gpu::engines::walk::{channel_lanes, channels_are_inner, dividing};
use crate::gpu::engines::{Context, best, expression, require};
use crate::gpu::launch::{Factor, KernelLaunch, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::nest::Axes;
use crate::op::pointwise::Program;
use crate::op::reduce::{self, ReduceProblem};
use crate::op::window::ImageStrides;
use crate::op::{Problem, Reduction};
use crate::{DType, TensorDesc};

pub(super) fn require_two_dimensions(problem: &ConvProblem) -> Result<(), String> {
    let geometry = &problem.geometry;
    require!(
        [geometry.input, geometry.output, geometry.window].iter().all(|sizes| sizes[0] == 1),
        "needs 1-D or 2-D images"
    );
    require!(geometry.pad[0] == 0, "needs 1-D or 2-D images");
    Ok(())
}

/// The last two of three spatial axes.
pub(super) fn pair<T>([_, h, w]: [T; 3]) -> [T; 2] {
    [h, w]
}

/// Images in groups. A filter is one too, with an image for each output channel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Images {
    pub dtype: DType,
    pub place: Place,
    pub groups: usize,
    /// With each slice of a volume as one.
    pub count: usize,
    pub slices: usize,
    /// In each group.
    pub channels: usize,
    pub size: [usize; 2],
    pub strides: ConvStrides,
    /// Pixel 0 is the last in memory.
    pub is_mirrored: bool,
    /// The stride along a row is compiled in, which turns a row's addresses into constants. A unit stride always is.
    pub is_pinned: bool,
}

impl Images {
    /// The operand in `slot`: the input, the filter or the output of the forward pass.
    pub fn of(problem: &ConvProblem, slot: usize) -> Self {
        let ConvProblem { dtype, batch, groups, channels, filters, geometry, .. } = *problem;
        let (count, channels, size, strides) = match slot {
            slot::X => (batch, channels, geometry.input, problem.x),
            slot::Y => (batch, filters, geometry.output, problem.y),
            _ => (filters, channels, geometry.window, problem.w),
        };
        let is_mirrored = slot == slot::W && problem.flip;
        Self {
            dtype,
            place: slot.into(),
            groups,
            count: count * size[0],
            slices: size[0],
            channels,
            size: pair(size),
            strides,
            is_mirrored,
            is_pinned: false,
        }
    }

    /// The same pixels with images and channels exchanged.
    pub fn transposed(self) -> Self {
        let strides = ConvStrides { outer: self.strides.channel, channel: self.strides.outer, ..self.strides };
        Self { count: self.channels * self.slices, channels: self.count / self.slices, strides, ..self }
    }

    pub fn mirrored(self) -> Self {
        Self { is_mirrored: !self.is_mirrored, ..self }
    }

    /// Groups of one channel, as the channels of one group.
    pub fn depthwise(self, context: Context<'_>) -> Self {
        let strides = ConvStrides { group: 0, channel: self.strides.group, ..self.strides };
        Self { groups: 1, channels: self.groups, strides, is_pinned: !context.device.is_processor(), ..self }
    }

    /// The same sizes without gaps, with the channels innermost.
    pub fn packed(self, dtype: DType, place: Place) -> Self {
        let (pixel, [rows, columns]) = (self.channels, self.size);
        let outer = rows * columns * pixel;
        let strides =
            ConvStrides { outer, group: self.count * outer, channel: 1, spatial: [0, columns * pixel, pixel] };
        Self { dtype, place, strides, ..self }
    }

    pub fn len(&self) -> usize {
        self.groups * self.count * self.channels * self.size[0] * self.size[1]
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// `[copies, groups, images, channels, rows, columns]`, in memory order even if it is mirrored.
    pub fn desc(&self, copies: usize) -> Result<TensorDesc, String> {
        let ConvStrides { outer, group, channel, spatial: [_, h, w] } = self.strides;
        let sizes = [copies, self.groups, self.count, self.channels, self.size[0], self.size[1]];
        TensorDesc::strided(self.dtype, &sizes, &[self.len(), group, outer, channel, h, w])
            .map_err(|error| error.to_string())
    }

    fn image_strides(&self) -> ImageStrides {
        ImageStrides { batch: self.strides.outer, channel: self.strides.channel, spatial: self.strides.spatial }
    }

    pub fn channels_are_inner(&self) -> bool {
        channels_are_inner(self.image_strides())
    }

    /// The widest vector of channels, up to `most`.
    pub fn channel_lanes(&self, most: usize) -> usize {
        dividing(channel_lanes(most, self.channels, &[self.image_strides()]), [self.strides.group])
    }

    /// The widest vector along a row, for runs of `run` columns.
    pub fn column_lanes(&self, run: usize, context: Context<'_>) -> usize {
        let ConvStrides { outer, group, channel, spatial: [slice, row, column] } = self.strides;
        let fits = context.aligned && column == 1 && !self.is_mirrored;
        if fits { dividing(16 / self.dtype.size(), [run, self.size[1], outer, group, channel, slice, row]) } else { 1 }
    }

    /// Adds the images as the input `name`.
    pub fn bind(&self, name: &'static str, launch: KernelLaunch) -> KernelLaunch {
        self.shape(name, launch.input(name, self.dtype, self.place))
    }

    fn shape(&self, name: &str, launch: KernelLaunch) -> KernelLaunch {
        let ConvStrides { outer, group, channel, spatial: [d, h, w] } = self.strides;
        let (sign, last) = (if self.is_mirrored { -1 } else { 1 }, (self.size[0] - 1) * h + (self.size[1] - 1) * w);
        let values = [
            ("start", if self.is_mirrored { last } else { 0 }),
            ("g", group),
            ("n", outer),
            ("c", channel),
            ("images", self.count),
            ("channels", self.channels),
            ("rows", self.size[0]),
            ("columns", self.size[1]),
        ];
        let launch =
            values.into_iter().fold(launch, |launch, (part, value)| launch.index(format!("{name}_{part}"), value));
        let launch = match self.slices {
            1 => launch.define(format!("{name}_slices"), 1).define(format!("{name}_d"), 0),
            slices => launch.index(format!("{name}_slices"), slices).index(format!("{name}_d"), d),
        };
        let launch = launch.signed(format!("{name}_h"), sign * h as isize);
        match sign * w as isize {
            stride if stride == 1 || (self.is_pinned && w < 1 << 16) => launch.define(format!("{name}_w"), stride),
            stride => launch.signed(format!("{name}_w"), stride),
        }
    }
}

/// A kernel that uses `images.h`.
pub(super) fn kernel(name: &'static str, text: &'static str, dtype: DType) -> KernelLaunch {
    KernelLaunch::new(name, text, dtype.accumulator())
        .header(include_str!("../../kernels/edges.h"))
        .header(include_str!("../../kernels/images.h"))
}

/// Images that are written, and what happens to each sum on the way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub images: Images,
    pub blend: (Factor, Factor),
    epilogue: Option<Program<ConvStrides>>,
}

impl Target {
    pub fn of(problem: &ConvProblem) -> Self {
        let slot = match problem.pass {
            Pass::Forward => slot::Y,
            Pass::BackwardData => slot::X,
            Pass::BackwardFilter => slot::W,
        };
        let blend = (Factor::Alpha(slot), Factor::Beta(slot));
        Self { images: Images::of(problem, slot), blend, epilogue: problem.epilogue }
    }

    pub fn depthwise(self, context: Context<'_>) -> Self {
        let as_one_group = |strides| Images { strides, ..self.images }.depthwise(context).strides;
        let epilogue = self.epilogue.map(|program| program.laid_out(as_one_group));
        Self { images: self.images.depthwise(context), epilogue, ..self }
    }

    /// Workspace for `splits` partial sums of a filter gradient. Split `s` of group `g` is group `s * groups + g`.
    pub fn partials(&self, splits: usize, recipe: &mut Recipe) -> Self {
        let real = self.images.dtype.accumulator();
        let images = self.images.packed(real, recipe.workspace(splits * self.images.len() * real.size()));
        Self { images, blend: (1.0.into(), 0.0.into()), ..*self }
    }

    /// Adds the launches that sum what [`partials`](Self::partials) holds into this target.
    pub fn sum(&self, partials: &Self, splits: usize, recipe: &mut Recipe, context: Context<'_>) -> Result<(), String> {
        let (x, y) = (partials.images.desc(splits)?, self.images.desc(1)?);
        let sum = Problem::Reduce(ReduceProblem { reduction: Reduction::Sum, axes: Axes::of([0]), x, y });
        let total =
            Binding { slot: reduce::slot::Y, place: self.images.place, alpha: self.blend.0, beta: self.blend.1 };
        recipe.append(best(&sum, context)?, &[Binding::plain(reduce::slot::X, partials.images.place), total]);
        Ok(())
    }

    /// Adds what `STORE_RESULTS` needs, for vectors of `channels` channels or of `columns` columns.
    pub fn bind(&self, launch: KernelLaunch, channels: usize, columns: usize) -> KernelLaunch {
        let Images { dtype, place, .. } = self.images;
        let mut launch = (self.images.shape("out", launch).output("out", dtype, place))
            .blend_factors("out", self.blend.0, self.blend.1)
            .rarely_blends("out")
            .expression(self.epilogue.as_ref(), dtype)
            .define("OUT_CHANNELS", channels)
            .define("OUT_COLUMNS", columns);
        for (name, input) in expression::inputs(self.epilogue.as_ref()) {
            let ConvStrides { outer, group, channel, spatial: [d, h, w] } = input.layout;
            let (step, across) = if channels > 1 { (channel, w) } else { (w, channel) };
            launch = (Images { strides: input.layout, ..self.images }.shape(name, launch))
                .flag(format!("{name}_has_pixels"), [outer, d, h, w] != [0; 4])
                .reads(name, channels * columns, step, &[outer, group, d, h, across]);
        }
        launch
    }
}
