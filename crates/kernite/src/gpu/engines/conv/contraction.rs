//! Every pass as an implicit matrix product whose indices are digits: the host's side of `contraction.h`.

use super::output::{Output, prefixed, vector_width};
use super::phase::{Gather, Phase, forward_axis};
use crate::DType;
use crate::gpu::engines::require;
use crate::gpu::launch::{Launch, Place};
use crate::op::conv::{ConvProblem, Pass, slot};

/// One digit of a row or a depth.
#[derive(Clone, Copy, Debug)]
struct Digit {
    size: usize,
    a: isize,
    /// Only for the depth.
    b: isize,
    /// The spatial axis that it moves along, and how far.
    moves: Option<(usize, isize)>,
}

/// `out[row, column] = sum over depth of a[row, depth] * b[depth, column]`, for each group.
#[derive(Clone, Debug)]
pub(super) struct Contraction {
    pub dtype: DType,
    pub output: Output,
    rows: [Digit; 4],
    depth: [Digit; 4],
    a: Place,
    a_start: isize,
    a_group: usize,
    b: Place,
    b_column: usize,
    b_group: usize,
    aligned: bool,
    fields: Fields,
    /// The bytes of both operands that are read at least once.
    pub input_bytes: f64,
}

/// Positions in the image as bit fields. The lowest says whether both the row and the depth exist.
#[derive(Clone, Copy, Debug, Default)]
struct Fields {
    /// What a step along each axis adds, or 0 where no position can fall outside.
    units: [u64; 3],
    origin: u64,
    limits: u64,
    guards: u64,
}

/// How a tile of an operand is copied.
#[derive(Clone, Copy, Debug)]
pub(super) struct Copying {
    pub along_depth: bool,
    pub vector: usize,
    /// The elements from one that is read to the next.
    pub spacing: usize,
}

impl Copying {
    /// Whether neighbouring threads read from the same sectors at all.
    pub fn is_coalesced(&self) -> bool {
        self.spacing <= 4
    }
}

/// A block's share of the product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub threads: usize,
}

/// One contraction, or one for each phase of a strided data gradient.
pub(super) fn lower(problem: &ConvProblem, aligned: bool) -> Result<Vec<Contraction>, String> {
    let output = Output::of(problem, aligned);
    if problem.pass == Pass::BackwardFilter {
        return Ok(vec![filter_gradient(problem, output)?]);
    }
    let gather = Gather::of(problem)?;
    gather.phases().map(|phases| gathering(problem, &gather, phases, output)).collect()
}

fn gathering(
    problem: &ConvProblem,
    gather: &Gather,
    phases: [Phase; 3],
    mut output: Output,
) -> Result<Contraction, String> {
    let (source, filter) = (&gather.source, &gather.filter);
    let mut rows = [Digit::new(problem.batch, source.outer as isize, 0, None); 4];
    let mut depth = [Digit::new(gather.depth, source.channel as isize, filter.channel as isize, None); 4];
    let (mut a_start, mut b_start) = (0, 0);
    for (i, (axis, phase)) in gather.axes.iter().zip(phases).enumerate() {
        let (pitch, stride) = (source.spatial[i] as isize, axis.stride as isize);
        rows[i + 1] = Digit::new(phase.results, stride * pitch, 0, Some((i, stride)));
        let tap_stride = (axis.tap_step * filter.spatial[i]) as isize;
        depth[i + 1] = Digit::new(phase.taps, axis.source_step * pitch, tap_stride, Some((i, axis.source_step)));
        a_start += phase.source * pitch;
        b_start += phase.tap * filter.spatial[i];
        output.place = output.place.plus(phase.first * output.strides.rows[i + 1] * problem.dtype.size());
        output.row_sizes[i + 1] = phase.results;
        output.strides.rows[i + 1] *= if phase.results > 1 { axis.spacing } else { 0 };
    }
    output.is_interleaved = gather.axes[2].phases.len() > 1;
    if is_innermost(source.channel, source.spatial) {
        depth.rotate_left(1);
    }
    let sizes = gather.axes.each_ref().map(|axis| axis.source_size);
    let [taps, pixels] =
        [depth.map(|digit| digit.size), rows.map(|digit| digit.size)].map(|sizes| sizes.iter().product::<usize>());
    let read = (problem.batch * gather.depth * sizes.iter().product::<usize>()).min(taps.saturating_mul(pixels));
    Ok(Contraction {
        dtype: problem.dtype,
        output,
        rows,
        depth,
        a: gather.source_slot.into(),
        a_start,
        a_group: source.group,
        b: Place::from(slot::W).plus(b_start * problem.dtype.size()),
        b_column: filter.outer,
        b_group: filter.group,
        aligned: output.aligned,
        fields: Fields::new(phases.map(|phase| phase.source), sizes, &[rows, depth].concat())?,
        input_bytes: ((read + taps * output.columns) * problem.groups * problem.dtype.size()) as f64,
    })
}

fn filter_gradient(problem: &ConvProblem, mut output: Output) -> Result<Contraction, String> {
    let (x, y, geometry) = (&problem.x, &problem.y, &problem.geometry);
    let mut rows = [Digit::new(problem.channels, x.channel as isize, 0, None); 4];
    let mut depth = [Digit::new(problem.batch, x.outer as isize, y.outer as isize, None); 4];
    let mut origin = [0; 3];
    for i in 0..3 {
        let (axis, pitch, stride) = (forward_axis(problem, i), x.spatial[i] as isize, geometry.stride[i] as isize);
        rows[i + 1] = Digit::new(geometry.window[i], axis.source_step * pitch, 0, Some((i, axis.source_step)));
        depth[i + 1] = Digit::new(geometry.output[i], stride * pitch, y.spatial[i] as isize, Some((i, stride)));
        origin[i] = axis.phases[0].source;
    }
    if is_innermost(x.channel, x.spatial) {
        rows.rotate_left(1);
        output.row_sizes.rotate_left(1);
        output.strides.rows.rotate_left(1);
    }
    let pixels: usize = prefixed(problem.batch, geometry.output).iter().product();
    let read = (problem.batch * geometry.input_pixels()).min(pixels.saturating_mul(geometry.taps())) * problem.channels;
    Ok(Contraction {
        dtype: problem.dtype,
        output,
        rows,
        depth,
        a: slot::X.into(),
        a_start: (0..3).map(|i| origin[i] * x.spatial[i] as isize).sum(),
        a_group: x.group,
        b: slot::Y.into(),
        b_column: y.channel,
        b_group: y.group,
        aligned: output.aligned,
        fields: Fields::new(origin, geometry.input, &[rows, depth].concat())?,
        input_bytes: ((read + pixels * problem.filters) * problem.groups * problem.dtype.size()) as f64,
    })
}

fn is_innermost(channel: usize, spatial: [usize; 3]) -> bool {
    spatial.iter().all(|&stride| stride == 0 || stride > channel)
}

impl Digit {
    fn new(size: usize, a: isize, b: isize, moves: Option<(usize, isize)>) -> Self {
        if size > 1 { Self { size, a, b, moves } } else { Self { size, a: 0, b: 0, moves: None } }
    }

    fn position(&self, fields: &Fields) -> u64 {
        self.moves.map_or(0, |(axis, step)| fields.units[axis].wrapping_mul(step as u64))
    }
}

impl Fields {
    fn new(origin: [isize; 3], sizes: [usize; 3], digits: &[Digit]) -> Result<Self, String> {
        let (mut fields, mut shift) = (Self { units: [0; 3], origin: 1, limits: 1, guards: 2 }, 2);
        for (axis, (start, size)) in origin.into_iter().zip(sizes).enumerate() {
            let spans =
                digits.iter().filter_map(|d| d.moves.filter(|m| m.0 == axis).map(|m| m.1 * (d.size as isize - 1)));
            let (least, most) =
                spans.fold((start, start), |(least, most), span| (least + span.min(0), most + span.max(0)));
            if least >= 0 && most < size as isize {
                continue;
            }
            // Biased by the guard, a position keeps that bit unless it is negative, and loses it to the size unless
            // it is past the end. Neither borrows from the next field.
            let guard = (size + least.min(0).unsigned_abs()).max(most.max(0) as usize + 1).next_power_of_two() as u64;
            require!(shift + guard.ilog2() < 64, "cannot hold positions this far into the padding");
            fields.units[axis] = 1 << shift;
            fields.origin = fields.origin.wrapping_add(guard.wrapping_add(start as u64) << shift);
            fields.limits |= (size as u64) << shift;
            fields.guards |= guard << shift;
            shift += guard.ilog2() + 1;
        }
        Ok(fields)
    }
}

impl Contraction {
    pub fn depth(&self) -> usize {
        self.depth.iter().map(|digit| digit.size).product()
    }

    pub fn tiles(&self, tile: Tile) -> usize {
        self.output.rows().div_ceil(tile.m) * self.output.columns.div_ceil(tile.n) * self.output.groups
    }

    /// How to copy `a` and `b`, in vectors of up to `widest` elements.
    pub fn copying(&self, widest: usize) -> [Copying; 2] {
        let widest = if self.aligned { widest } else { 1 };
        let in_a = |digits: [Digit; 4]| digits.map(|d| (d.size, d.a));
        let mut a = choose(widest, &in_a(self.rows), &in_a(self.depth), [self.a_start, self.a_group as isize]);
        while self.may_straddle(a) {
            a.vector /= 2;
        }
        let (columns, start) = ([(self.output.columns, self.b_column as isize)], self.b.bytes / self.dtype.size());
        [a, choose(widest, &columns, &self.depth.map(|d| (d.size, d.b)), [start as isize, self.b_group as isize])]
    }

    /// Whether a digit that changes within a vector of `a` moves along an axis that has padding.
    fn may_straddle(&self, copying: Copying) -> bool {
        let mut run = 1;
        let digits = if copying.along_depth { &self.depth } else { &self.rows };
        digits.iter().rev().any(|digit| {
            let is_within = run % copying.vector != 0;
            run *= digit.size.max(1);
            is_within && digit.position(&self.fields) != 0
        })
    }

    /// Adds what `contraction.h` needs. The depth is split into pieces of `split_steps` tiles.
    pub fn bind(&self, launch: Launch, tile: Tile, copying: [Copying; 2], split_steps: usize) -> Launch {
        let splits = self.depth().div_ceil(split_steps * tile.k).max(1);
        let mut launch = launch.header(include_str!("../../kernels/contraction.h"));
        for (name, copying) in ["A", "B"].into_iter().zip(copying) {
            launch = launch
                .flag(format!("{name}_ALONG_DEPTH"), copying.along_depth)
                .define(format!("{name}_VECTOR"), copying.vector);
        }
        for (i, (row, depth)) in self.rows.iter().zip(&self.depth).enumerate() {
            launch = launch
                .signed(format!("a_row{i}"), row.a)
                .signed(format!("a_depth{i}"), depth.a)
                .signed(format!("b_depth{i}"), depth.b)
                .bits(format!("position_row{i}"), row.position(&self.fields))
                .bits(format!("position_depth{i}"), depth.position(&self.fields))
                .when(i > 0, |launch| launch.divisor(format!("depth_size{i}"), depth.size.max(1)));
        }
        launch
            .define("TILE_M", tile.m)
            .define("TILE_N", tile.n)
            .define("TILE_K", tile.k)
            .flag("WIDE_POSITION", self.fields.guards > u32::MAX.into())
            .input("a", self.dtype, self.a)
            .input("b", self.dtype, self.b)
            .signed("a_start", self.a_start)
            .index("a_group", self.a_group)
            .index("b_group", self.b_group)
            .index("b_column", self.b_column)
            .bits("origin", self.fields.origin)
            .bits("limits", self.fields.limits)
            .bits("guards", self.fields.guards)
            .index("depth", self.depth())
            .index("split_depth", split_steps * tile.k)
            .divisor("splits", splits)
            .divisor("row_tiles", self.output.rows().div_ceil(tile.m))
            .divisor("column_tiles", self.output.columns.div_ceil(tile.n))
            .grid(self.tiles(tile) * splits, tile.threads)
    }
}

/// Copies along whichever of an operand's own index and the depth has the nearer neighbours.
fn choose(widest: usize, own: &[(usize, isize)], depth: &[(usize, isize)], others: [isize; 2]) -> Copying {
    // Of two contiguous sides, as a window's rows and its taps are, the longer is better.
    let nearness = |digits: &[(usize, isize)]| {
        let innermost = digits.iter().rev().find(|(size, _)| *size > 1);
        innermost.map_or((usize::MAX, std::cmp::Reverse(0)), |&(size, stride)| {
            (stride.unsigned_abs().max(2), std::cmp::Reverse(size))
        })
    };
    let along_depth = nearness(depth) < nearness(own);
    let (along, across) = if along_depth { (depth, own) } else { (own, depth) };
    let others = across.iter().filter(|(size, _)| *size > 1).map(|&(_, stride)| stride).chain(others);
    let vector = vector_width(widest, along, others);
    let spacing =
        along.iter().rev().find(|(size, _)| *size > 1).map_or(usize::MAX, |(_, stride)| stride.unsigned_abs());
    Copying { along_depth, vector, spacing }
}
