//! Sums over the terms of each window that exist: the host's side of `conv_direct.cl`.

use super::phase::{greatest_common_divisor, tap_positions};
use crate::DType;
use crate::gpu::engines::Context;
use crate::gpu::engines::product::output::{Access, Output, vector_width};
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::NARROW_EXTENT;
use crate::op::conv::{ConvProblem, Pass};

const AXES: [&str; 3] = ["d", "h", "w"];

/// Threads on each unit that hide the latency of their loads. With fewer results, several threads share each.
const BUSY_THREADS: usize = 1024;
/// A thread's instructions to find its result, and then for each axis to find its terms.
const START_INSTRUCTIONS: [f64; 2] = [70.0, 45.0];
/// A thread's instructions to address and issue a load, and to store a column.
const LOAD_INSTRUCTIONS: f64 = 5.0;
const STORE_INSTRUCTIONS: f64 = 12.0;
/// A thread's instructions to enter the innermost loop.
const LOOP_INSTRUCTIONS: f64 = 25.0;
/// A unit's cycles for each cache line that a warp's load touches, and that its store does.
const LINE_CYCLES: f64 = 2.0;
const STORED_LINE_CYCLES: f64 = 3.5;
/// Cycles that a thread waits for each term, with a few on their way at once.
const TERM_LATENCY: f64 = 150.0;

/// On the bytes of terms that are each read once, since a thread has too few on their way to keep memory busy.
const STREAMING_FACTOR: f64 = 2.0;

/// What a sum reads, as strides for each of its indices.
#[derive(Clone, Copy, Debug)]
pub(super) struct Factor {
    pub dtype: DType,
    pub place: Place,
    pub group: usize,
    /// For the first digit of the output's rows.
    pub outer: usize,
    pub column: usize,
    pub depth: usize,
    pub source: [usize; 3],
    pub tap: [usize; 3],
}

impl Factor {
    pub fn new(dtype: DType, place: Place, group: usize) -> Self {
        Self { dtype, place, group, outer: 0, column: 0, depth: 0, source: [0; 3], tap: [0; 3] }
    }
}

/// Along one axis, result `r` is at `start + r * pace`. It meets the source at that plus `tap * dilation`, or for the
/// data gradient wherever `source * stride + tap * dilation` is that.
#[derive(Clone, Copy, Debug)]
struct Axis {
    results: usize,
    taps: usize,
    size: usize,
    start: isize,
    pace: isize,
    stride: usize,
    dilation: usize,
    /// What has been divided out of the data gradient's stride and dilation.
    common: usize,
    /// The terms of a result, on average.
    terms: f64,
}

impl Axis {
    fn new(problem: &ConvProblem, i: usize) -> Self {
        let geometry = &problem.geometry;
        let [input, output, window, stride, dilation, pad] =
            [geometry.input, geometry.output, geometry.window, geometry.stride, geometry.dilation, geometry.pad]
                .map(|values| values[i]);
        let before = |position: usize, tap: usize| position.saturating_sub(tap * dilation).div_ceil(stride).min(output);
        let pairs: f64 = (0..window).map(|tap| (before(pad + input, tap) - before(pad, tap)) as f64).sum();
        let (start, pace) = (-(pad as isize), stride as isize);
        let forward = Self {
            results: output,
            taps: window,
            size: input,
            start,
            pace,
            stride: 1,
            dilation,
            common: 1,
            terms: 0.0,
        };
        let axis = match problem.pass {
            Pass::Forward => forward,
            Pass::BackwardData => {
                let common = greatest_common_divisor(pace, dilation as isize) as usize;
                let (stride, dilation) = (stride / common, dilation / common);
                Self { results: input, size: output, start: -start, pace: 1, stride, dilation, common, ..forward }
            }
            Pass::BackwardFilter => {
                let (start, pace) = tap_positions(problem, i);
                Self { results: window, taps: output, start, pace, dilation: stride, ..forward }
            }
        };
        Self { terms: pairs / axis.results as f64, ..axis }
    }

    /// The terms of the result that has the most.
    fn most_terms(&self) -> usize {
        self.taps.div_ceil(self.stride).min(self.size.div_ceil(self.dilation))
    }

    fn is_trivial(&self) -> bool {
        [self.results, self.taps, self.size] == [1; 3] && self.start == 0
    }

    /// The number that times the dilation is 1, modulo the stride, by Euclid's algorithm.
    fn inverse(&self) -> usize {
        let (mut remainders, mut factors) = ([self.stride as isize, (self.dilation % self.stride) as isize], [0, 1]);
        while remainders[1] > 1 {
            factors = [factors[1], factors[0] - remainders[0] / remainders[1] * factors[1]];
            remainders = [remainders[1], remainders[0] % remainders[1]];
        }
        factors[1].rem_euclid(self.stride as isize) as usize
    }
}

/// The output of a pass, with each result the sum over its window and `depth` of `a` times `b`, or of `b` alone.
pub(super) struct WindowSums<'a> {
    problem: &'a ConvProblem,
    context: Context<'a>,
    output: Output,
    axes: [Axis; 3],
    depth: usize,
    a: Option<Factor>,
    b: Factor,
    /// Whether neighbouring threads take neighbouring rows, and not columns.
    rows_are_inner: bool,
    /// The columns that each thread takes.
    own: usize,
}

impl<'a> WindowSums<'a> {
    pub fn new(problem: &'a ConvProblem, depth: usize, a: Option<Factor>, b: Factor, context: Context<'a>) -> Self {
        let (output, axes) = (Output::of(problem, context.aligned), [0, 1, 2].map(|i| Axis::new(problem, i)));
        let most =
            (output.len() / (context.device.units * BUSY_THREADS / 4)).clamp(1, 32 / problem.dtype.size().max(4));
        let own = output.columns.div_ceil(output.columns.div_ceil(1 << most.ilog2()));
        let [by_columns, by_rows] = [false, true].map(|rows_are_inner| Self {
            problem,
            context,
            output,
            axes,
            depth,
            a,
            b,
            rows_are_inner,
            own,
        });
        if by_rows.seconds() < by_columns.seconds() { by_rows } else { by_columns }
    }

    fn is_transposed(&self) -> bool {
        self.problem.pass == Pass::BackwardData
    }

    fn rank(&self) -> usize {
        3 - self.axes[..2].iter().take_while(|axis| axis.is_trivial()).count()
    }

    fn column_tiles(&self) -> usize {
        self.output.columns.div_ceil(self.own)
    }

    fn items(&self) -> usize {
        self.output.rows() * self.column_tiles() * self.output.groups
    }

    /// The most turns of each loop: the depth if it is not contiguous, three axes, and the depth if it is.
    fn loops(&self) -> [usize; 5] {
        let [d, h, w] = self.axes.map(|axis| axis.most_terms());
        let is_inner = self.a.is_some_and(|a| a.depth == 1);
        if is_inner { [1, d, h, w, self.depth] } else { [self.depth, d, h, w, 1] }
    }

    fn threads(&self) -> usize {
        self.context.device.threads(128)
    }

    /// The longest loop, and the threads that share it.
    fn sharing(&self) -> (usize, usize) {
        let (shared, turns) = self.loops().into_iter().enumerate().max_by_key(|&(_, turns)| turns).unwrap_or((0, 1));
        let parts = (self.context.device.units * BUSY_THREADS / self.items()).min(turns / 2).clamp(1, self.threads());
        if parts > 1 { (shared, 1 << parts.ilog2()) } else { (0, 1) }
    }

    fn b_vector(&self) -> usize {
        let Factor { dtype, group, outer, column, depth, source, tap, .. } = self.b;
        let widest = if self.context.aligned { (16 / dtype.size()).min(1 << self.own.trailing_zeros()) } else { 1 };
        let others = [group, outer, depth].into_iter().chain(source).chain(tap).map(|stride| stride as isize);
        vector_width(widest, &[(self.output.columns, column as isize)], others)
    }

    /// The cache lines that a warp touches in one load of `factor`.
    fn lines(&self, factor: &Factor) -> f64 {
        let mut rows = Vec::new();
        for (i, axis) in self.axes.iter().enumerate().rev() {
            match self.is_transposed() {
                // Where a filter spans the image, neighbours meet one pixel of the source with their own taps.
                true if axis.size * axis.stride < axis.taps / 2 => rows.push((axis.results, factor.tap[i])),
                true => rows.extend([(axis.stride, factor.tap[i]), (axis.results / axis.stride, factor.source[i])]),
                false => rows.push((axis.results, axis.pace.unsigned_abs() * factor.source[i])),
            }
        }
        rows.push((self.output.row_sizes[0], factor.outer));
        let (shared, _) = self.sharing();
        let sharers =
            if let 1..=3 = shared { factor.tap[shared - 1] + factor.source[shared - 1] } else { factor.depth };
        self.spread(rows, [factor.column, factor.group, sharers], factor.dtype)
    }

    /// The cache lines that a warp's threads cover. `rows` are sizes and strides from the innermost, and the other
    /// strides are those of columns, groups, and threads that share a result.
    fn spread(&self, rows: Vec<(usize, usize)>, [column, group, sharer]: [usize; 3], dtype: DType) -> f64 {
        let across = vec![(self.column_tiles(), self.own * column), (self.output.groups, group)];
        let mut lanes = (self.threads() / self.sharing().1).min(32);
        let each =
            |count: usize, stride: usize| 1.0 + (count - 1) as f64 * (stride * dtype.size()).min(128) as f64 / 128.0;
        let mut lines = each(32 / lanes, sharer);
        for (size, stride) in if self.rows_are_inner { [rows, across] } else { [across, rows] }.concat() {
            lines *= each(size.clamp(1, lanes), stride);
            lanes = lanes.div_ceil(size.max(1));
        }
        lines
    }

    /// The columns that one store writes.
    fn out_vector(&self) -> usize {
        let access = self.output.access((16 / self.problem.dtype.size()).min(1 << self.own.trailing_zeros()));
        if access.along_rows { 1 } else { access.vector }
    }

    fn seconds(&self) -> f64 {
        let (device, dtype, (shared, parts)) = (self.context.device, self.problem.dtype, self.sharing());
        let mut loops = self.loops();
        loops[shared] = loops[shared].div_ceil(parts);
        let longest: f64 = loops.iter().map(|&turns| turns as f64).product();
        // A warp takes as long as its busiest thread, and its threads may differ along the last axis.
        let uneven = &self.axes[..if self.rows_are_inner { 2 } else { 3 }];
        let terms = uneven.iter().fold(longest, |terms, axis| terms * axis.terms / axis.most_terms() as f64);
        let (own, b_loads) = (self.own as f64, (self.own / self.b_vector()) as f64);
        let arithmetic = own * (device.penalty(dtype) + usize::from(self.b.dtype.size() == 2)) as f64;
        let entering = LOOP_INSTRUCTIONS / loops[3].max(loops[4]) as f64;
        let term = (b_loads + f64::from(self.a.is_some())) * LOAD_INSTRUCTIONS + arithmetic + entering;
        let ends = START_INSTRUCTIONS[0] + START_INSTRUCTIONS[1] * self.rank() as f64 + STORE_INSTRUCTIONS * own;
        let lines = b_loads * self.lines(&self.b) + self.a.map_or(0.0, |a| self.lines(&a));
        let Output { row_sizes, strides, .. } = self.output;
        let rows = row_sizes.into_iter().zip(strides.rows).rev().collect();
        let stored =
            (self.own / self.out_vector()) as f64 * self.spread(rows, [strides.column, strides.group, 0], dtype);
        let touching = terms * lines * LINE_CYCLES + stored * STORED_LINE_CYCLES / parts as f64;
        let thread = overlapped((ends + terms * term) / device.lanes as f64, touching / 32.0);
        let cycles = ((self.items() * parts) as f64 * thread / device.units as f64).max(longest * TERM_LATENCY);
        let pixels = |count: fn(&Axis) -> usize| self.axes.iter().map(count).product::<usize>() as f64;
        let sources = (self.output.row_sizes[0] * self.output.groups) as f64 * pixels(|axis| axis.size);
        let each = if self.a.is_some() {
            self.depth as f64
        } else {
            STREAMING_FACTOR * self.output.columns as f64 * pixels(|it| it.taps)
        };
        let bytes = sources * each * self.b.dtype.size() as f64 + self.output.bytes();
        overlapped(cycles / device.clock, device.memory_seconds(bytes))
    }

    /// Adds the strides of `factor`, and gives where its tap 0 is.
    fn bind(&self, name: &'static str, factor: &Factor, launch: KernelLaunch) -> (KernelLaunch, usize) {
        let is_mirrored = self.problem.flip && self.problem.pass != Pass::BackwardFilter;
        let mut launch = launch
            .input(name, factor.dtype, factor.place)
            .index(format!("{name}_group"), factor.group)
            .index(format!("{name}_outer"), factor.outer)
            .index_or_one(format!("{name}_depth"), factor.depth);
        let mut start = 0;
        for (i, (axis, letter)) in self.axes.iter().zip(AXES).enumerate() {
            start += if is_mirrored { (axis.taps - 1) * factor.tap[i] } else { 0 };
            let (source, tap) = (factor.source[i] as isize, factor.tap[i] as isize * if is_mirrored { -1 } else { 1 });
            let source_step = axis.dilation as isize * if self.is_transposed() { -source } else { source };
            launch = launch
                .signed(format!("{name}_source_{letter}"), source)
                .signed(format!("{name}_tap_{letter}"), tap)
                .signed(format!("{name}_step_{letter}"), source_step + axis.stride as isize * tap);
        }
        (launch, start)
    }

    /// The launch, and its time in seconds.
    pub fn launch(&self) -> (KernelLaunch, f64) {
        let (Self { problem, output, own, .. }, (shared, parts), loops) = (self, self.sharing(), self.loops());
        let text = include_str!("../../kernels/portable/conv_direct.cl");
        let (mut launch, b_start) =
            self.bind("b", &self.b, KernelLaunch::new("conv_direct", text, problem.dtype.accumulator()));
        if let Some(a) = &self.a {
            launch = self.bind("a", a, launch).0;
        }
        for (axis, letter) in self.axes.iter().zip(AXES) {
            launch = launch
                .signed(format!("start_{letter}"), axis.start)
                .signed(format!("pace_{letter}"), axis.pace)
                .index(format!("taps_{letter}"), axis.taps)
                .index(format!("size_{letter}"), axis.size)
                .index(format!("inverse_{letter}"), axis.inverse())
                .divisor(format!("stride_{letter}"), axis.stride)
                .divisor(format!("dilation_{letter}"), axis.dilation)
                .divisor(format!("common_{letter}"), axis.common);
        }
        let mut launch = launch
            .flag("HAS_A", self.a.is_some())
            .flag("IS_TRANSPOSED", self.is_transposed())
            .flag("IS_DILATED", self.is_transposed() && problem.geometry.dilation != [1; 3])
            .flag("ROWS_ARE_INNER", self.rows_are_inner)
            .define("RANK", self.rank())
            .define("OWN", own)
            .define("B_VECTOR", self.b_vector())
            .define("PARTS", parts)
            .define("SHARED_LOOP", shared)
            .index_or_one("slow_depth", loops[0])
            .index_or_one("fast_depth", loops[4])
            .index("b_start", b_start)
            .index("b_column", self.b.column)
            .index("items", self.items())
            .divisor("row_count", output.rows())
            .divisor("column_tiles", self.column_tiles())
            .divisor("groups", output.groups)
            .grid(self.items().div_ceil(self.threads() / parts), self.threads());
        // Positions in the padding are formed before they are tested.
        launch.is_wide = (0..3).any(|i| problem.geometry.reach(i) > NARROW_EXTENT);
        (output.bind(launch, Access { along_rows: false, vector: self.out_vector() }), self.seconds())
    }
}
