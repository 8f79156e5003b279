//! An implicit matrix product whose indices are digits: the host's side of `contraction.h`.

use super::Product;
use super::output::{Output, vector_width};
use crate::DType;
use crate::gpu::engines::require;
use crate::gpu::launch::{KernelLaunch, Place};

/// One digit of a row or a depth.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Digit {
    pub size: usize,
    a: isize,
    /// Only for the depth.
    b: isize,
    /// The spatial axis that it moves along, and how far.
    moves: Option<(usize, isize)>,
}

/// `out[row, column] = sum over depth of a[row, depth] * b[depth, column]`, for each group.
#[derive(Clone, Debug)]
pub(in crate::gpu) struct Contraction {
    pub dtype: DType,
    pub output: Output,
    pub rows: [Digit; 4],
    pub depth: [Digit; 4],
    pub a: Place,
    pub a_start: isize,
    pub a_group: usize,
    pub b: Place,
    pub b_column: usize,
    pub b_group: usize,
    pub aligned: bool,
    pub fields: Fields,
    /// The bytes of both operands that are read at least once.
    pub input_bytes: f64,
}

/// Positions in the image as bit fields. The lowest says whether both the row and the depth exist.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Fields {
    /// What a step along each axis adds, or 0 where no position can fall outside.
    units: [u64; 3],
    origin: u64,
    limits: u64,
    guards: u64,
}

/// How a tile of an operand is copied.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Copying {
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
pub(in crate::gpu) struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub threads: usize,
}

impl Digit {
    pub fn new(size: usize, a: isize, b: isize, moves: Option<(usize, isize)>) -> Self {
        if size > 1 { Self { size, a, b, moves } } else { Self { size, a: 0, b: 0, moves: None } }
    }

    fn position(&self, fields: &Fields) -> u64 {
        self.moves.map_or(0, |(axis, step)| fields.units[axis].wrapping_mul(step as u64))
    }
}

impl Fields {
    /// With no position outside.
    const UNBOUNDED: Self = Self { units: [0; 3], origin: 1, limits: 1, guards: 2 };

    pub fn new(origin: [isize; 3], sizes: [usize; 3], digits: &[Digit]) -> Result<Self, String> {
        let (mut fields, mut shift) = (Self::UNBOUNDED, 2);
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
    pub fn of(product: &Product, aligned: bool) -> Self {
        let Product { dtype, depth, left, right, output, .. } = *product;
        let unused = Digit::new(1, 0, 0, None);
        let alone = |digit: Digit| [unused, unused, unused, digit];
        Self {
            dtype,
            output,
            rows: alone(Digit::new(left.size, left.step as isize, 0, None)),
            depth: alone(Digit::new(depth, left.depth_step as isize, right.depth_step as isize, None)),
            a: left.slot.into(),
            a_start: 0,
            a_group: left.batch,
            b: right.slot.into(),
            b_column: right.step,
            b_group: right.batch,
            aligned,
            fields: Fields::UNBOUNDED,
            input_bytes: product.input_bytes(),
        }
    }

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

    /// The strides of `a` and `b` along the depth, if it is as good as one digit and nothing lies in padding.
    ///
    /// A thread then keeps an offset for each of its copies, so these must be whole vectors.
    pub fn plain_steps(&self, copying: [Copying; 2]) -> Option<[isize; 2]> {
        let mut digits = self.depth.iter().rev().filter(|digit| digit.size > 1).peekable();
        let (&&Digit { a, b, .. }, mut run) = (digits.peek()?, 1);
        let is_one_digit = digits.all(|digit| {
            let follows = [digit.a, digit.b] == [a, b].map(|step| step.wrapping_mul(run));
            run *= digit.size as isize;
            follows
        });
        let is_in_vectors = copying.iter().all(|it| it.vector * self.dtype.size() == 16);
        (is_one_digit && is_in_vectors && self.fields.guards == Fields::UNBOUNDED.guards).then_some([a, b])
    }

    /// Adds what `contraction.h` needs. The depth is split into pieces of `split_steps` tiles.
    pub fn bind(&self, launch: KernelLaunch, tile: Tile, copying: [Copying; 2], split_steps: usize) -> KernelLaunch {
        let splits = self.depth().div_ceil(split_steps * tile.k).max(1);
        let mut launch =
            launch.header(include_str!("../../kernels/settling.h")).header(include_str!("../../kernels/contraction.h"));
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
        let steps = self.plain_steps(copying);
        let [a_step, b_step] = steps.unwrap_or_default();
        launch
            .flag("IS_PLAIN", steps.is_some())
            .signed("a_step", a_step)
            .signed("b_step", b_step)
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
