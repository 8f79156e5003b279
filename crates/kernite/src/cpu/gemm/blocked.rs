//! The product in blocks: a task sweeps the rows of `a` over panels of `b` that stay in its core's cache.

use std::ops::Range;
use std::sync::Arc;

use super::matrices::{Block, Matrices, Operand};
use super::product::{Finisher, Product};
use crate::Result;
use crate::backend::{Address, Call, PlannedKernel, Proposal, Queue};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Cut, Part, Scratch, offsets, staggered, unravel};
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::simd::{Isa, Stored, Vector, dispatch};
use crate::cpu::threads::parallel_for;
use crate::cpu::transfer::{Blend, read};
use crate::op::nest::Axis;

/// The deepest product that is summed in registers. A sweep of its rows stays in the first-level cache.
const MAX_DEPTH: usize = 384;

/// The rows that are staged, multiplied and finished at a time.
const BAND: usize = 96;

/// The most that a task's sums may come to, since each piece of the depth passes over them.
const SUMS_BYTES: usize = 4 * cost::BUFFER_BYTES;

struct Tiling {
    matrices: Matrices,
    registers: Registers,
    /// Whether all of `b` is packed ahead, and not piece by piece in tasks.
    is_packed: bool,
    rows: Cut,
    columns: Cut,
    depth: Cut,
    panel_width: usize,
    /// The pitches of a staged band of `a` and of the sums, where these are not used in place.
    pitches: [Option<usize>; 2],
    scratch: Scratch,
    /// The band, the panels and the sums.
    parts: [Part; 3],
}

impl Tiling {
    fn new(matrices: &Matrices, registers: Registers, is_packed: bool, [rows, columns, depth]: [Cut; 3]) -> Self {
        let (panel_width, bytes) = (registers.panel_width(matrices.n), registers.lane_bytes);
        let pitch = |len: usize| staggered(len.next_multiple_of(registers.lanes), bytes);
        let pitches = [(matrices.a, depth), (matrices.c, columns)]
            .map(|(operand, cut)| (!operand.is_in_place()).then(|| pitch(cut.size)));
        let held_rows = if depth.count() == 1 { rows.size.min(BAND) } else { rows.size };
        let panels = if is_packed { 0 } else { depth.size * columns.size.next_multiple_of(panel_width) };
        let lens = [pitches[0].unwrap_or(0) * rows.size.min(BAND), panels, pitches[1].unwrap_or(0) * held_rows];
        let mut scratch = Scratch::default();
        let parts = lens.map(|len| scratch.reserve(len * bytes));
        Self { matrices: *matrices, registers, is_packed, rows, columns, depth, panel_width, pitches, scratch, parts }
    }

    fn grid(&self) -> [usize; 3] {
        [self.matrices.batch, self.columns.count(), self.rows.count()]
    }

    fn tasks(&self) -> usize {
        self.grid().iter().product()
    }

    /// The matrices of `b` that differ, and the pieces of each along its depth and its columns.
    fn packed_grid(&self) -> [usize; 3] {
        let Matrices { batch, b, .. } = self.matrices;
        [if b.strides.batch == 0 { 1 } else { batch }, self.depth.count(), self.columns.count()]
    }

    fn packed_pieces(&self) -> usize {
        if self.is_packed { self.packed_grid().iter().product() } else { 0 }
    }

    /// Copying one piece of `b` into panels.
    fn packing_cost(&self) -> f64 {
        let ([depth, width], b) =
            ([self.depth, self.columns].map(|cut| cut.len.div_ceil(cut.count())), self.matrices.b);
        let mut axes = b.axes([depth, self.panel_width.min(width)], self.panel_width);
        let strides = [self.depth.size * self.panel_width, self.panel_width * b.strides.column];
        axes[2] = Axis { size: width.div_ceil(self.panel_width), strides };
        cost::block(self.registers, axes, true)
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        let Self { matrices: Matrices { a, c, epilogue, .. }, registers, rows, columns, depth, .. } = self;
        let mean = |cut: &Cut| cut.len.div_ceil(cut.count());
        let (height, width, deep) = (mean(rows), mean(columns), mean(depth));
        let vectors = |len: usize| len as f64 / registers.lanes as f64;
        let moving = |pitch: Option<usize>, operand: &Operand, len: usize| {
            pitch.map_or(0.0, |pitch| cost::block(*registers, operand.axes([height, len], pitch), false))
        };
        let panels = match self.is_packed {
            true => cost::PREFETCHED_MEMORY * vectors(deep * width),
            false => self.packing_cost(),
        };
        let piece = registers.product_cost(height, deep, width, self.panel_width)
            + height.div_ceil(BAND) as f64 * 2.0 * cost::CALL
            + cost::SUM_VECTOR * vectors(height * width)
            + cost::OVERLAPPED_MEMORY * vectors(height * deep)
            + moving(self.pitches[0], a, deep)
            + panels;
        let finishing = moving(self.pitches[1].or(epilogue.map(|_| width)), c, width);
        let writing = cost::PREFETCHED_MEMORY * vectors(height * width)
            + cost::gaps(*registers, [(height, c.strides.row), (width, c.strides.column)]);
        cost::elapsed(self.tasks(), self.tasks() as f64 * (depth.count() as f64 * piece + finishing + writing))
    }

    fn bytes(&self) -> usize {
        self.scratch.bytes.saturating_mul(cost::workers(self.tasks()))
    }
}

pub(super) fn propose(isa: Isa, matrices: &Matrices, is_packed: bool, limit: usize) -> Proposal {
    let (Matrices { m, n, k, c, .. }, dtype) = (*matrices, matrices.c.dtype);
    let registers = dispatch!(isa, dtype, V => Registers::of::<V>());
    let (width, depth) = (registers.panel_width(n), Cut::at_most(k, MAX_DEPTH, registers.lanes));
    let most_columns = (cost::BUFFER_BYTES / registers.lane_bytes / depth.size).min(n.next_multiple_of(width));
    let tilings = cost::halvings(most_columns / width).flat_map(|panels| {
        let columns = Cut::at_most(n, panels * width, width);
        let fitting = SUMS_BYTES / registers.lane_bytes / columns.size / if c.is_in_place() { 1 } else { 2 };
        let rows = cost::halvings(m.min(fitting)).take(8).map(move |rows| Cut::at_most(m, rows, 2));
        rows.map(move |rows| Tiling::new(matrices, registers, is_packed, [rows, columns, depth]))
    });
    let tiling = Tiling::best(tilings, limit).expect("there is always one way to cut it");
    let (pieces, panels) =
        (tiling.packed_pieces(), if is_packed { tiling.packed_grid()[0] * n.div_ceil(width) } else { 0 });
    let storing = cost::MEMORY * (depth.size * tiling.columns.size / registers.lanes) as f64;
    let pack = if is_packed { cost::elapsed(pieces, pieces as f64 * (tiling.packing_cost() + storing)) } else { 0.0 };
    let [seconds, pack_seconds] = [tiling.cost(), pack].map(|cost| cost::seconds(registers, cost));
    let (workspace, packed) = (tiling.bytes(), panels.saturating_mul(k).saturating_mul(width * registers.lane_bytes));
    let band = |pitch: Option<usize>, stride: usize| offsets([m.min(BAND)], [pitch.unwrap_or(stride)]);
    let (pack_piece, run_task) = dispatch!(isa, dtype, V => (
        Blocked::pack_piece::<V> as unsafe fn(&Blocked, &Call, usize),
        Blocked::run_task::<V> as unsafe fn(&Blocked, &Call, usize, Address),
    ));
    let (a_rows, c_rows) = (band(tiling.pitches[0], matrices.a.strides.row), band(tiling.pitches[1], c.strides.row));
    let a_depth = offsets([depth.size], [tiling.pitches[0].map_or(matrices.a.strides.column, |_| 1)]);
    let kernel =
        Arc::new(Blocked { finisher: matrices.finisher(), tiling, a_rows, a_depth, c_rows, pack_piece, run_task });
    Proposal { seconds, pack_seconds, workspace, packed, kernel }
}

struct Blocked {
    tiling: Tiling,
    finisher: Option<Finisher>,
    a_rows: Vec<usize>,
    a_depth: Vec<usize>,
    c_rows: Vec<usize>,
    pack_piece: unsafe fn(&Self, &Call, usize),
    run_task: unsafe fn(&Self, &Call, usize, Address),
}

impl PlannedKernel for Blocked {
    fn packed_form(&self) -> Option<String> {
        let Tiling { matrices: Matrices { n, k, b, .. }, panel_width, is_packed, .. } = self.tiling;
        let [items, ..] = self.tiling.packed_grid();
        is_packed.then(|| format!("panels {:?}", (b.strides, items, n, k, panel_width)))
    }

    unsafe fn pack(&self, _queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: `b` and the packed memory are valid, and each task fills a piece of its own.
        parallel_for(self.tiling.packed_pieces(), |piece, _| unsafe { (self.pack_piece)(self, call, piece) });
        Ok(())
    }

    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        parallel_for(self.tiling.tasks(), |task, worker| {
            // SAFETY: each worker has scratch memory of its own, and each task a block of `c`.
            unsafe { (self.run_task)(self, call, task, self.tiling.scratch.of(worker, call.workspace)) }
        });
        Ok(())
    }
}

impl Blocked {
    /// # Safety
    /// As for [`PlannedKernel::pack`]. Nothing else uses this piece, and the type is summed in `V`.
    unsafe fn pack_piece<V: Vector>(&self, call: &Call, number: usize) {
        let Tiling { matrices, columns, depth, panel_width, .. } = self.tiling;
        let [item, piece, across] = unravel(number, self.tiling.packed_grid());
        let block = Block { item, rows: depth.get(piece), columns: columns.get(across) };
        // SAFETY: the packed memory has room for every panel.
        unsafe { self.read_panels::<V>(call, &block, self.packed(call, &block).pointer(), matrices.k * panel_width) }
    }

    /// Where a block of `b` starts in its packed form.
    fn packed(&self, call: &Call, block: &Block) -> Address {
        let (Tiling { matrices, registers, panel_width, .. }, [items, ..]) = (&self.tiling, self.tiling.packed_grid());
        let panel = block.item % items * matrices.n.div_ceil(*panel_width) + block.columns.start / panel_width;
        call.packed.plus((panel * matrices.k + block.rows.start) * panel_width * registers.lane_bytes)
    }

    /// Copies a block of `b` into panels that are `pitch` apart, with their rows filled up to whole vectors.
    ///
    /// # Safety
    /// `b` is valid in `call`, and `to` has room.
    unsafe fn read_panels<V: Vector>(&self, call: &Call, block: &Block, to: *mut V::Real, pitch: usize) {
        let Tiling { matrices: Matrices { b, .. }, panel_width, .. } = self.tiling;
        let (whole, rest) = (block.columns.len() / panel_width, block.columns.len() % panel_width);
        // The whole panels move together, so that a row of `b` is read in one run.
        for (first, panels, width) in [(0, whole, panel_width), (whole, rest.min(1), rest)] {
            let mut axes = b.axes([block.rows.len(), width], panel_width);
            axes[2] = Axis { size: panels, strides: [pitch, panel_width * b.strides.column] };
            let from = b.address(call, block).plus(first * axes[2].strides[1] * b.dtype.size());
            if panels > 0 {
                // SAFETY: these panels lie within the block.
                unsafe { read::<V>(b.dtype, from, to.add(first * pitch), axes, true) };
            }
        }
    }

    /// The block of `b` for one piece of a task's depth.
    fn right(&self, task: usize, piece: usize) -> Block {
        let [item, columns, _] = unravel(task, self.tiling.grid());
        Block { item, rows: self.tiling.depth.get(piece), columns: self.tiling.columns.get(columns) }
    }

    fn bands(&self, task: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.tiling.rows.get(task % self.tiling.rows.count());
        Cut::at_most(rows.len(), BAND, 12).iter().map(move |band| rows.start + band.start..rows.start + band.end)
    }

    /// What the first product of the piece after this one will want.
    fn ahead(&self, call: &Call, task: usize, piece: usize) -> Ahead {
        let Tiling { matrices, registers, depth, panel_width, .. } = &self.tiling;
        let (task, piece) = if piece + 1 < depth.count() { (task, piece + 1) } else { (task + 1, 0) };
        if task == self.tiling.tasks() {
            return Ahead::NOTHING;
        }
        let right = self.right(task, piece);
        let panels = (right.columns.len().div_ceil(*panel_width), matrices.k * panel_width);
        let b = match self.tiling.is_packed {
            true => Ahead::block(
                self.packed(call, &right).offset,
                registers.lane_bytes,
                [(right.rows.len() * panel_width, 1), panels],
            ),
            false => matrices.b.ahead(call, &right),
        };
        let left = self.bands(task).next().map(|rows| Block { item: right.item, rows, columns: right.rows });
        left.map_or(b, |left| b.and(matrices.a.ahead(call, &left)))
    }

    /// # Safety
    /// As for [`PlannedKernel::run`]. Nothing else uses `scratch` or this task's block of `c`, and the type is summed
    /// in `V`.
    unsafe fn run_task<V: Vector>(&self, call: &Call, task: usize, scratch: Address) {
        let Tiling { matrices, depth, panel_width, pitches, is_packed, .. } = &self.tiling;
        let [own_band, own_panels, own_sums] = self.tiling.parts.each_ref().map(|part| part.reals::<V::Real>(scratch));
        let blend = matrices.blend(call);
        let (early, late) = if pitches[1].is_some() { (Blend::NONE, blend) } else { (blend, Blend::NONE) };
        let panel_pitch = panel_width * if *is_packed { matrices.k } else { depth.size };
        for piece in 0..depth.count() {
            let right = self.right(task, piece);
            let panels = if *is_packed { self.packed(call, &right).pointer() } else { own_panels };
            if !is_packed {
                // SAFETY: the tiling made room for a piece's panels.
                unsafe { self.read_panels::<V>(call, &right, panels, panel_pitch) };
            }
            let (mut bands, mut held) = (self.bands(task).peekable(), own_sums);
            while let Some(rows) = bands.next() {
                let left = Block { item: right.item, rows: rows.clone(), columns: right.rows.clone() };
                let result = Block { columns: right.columns.clone(), ..left.clone() };
                let sums = pitches[1].map_or(matrices.c.address(call, &result).pointer(), |_| held);
                let is_last = piece + 1 == depth.count();
                let finisher = self.finisher.as_ref().filter(|_| is_last && blend == Blend::NONE);
                let finish = finisher.and_then(|finisher| finisher.at(call, |place| matrices.corner(place, &result)));
                let next = |rows: &Range<usize>| matrices.a.ahead(call, &Block { rows: rows.clone(), ..left.clone() });
                // SAFETY: the blocks lie within their operands, and the tiling sized each part of the scratch memory.
                // A finisher is only made for inputs that lie as it needs.
                unsafe {
                    pitches[0].inspect(|&pitch| matrices.a.read::<V>(call, &left, own_band, pitch));
                    Product {
                        a: pitches[0].map_or(matrices.a.address(call, &left).pointer(), |_| own_band),
                        a_rows: &self.a_rows[..rows.len()],
                        a_depth: &self.a_depth[..right.rows.len()],
                        lanewise: false,
                        b: panels,
                        b_pitch: *panel_width,
                        panel_width: *panel_width,
                        panel_pitch,
                        c: sums,
                        c_rows: &self.c_rows[..rows.len()],
                        columns: right.columns.len(),
                        alpha: Stored::from_f64(early.alpha),
                        beta: Stored::from_f64(if piece == 0 { early.beta } else { 1.0 }),
                        ahead: bands.peek().map_or_else(|| self.ahead(call, task, piece), next),
                    }
                    .run_and_finish::<V>(finish.as_ref());
                    if is_last && finish.is_none() && (pitches[1].is_some() || matrices.epilogue.is_some()) {
                        matrices.finish::<V>(call, &result, sums, pitches[1].unwrap_or(matrices.c.strides.row), late);
                    }
                }
                if depth.count() > 1 {
                    held = held.wrapping_add(rows.len() * pitches[1].unwrap_or(0));
                }
            }
        }
    }
}
