//! Implicit GEMM for the filter: a task sums a block of it over a share of the pixels.

use super::{Lanes, Shape, Tables};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Blocks, Channels, Cut, Part, Scratch, offsets, row_major, staggered, unravel};
use crate::cpu::conv::correlation::{Correlation, Operand};
use crate::cpu::conv::partials::{ADDING, add_up};
use crate::cpu::conv::patch::{Layout, Margins, Patch};
use crate::cpu::conv::{Costs, Setting, Stage};
use crate::cpu::cost::{self, Estimate};
use crate::cpu::gemm::Product;
use crate::cpu::simd::{Real, Vector, dispatch};
use crate::cpu::threads::{self, parallel_for, share};

const MAX_DEPTH: usize = 512;

/// What is fetched in vain after each run.
const STRAY_BYTES: usize = 256;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up a block's two loads and its product.
const BLOCK: f64 = 3.0 * cost::CALL;
/// The share of a full block's cost that a short one has too.
const FIXED_SHARE: f64 = 0.25;

struct Tiling {
    shape: Shape,
    channels: Cut,
    filters: Cut,
    blocks: Blocks,
    /// The tasks that share the pixels for one block of the filter. If there are several, their sums are shared too.
    splits: usize,
    patch: Patch,
    /// One panel of the target, whose pixels are evenly spaced.
    panel: Patch,
    sums_pitch: usize,
    sums_len: usize,
    scratch: Scratch,
    parts: [Part; 3],
}

impl Tiling {
    fn new(shape: &Shape, channels: Cut, filters: Cut, blocks: Blocks, splits: usize) -> Self {
        let Shape { correlation, registers, unit, panel_width, .. } = *shape;
        let (size, target) = (blocks.full().size, correlation.target);
        let patch = shape.patch(size, channels.size, false);
        let even = row_major(size, filters.len);
        // A narrow target is its own panel.
        let is_panel = unit == 1
            && correlation.is_wide()
            && filters.len == panel_width
            && target.channel == 1
            && (0..4).all(|axis| size[axis] == 1 || target.axes[axis] == even[axis]);
        let layout = match shape.lanes {
            Lanes::Groups => Layout::Groups,
            Lanes::Filters if is_panel => Layout::InPlace,
            Lanes::Filters => Layout::Vectors,
        };
        let panel = Patch::new(correlation.target_image(), layout, size, shape.panel_filters(), registers);
        let sums_pitch = staggered((filters.size * unit).next_multiple_of(registers.lanes), registers.lane_bytes);
        let sums_len = channels.size * correlation.taps() * sums_pitch;
        let panels = filters.size.div_ceil(shape.panel_filters());
        let mut scratch = Scratch::default();
        let lens = [patch.len, panels * panel.len, if splits == 1 { sums_len } else { 0 }];
        let parts = lens.map(|len| scratch.reserve(len.saturating_mul(registers.lane_bytes)));
        Self { shape: *shape, channels, filters, blocks, splits, patch, panel, sums_pitch, sums_len, scratch, parts }
    }

    /// The blocks of the filter.
    fn grid(&self) -> [usize; 3] {
        [self.shape.groups.count(), self.filters.count(), self.channels.count()]
    }

    fn cells(&self) -> usize {
        self.grid().iter().product()
    }

    fn tasks(&self) -> usize {
        self.splits * self.cells()
    }

    /// Where the shared sums start in the workspace.
    fn own_bytes(&self) -> usize {
        self.scratch.bytes.saturating_mul(cost::workers(self.tasks()))
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        let Self { shape, channels, filters, splits, .. } = self;
        let Shape { correlation, registers, unit, .. } = shape;
        let block = self.blocks.full();
        let (rows, columns) = (channels.size * correlation.taps(), filters.size * unit);
        let sums = (self.sums_len / registers.lanes) as f64;
        let panels = match self.panel.layout {
            Layout::InPlace => cost::OVERLAPPED_MEMORY * (block.len() * columns / registers.lanes) as f64,
            _ if columns < registers.lanes => {
                shape.target_cost(block.size, filters.size) + cost::SHORT_RUN * block.len() as f64
            }
            _ => shape.target_cost(block.size, filters.size),
        };
        let product = registers.product_cost(rows, block.len(), columns, shape.panel_width) + cost::SUM_VECTOR * sums;
        // The processor fetches on past the end of a run, so part of a pixel's channels brings much of the rest along.
        let stray = |cut: &Cut, operand: &Operand| match cut.count() > 1 && operand.channel == 1 {
            true => cost::MEMORY * (block.len() * STRAY_BYTES / registers.lane_bytes / registers.lanes) as f64,
            false => 0.0,
        };
        let strays = stray(channels, &correlation.source) + stray(filters, &correlation.target);
        let each = BLOCK + self.patch.cost + panels + strays + product;
        let fullness = correlation.pixels() as f64 / (block.len() * self.blocks.count()) as f64;
        let task = self.blocks.count().div_ceil(*splits) as f64 * each * (FIXED_SHARE + (1.0 - FIXED_SHARE) * fullness);
        let writing = shape.matrix.cost(*registers, channels.size, filters.size);
        let (tasks, cells) = (self.tasks(), self.cells());
        match splits {
            1 => cost::elapsed(tasks, tasks as f64 * (task + writing)),
            _ => {
                let adding = cost::elapsed(threads::count(), ADDING * sums * tasks as f64);
                cost::elapsed(tasks, tasks as f64 * task) + adding + cost::elapsed(cells, cells as f64 * writing)
            }
        }
    }

    fn bytes(&self) -> usize {
        let shared = if self.splits > 1 { self.tasks() * self.shape.registers.lane_bytes } else { 0 };
        self.own_bytes().saturating_add(shared.saturating_mul(self.sums_len))
    }
}

fn tilings(shape: &Shape) -> impl Iterator<Item = Tiling> {
    let Shape { ref correlation, registers, unit, panel_width, .. } = *shape;
    let (taps, buffer) = (correlation.taps(), shape.buffer_len());
    let panel_counts = cost::halvings(
        (correlation.filters * unit).div_ceil(panel_width).min(2048 / panel_width / registers.lane_bytes),
    );
    panel_counts.flat_map(move |panels| {
        let filters = Cut::at_most(correlation.filters, panels * shape.panel_filters(), shape.panel_filters());
        let fitting = (buffer * 5 / 4 / (taps * panels * panel_width))
            .min(correlation.channels.next_multiple_of(registers.lanes));
        cost::halvings(fitting).take(4).flat_map(move |limit| {
            let channels =
                Cut::at_most(correlation.channels, limit, if limit >= registers.lanes { registers.lanes } else { 1 });
            // The next block's operands are fetched beside these.
            let buffer = buffer / 2;
            let most = MAX_DEPTH.min(buffer / (panels * panel_width)).min(correlation.pixels());
            let all = cost::halvings(most).map(move |pixels| Blocks::at_most(correlation.sizes(), pixels));
            let is_large = move |blocks: &Blocks| {
                blocks.full().len() > 32 && shape.patch(blocks.full().size, channels.size, false).len > buffer
            };
            all.skip_while(is_large).take(2).flat_map(move |blocks| {
                let cells = shape.groups.count() * filters.count() * channels.count();
                let (threads, most) = (threads::count(), blocks.count());
                let splits = [1, threads.div_ceil(cells), threads, 4 * threads];
                // Lazily: each level above holds two of these, and arrays of tilings overflow an unoptimised stack.
                splits.into_iter().map(move |splits| Tiling::new(shape, channels, filters, blocks, splits.min(most)))
            })
        })
    })
}

pub(in crate::cpu::conv) fn plan(setting: &Setting, correlation: &Correlation, lanes: Lanes) -> Box<dyn Stage> {
    let shape = Shape::new(correlation, setting.registers, lanes);
    let tiling = Tiling::best(tilings(&shape), setting.limit).expect("one pixel always fits");
    Box::new(FilterGradient {
        rows: Tables::new(tiling.channels, |channels| shape.matrix.offsets(&tiling.patch, channels)),
        pixels: tiling.patch.outputs(tiling.blocks.full().size),
        sums_rows: offsets([tiling.channels.size * correlation.taps()], [tiling.sums_pitch]),
        tiling,
        run: dispatch!(setting.isa, correlation.dtype, V => FilterGradient::run_with::<V>),
    })
}

struct FilterGradient {
    tiling: Tiling,
    rows: Tables,
    pixels: Vec<usize>,
    sums_rows: Vec<usize>,
    run: unsafe fn(&Self, &Call),
}

impl Stage for FilterGradient {
    fn costs(&self) -> Costs {
        Costs { run: self.tiling.cost(), workspace: self.tiling.bytes(), ..Costs::default() }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: the contract is the same, and `plan` chose the vector.
        unsafe { (self.run)(self, call) }
    }
}

impl FilterGradient {
    /// # Safety
    /// As for [`Stage::run`].
    unsafe fn run_with<V: Vector>(&self, call: &Call) {
        let Tiling { shape, splits, sums_len, sums_pitch, .. } = &self.tiling;
        let (shared, cells) = (call.workspace.plus(self.tiling.own_bytes()), self.tiling.cells());
        let shared_sums = |task: usize| shared.pointer::<V::Real>().wrapping_add(task * sums_len);
        let write = |cell: usize, sums: *mut V::Real| {
            let (source, target) = self.cell(cell);
            // SAFETY: both uses pass a cell's finished sums, and write each cell of the filter once.
            unsafe { shape.matrix.write::<V>(call, &source, target.channels, sums, *sums_pitch) }
        };
        parallel_for(self.tiling.tasks(), |task, worker| {
            let scratch = self.tiling.scratch.of(worker, call.workspace);
            let sums = if *splits == 1 { self.tiling.parts[2].reals(scratch) } else { shared_sums(task) };
            // SAFETY: `Tiling::bytes` counts scratch memory for each worker and, if they are shared, sums for each
            // task.
            unsafe { self.sum::<V>(call, task % cells, task / cells, sums, scratch) };
            if *splits == 1 {
                write(task, sums);
            }
        });
        if *splits > 1 {
            // SAFETY: the tasks have ended, and their sums lie split after split, in rows of whole vectors.
            unsafe { add_up::<V>(shared, cells * sums_len, *splits) };
            parallel_for(cells, |cell, _| write(cell, shared_sums(cell)));
        }
    }

    /// The channels of the source and of the target that meet in a block of the filter.
    fn cell(&self, index: usize) -> (Channels, Channels) {
        let [group, filters, channels] = unravel(index, self.tiling.grid());
        let of = |channels| Channels { groups: self.tiling.shape.groups.get(group), channels };
        (of(self.tiling.channels.get(channels)), of(self.tiling.filters.get(filters)))
    }

    /// Sums one cell over one split's blocks. It writes the cell's rows up to whole vectors, and leaves the rest of
    /// `sums`.
    ///
    /// # Safety
    /// Both images are valid in `call`. `sums` has `sums_len` elements and `scratch` is one worker's memory, and they
    /// are this thread's alone.
    unsafe fn sum<V: Vector>(&self, call: &Call, cell: usize, split: usize, sums: *mut V::Real, scratch: Address) {
        let tiling = &self.tiling;
        let (source, target) = self.cell(cell);
        let [patch, panels, _] = tiling.parts.each_ref().map(|part| part.reals::<V::Real>(scratch));
        let (rows, mut margins) = (self.rows.get(source.channels.len()), Margins::default());
        let blocks = share(tiling.blocks.count(), tiling.splits, split);
        for (index, block) in blocks.clone().enumerate() {
            let ahead = match block + 1 < blocks.end {
                true => self.ahead(call, cell, block + 1),
                false => self.ahead(call, (cell + 1) % tiling.cells(), blocks.start),
            };
            let block = tiling.blocks.get(block);
            // SAFETY: the parts are sized for a full block and cell, and `margins` follows the patch. The tables name
            // only what is loaded, the panels' rows are whole vectors, and the first product does not read the sums.
            unsafe {
                Product {
                    a: tiling.patch.load::<V>(call, &block, &source, patch, &mut margins),
                    a_rows: rows,
                    a_depth: &self.pixels[..block.len()],
                    lanewise: tiling.shape.unit > 1,
                    b: self.load_panels::<V>(call, &block, &target, panels),
                    b_pitch: tiling.shape.panel_width,
                    panel_width: tiling.shape.panel_width,
                    panel_pitch: tiling.panel.len,
                    c: sums,
                    c_rows: &self.sums_rows[..rows.len()],
                    columns: (target.channels.len() * tiling.shape.unit).next_multiple_of(V::LANES),
                    alpha: Real::ONE,
                    beta: if index == 0 { Real::ZERO } else { Real::ONE },
                    ahead,
                }
                .run::<V>();
            }
        }
    }

    fn ahead(&self, call: &Call, cell: usize, block: usize) -> Ahead {
        let ((source, target), block) = (self.cell(cell), self.tiling.blocks.get(block));
        self.tiling.patch.ahead(call, &block, &source).and(self.tiling.panel.ahead(call, &block, &target))
    }

    /// # Safety
    /// The target is valid in `call` and has the block, and `to` has `panel.len` elements for each panel of `target`.
    unsafe fn load_panels<V: Vector>(
        &self,
        call: &Call,
        block: &Block,
        target: &Channels,
        to: *mut V::Real,
    ) -> *const V::Real {
        let (panel, width) = (&self.tiling.panel, self.tiling.shape.panel_filters());
        let load = |index: usize| {
            let first = target.channels.start + index * width;
            let part = Channels { channels: first..target.channels.end.min(first + width), ..target.clone() };
            // SAFETY: panel `index` has its own `panel.len` elements, and default margins assume nothing of them.
            unsafe { panel.load::<V>(call, block, &part, to.add(index * panel.len), &mut Margins::default()) }
        };
        let start = load(0);
        (1..target.channels.len().div_ceil(width)).for_each(|index| _ = load(index));
        start
    }
}
