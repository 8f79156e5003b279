//! The output of a product as its kernels see it: a matrix for each group, with rows numbered by four digits.

use crate::DType;
use crate::gpu::capabilities::Capabilities;
use crate::gpu::engines::expression;
use crate::gpu::engines::walk::dividing;
use crate::gpu::launch::{Factor, KernelLaunch, Place};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::pointwise::Program;

/// A unit's cycles for each element stored from fragments: each byte of whole vectors along the columns, f32 in vectors
/// along the rows, and anything else.
const VECTOR_STORE_CYCLES_PER_BYTE: f64 = 0.025;
const QUAD_STORE_CYCLES: f64 = 0.12;
const RAGGED_STORE_CYCLES: f64 = 0.28;

/// A unit's cycles for each element stored from a kernel on multiply-adds.
const PLAIN_STORE_CYCLES: f64 = 0.0625;

/// The same where stride phases interleave: a store that fills part of a sector makes the cache fetch the rest.
const INTERLEAVED_STORE_CYCLES: f64 = 2.5;

/// Of a unit's 128 lanes, since few warps store at a time.
const EPILOGUE_INSTRUCTIONS_PER_CYCLE: f64 = 96.0;

/// A unit's cycles for each store that has a sector to itself.
const SCATTERED_STORE_CYCLES: f64 = 3.0;

/// The strides of a matrix for each group, in elements.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::gpu) struct Strides {
    pub rows: [usize; 4],
    pub column: usize,
    pub group: usize,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Output {
    pub dtype: DType,
    pub place: Place,
    pub blend: (Factor, Factor),
    /// Outermost first.
    pub row_sizes: [usize; 4],
    pub columns: usize,
    pub groups: usize,
    pub strides: Strides,
    /// The distance between the partial sums of one element.
    pub split_stride: usize,
    pub aligned: bool,
    /// Whether neighbouring results of a kernel are apart in memory, with another stride phase's between them.
    pub is_interleaved: bool,
    pub epilogue: Option<Program<Strides>>,
}

/// How a kernel stores: `vector` elements at a time, which are neighbouring rows or neighbouring columns.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Access {
    pub along_rows: bool,
    pub vector: usize,
}

/// The widest of `widest`, half that, and so on, that divides the contiguous run of `digits` and every other stride.
///
/// `digits` are sizes and strides, outermost first.
pub(in crate::gpu) fn vector_width(
    widest: usize,
    digits: &[(usize, isize)],
    others: impl IntoIterator<Item = isize>,
) -> usize {
    let (mut run, mut bits, mut is_running) = (1, 0, true);
    for &(size, stride) in digits.iter().rev().filter(|(size, _)| *size > 1) {
        is_running &= stride == run as isize;
        if is_running { run *= size } else { bits |= stride.unsigned_abs() }
    }
    let bits = others.into_iter().fold(bits | run | widest, |bits, stride| bits | stride.unsigned_abs());
    1 << bits.trailing_zeros()
}

/// The one stride that steps through all of `axes`, sizes and strides from the outermost, if there is one.
pub(in crate::gpu) fn flat_stride(axes: impl DoubleEndedIterator<Item = (usize, usize)>) -> Option<usize> {
    let mut stepped = axes.rev().filter(|&(size, _)| size > 1);
    let Some((size, stride)) = stepped.next() else { return Some(0) };
    stepped.try_fold(size * stride, |expected, (size, next)| (next == expected).then_some(size * next)).map(|_| stride)
}

pub(in crate::gpu) fn prefixed(first: usize, [d, h, w]: [usize; 3]) -> [usize; 4] {
    [first, d, h, w]
}

impl Output {
    /// Rows are the pixels of an image, or the channels and taps of a filter. Columns are its other axis.
    pub fn of(problem: &ConvProblem, aligned: bool) -> Self {
        let image = |s: ConvStrides| Strides { rows: prefixed(s.outer, s.spatial), column: s.channel, group: s.group };
        let (geometry, w) = (&problem.geometry, &problem.w);
        let (slot, row_sizes, columns, strides) = match problem.pass {
            Pass::Forward => (slot::Y, prefixed(problem.batch, geometry.output), problem.filters, image(problem.y)),
            Pass::BackwardData => {
                (slot::X, prefixed(problem.batch, geometry.input), problem.channels, image(problem.x))
            }
            Pass::BackwardFilter => {
                let strides = Strides { rows: prefixed(w.channel, w.spatial), column: w.outer, group: w.group };
                (slot::W, prefixed(problem.channels, geometry.window), problem.filters, strides)
            }
        };
        Self {
            dtype: problem.dtype,
            place: slot.into(),
            blend: (Factor::Alpha(slot), Factor::Beta(slot)),
            row_sizes,
            columns,
            groups: problem.groups,
            strides,
            split_stride: 0,
            aligned,
            is_interleaved: false,
            epilogue: problem.epilogue.map(|program| program.laid_out(image)),
        }
    }

    /// The aligned output of a filter gradient, with channels as the innermost digit of its rows.
    pub fn of_filter_with_channels_last(problem: &ConvProblem) -> Self {
        let mut output = Self::of(problem, true);
        output.row_sizes.rotate_left(1);
        output.strides.rows.rotate_left(1);
        output
    }

    /// Plain, aligned matrices in a product's own slot. Sizes and strides are for groups, rows and columns.
    pub fn matrices(dtype: DType, sizes @ [groups, rows, columns]: [usize; 3], strides: [usize; 3]) -> Self {
        let [group, row, column] = std::array::from_fn(|i| if sizes[i] > 1 { strides[i] } else { 0 });
        Self {
            dtype,
            place: slot::Y.into(),
            blend: (Factor::Alpha(slot::Y), Factor::Beta(slot::Y)),
            row_sizes: [1, 1, 1, rows],
            columns,
            groups,
            strides: Strides { rows: [0, 0, 0, row], column, group },
            split_stride: 0,
            aligned: true,
            is_interleaved: false,
            epilogue: None,
        }
    }

    pub fn rows(&self) -> usize {
        self.row_sizes.iter().product()
    }

    pub fn len(&self) -> usize {
        self.rows() * self.columns * self.groups
    }

    pub fn bytes(&self) -> f64 {
        (self.len() * self.dtype.size()) as f64
    }

    /// The best way to store, with vectors of up to `widest` elements.
    pub fn access(&self, widest: usize) -> Access {
        let digits =
            |strides: &Strides| std::array::from_fn::<_, 4, _>(|i| (self.row_sizes[i], strides.rows[i] as isize));
        let row_stride =
            digits(&self.strides).into_iter().filter(|&(size, _)| size > 1).map(|(_, stride)| stride).min();
        let Strides { rows, column, group } = self.strides;
        let along_rows = row_stride.is_some_and(|stride| self.columns == 1 || stride < column as isize);
        let widest = if self.aligned { widest } else { 1 };
        let others = [group, self.split_stride, self.place.bytes / self.dtype.size()].map(|stride| stride as isize);
        let vector = if along_rows {
            let runs = expression::inputs(self.epilogue.as_ref()).map(|(_, input)| self.even_rows(&input.layout).0);
            let widest = dividing(widest, runs);
            vector_width(widest, &digits(&self.strides), others.into_iter().chain([column as isize]))
        } else {
            vector_width(widest, &[(self.columns, column as isize)], others.into_iter().chain(rows.map(|s| s as isize)))
        };
        Access { along_rows, vector }
    }

    /// The rows that one step of `digit` passes.
    pub fn rows_within(&self, digit: usize) -> usize {
        self.row_sizes[digit + 1..].iter().product()
    }

    /// How many neighbouring rows are evenly spaced under `strides`, and by how much.
    fn even_rows(&self, strides: &Strides) -> (usize, usize) {
        let mut digits = self.row_sizes.into_iter().zip(strides.rows).rev().filter(|&(size, _)| size > 1);
        let (mut run, step) = digits.next().unwrap_or((1, 0));
        for (size, stride) in digits {
            if stride != run * step {
                break;
            }
            run *= size;
        }
        (run, step)
    }

    /// A unit's cycles for each element that it stores from tensor-core fragments.
    pub fn cycles_to_store_fragments(&self) -> f64 {
        let (size, access) = (self.dtype.size(), self.access(16 / self.dtype.size()));
        let moving = match (access.along_rows, access.vector * size) {
            (true, _) if self.is_interleaved => INTERLEAVED_STORE_CYCLES,
            (false, 16) => size as f64 * VECTOR_STORE_CYCLES_PER_BYTE,
            (true, 16) if size == 4 => QUAD_STORE_CYCLES,
            _ => RAGGED_STORE_CYCLES,
        };
        // An input that differs from row to row costs as much to read as the output does to write.
        let read = expression::inputs(self.epilogue.as_ref()).filter(|(_, input)| input.layout.rows != [0; 4]).count();
        let evaluating = self.epilogue.as_ref().map_or(0.0, expression::instructions) / EPILOGUE_INSTRUCTIONS_PER_CYCLE;
        moving * (1 + read) as f64 + evaluating
    }

    /// A unit's cycles for each element that a kernel on plain multiply-adds stores.
    pub fn cycles_to_store(&self) -> f64 {
        if self.is_interleaved && self.access(1).along_rows { INTERLEAVED_STORE_CYCLES } else { PLAIN_STORE_CYCLES }
    }

    /// Adds what `output.h` needs.
    pub fn bind(&self, launch: KernelLaunch, access: Access) -> KernelLaunch {
        let per_digit = |launch: KernelLaunch, name: &str, strides: [usize; 4]| {
            (0..4).fold(launch, |launch, digit| launch.index(format!("{name}{digit}"), strides[digit]))
        };
        let mut launch = (1..4)
            .fold(launch, |launch, digit| launch.divisor(format!("row_size{digit}"), self.row_sizes[digit]))
            .expression(self.epilogue.as_ref(), self.dtype)
            .header(include_str!("../../kernels/output.h"))
            .flag("OUT_ALONG_ROWS", access.along_rows)
            .define("OUT_VECTOR", access.vector)
            .output("out", self.dtype, self.place)
            .blend_factors("out", self.blend.0, self.blend.1)
            .index("rows", self.rows())
            .index("columns", self.columns)
            .index("out_column", self.strides.column)
            .index("out_group", self.strides.group)
            .index("out_split", self.split_stride);
        for (name, input) in expression::inputs(self.epilogue.as_ref()) {
            let Strides { rows, column, group } = input.layout;
            let (step, others) = match access.along_rows {
                true => {
                    let (run, step) = self.even_rows(&input.layout);
                    let outer = rows.into_iter().enumerate().filter(|&(digit, _)| self.rows_within(digit) >= run);
                    (step, Vec::from_iter(outer.map(|(_, stride)| stride).chain([column, group])))
                }
                false => (column, Vec::from_iter(rows.into_iter().chain([group]))),
            };
            launch = per_digit(launch, &format!("{name}_row"), rows)
                .index(format!("{name}_column"), column)
                .index(format!("{name}_group"), group)
                .index(format!("{name}_step"), step)
                .flag(format!("{name}_has_rows"), rows != [0; 4])
                .reads(name, access.vector, step, &others);
        }
        per_digit(launch, "out_row", self.strides.rows)
    }

    /// What storing loses where neighbouring rows are apart in memory, with those of another digit between them.
    pub fn scattering_seconds(&self, device: &Capabilities) -> f64 {
        let mut digits = self.row_sizes.into_iter().zip(self.strides.rows).rev().filter(|&(size, _)| size > 1);
        let scattered = digits.next().filter(|&(_, stride)| digits.any(|(_, other)| other < stride));
        let Some((size, stride)) = scattered.filter(|_| self.access(1).along_rows) else { return 0.0 };
        let sectors = ((stride * self.dtype.size()) as f64 / 32.0).min(1.0) * (size as f64 / 16.0).min(1.0);
        let seconds = self.len() as f64 * sectors * SCATTERED_STORE_CYCLES / (device.units as f64 * device.clock);
        // The cache absorbs the last of them while the next kernel starts.
        (seconds - Capabilities::LAUNCH_SECONDS).max(0.0)
    }

    /// The same output with its columns as rows and its rows as columns, if its rows are evenly spaced.
    pub fn transposed(&self) -> Option<Self> {
        let turned = |strides: Strides| {
            let column = flat_stride(self.row_sizes.into_iter().zip(strides.rows))?;
            Some(Strides { rows: [0, 0, 0, strides.column], column, ..strides })
        };
        Some(Self { row_sizes: [1, 1, 1, self.columns], columns: self.rows(), ..self.laid_out(turned)? })
    }

    /// With other strides for the output and for all that its epilogue reads, if each has them.
    pub fn laid_out(&self, strides: impl Fn(Strides) -> Option<Strides>) -> Option<Self> {
        let mut output = Self { strides: strides(self.strides)?, ..*self };
        for layout in output.epilogue.iter_mut().flat_map(Program::layouts_mut) {
            *layout = strides(*layout)?;
        }
        Some(output)
    }
}
