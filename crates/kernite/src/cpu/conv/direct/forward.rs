//! Implicit GEMM for the target: a task multiplies a block of pixels by some panels of the filter.

use std::array::from_fn;
use std::ops::Range;

use super::{Lanes, PLANE_ROWS, Shape, Tables};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Blocks, Channels, Cut, Part, Scratch, offsets, row_major, staggered, unravel};
use crate::cpu::conv::correlation::Correlation;
use crate::cpu::conv::patch::{Layout, Margins, Patch};
use crate::cpu::conv::sums::Sums;
use crate::cpu::conv::{Costs, Packing, Setting, Stage};
use crate::cpu::cost::{self, Estimate};
use crate::cpu::gemm::{Finisher, Product};
use crate::cpu::simd::{Real, Stored, Vector, dispatch};
use crate::cpu::threads::parallel_for;

/// The deepest product that is worth summing in registers.
const MAX_DEPTH: usize = 1200;

/// The most panels that a worker keeps from one task to the next.
const KEPT_BYTES: usize = 3 << 20;

/// The widest pixel whose groups are worth taking together.
const SHARED_PIXEL_BYTES: usize = 256;

/// Where the panels of the filter are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Panels {
    /// All in the packed filter.
    Packed,
    /// A task's own are in its worker's scratch memory, where the next task may find them.
    Kept,
    /// Only those for one piece of the channels are.
    Passing,
}

/// What a worker's scratch memory holds from its last task.
struct Memo {
    /// No `Option`, whose unused bytes would leave the workspace uninitialised.
    panels: [usize; 2],
    margins: Margins,
}

struct Tiling {
    shape: Shape,
    channels: Cut,
    filters: Cut,
    blocks: Blocks,
    patch: Patch,
    panels: Panels,
    /// The elements between panels.
    panel_pitch: usize,
    /// The pitch of the sums in scratch memory, unless they are added up in the target itself.
    sums_pitch: Option<usize>,
    scratch: Scratch,
    memo: Part<Memo>,
    parts: [Part; 3],
}

impl Tiling {
    fn new(shape: &Shape, packing: Packing, channels: Cut, filters: Cut, pixels: usize) -> Self {
        let Shape { correlation, registers, unit, panel_width, .. } = *shape;
        let blocks = Blocks::at_most(correlation.sizes(), pixels);
        let patch = shape.patch(blocks.full().size, channels.size, true);
        let columns = (filters.size * unit).next_multiple_of(panel_width);
        let kept_bytes = (correlation.channels * correlation.taps()).saturating_mul(columns * registers.lane_bytes);
        let (panels, held) = match packing {
            Packing::Ahead => (Panels::Packed, correlation.channels),
            Packing::InTasks if blocks.count() > 1 && kept_bytes <= KEPT_BYTES => (Panels::Kept, correlation.channels),
            Packing::InTasks => (Panels::Passing, channels.size),
        };
        let panel_pitch = held * correlation.taps() * panel_width;
        let in_target = unit == 1 && correlation.is_wide() && (correlation.target.channel == 1 || filters.len == 1);
        let sums_pitch = (!in_target)
            .then(|| staggered((filters.size * unit).next_multiple_of(registers.lanes), registers.lane_bytes));
        let panels_len = if panels == Panels::Packed { 0 } else { columns / panel_width * panel_pitch };
        let mut scratch = Scratch::default();
        let memo = scratch.one();
        let lens = [patch.len, panels_len, sums_pitch.unwrap_or(0) * blocks.full().len()];
        let parts = lens.map(|len| scratch.reserve(len.saturating_mul(registers.lane_bytes)));
        Self { shape: *shape, channels, filters, blocks, patch, panels, panel_pitch, sums_pitch, scratch, memo, parts }
    }

    fn grid(&self) -> [usize; 3] {
        [self.shape.groups.count(), self.filters.count(), self.blocks.count()]
    }

    /// Whether the groups of a block follow each other, since they share the target's cache lines.
    fn alternates_groups(&self) -> bool {
        let Shape { correlation: Correlation { groups, target, .. }, registers, unit, .. } = self.shape;
        let is_narrow = groups.saturating_mul(target.group) <= SHARED_PIXEL_BYTES / registers.lane_bytes;
        self.panels == Panels::Packed && unit == 1 && is_narrow
    }

    /// A task's groups, filters and block.
    fn place(&self, task: usize) -> [usize; 3] {
        let [groups, filters, blocks] = self.grid();
        if !self.alternates_groups() {
            return unravel(task, self.grid());
        }
        let [piece, block, group] = unravel(task, [filters, blocks, groups]);
        [group, piece, block]
    }

    fn tasks(&self) -> usize {
        self.grid().iter().product()
    }

    /// Whether a task's panels leave the core's cache before the next task can use them.
    fn has_large_panels(&self) -> bool {
        let Shape { correlation, unit, .. } = &self.shape;
        correlation.channels * correlation.taps() * self.filters.size * unit > 2 * self.shape.buffer_len()
    }

    /// The cost of the unused parts of the cache lines that a product reads in place.
    fn source_gaps(&self) -> f64 {
        let (Shape { correlation, registers, .. }, size) = (&self.shape, self.blocks.full().size);
        let Correlation { slides, source, .. } = correlation;
        let span = source.span(slides.map(|slide| slide.source), (self.channels.len, correlation.groups));
        let [n, d, h, w] = from_fn(|axis| {
            let (reach, separate) = (slides[axis].reach(size[axis]), size[axis] * slides[axis].taps);
            (reach.min(separate), source.axes[axis] * (reach / separate).max(1))
        });
        if cost::is_far(*registers, span) { cost::gaps(*registers, [n, d, h, w, (self.channels.size, 1)]) } else { 0.0 }
    }

    /// The panels of the whole filter, for one piece of the groups.
    fn all_panels(&self) -> Cut {
        Cut { len: self.filters.len, size: self.shape.panel_filters() }
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        let Self { shape, channels, filters, patch, .. } = self;
        let Shape { correlation, registers, unit, .. } = shape;
        let (block, tasks) = (self.blocks.full(), self.tasks());
        let (depth, columns) = (channels.size * correlation.taps(), filters.size * unit);
        let vectors = |len: usize| len as f64 / registers.lanes as f64;
        let share = |cut: &Cut| cut.len as f64 / cut.size as f64;

        let mut piece =
            2.0 * cost::CALL + patch.cost + registers.product_cost(block.len(), depth, columns, shape.panel_width);
        piece += cost::SUM_VECTOR * vectors(block.len() * columns);
        if patch.layout == Layout::InPlace {
            piece += cost::OVERLAPPED_MEMORY * vectors(block.len() * channels.size) + self.source_gaps();
        }
        if cost::is_far(*registers, patch.len as f64) {
            piece += 2.0 * cost::MEMORY * vectors(patch.len);
        }
        let panels_cost = shape.matrix.cost(*registers, channels.size, filters.size);
        match self.panels {
            Panels::Passing => piece += panels_cost,
            _ if self.has_large_panels() => {
                piece += cost::PREFETCHED_MEMORY * vectors(depth * columns);
            }
            _ => {}
        }
        let mut task = cost::CALL + share(channels) * piece;
        if self.sums_pitch.is_some() || correlation.has_epilogue() {
            task += shape.target_cost(block.size, filters.size);
        }
        if cost::is_far(*registers, correlation.target.span(correlation.sizes(), (filters.len, correlation.groups))) {
            let [n, d, h, w] = from_fn(|axis| (block.size[axis], correlation.target.axes[axis]));
            let together = if self.alternates_groups() { correlation.groups } else { *unit };
            let [filters, groups] = [(filters.size, correlation.target.channel), (together, correlation.target.group)];
            task += cost::gaps(*registers, [n, d, h, w, filters, groups]) / (together / unit) as f64;
        }
        let full_tasks =
            shape.groups.count() as f64 * share(filters) * correlation.pixels() as f64 / block.len() as f64;
        let first_uses =
            (shape.groups.count() * filters.count()).div_ceil(cost::workers(tasks)) as f64 * share(channels);
        let first_use = match self.panels {
            Panels::Packed => cost::PREFETCHED_MEMORY * vectors(depth * columns),
            Panels::Kept => panels_cost,
            Panels::Passing => 0.0,
        };
        // Workers that share out the filters write to lines that others held, and that others will want next.
        let workers = cost::workers(tasks) as f64;
        let target = vectors(correlation.pixels() * correlation.filters * correlation.groups) / workers;
        let is_crossed = filters.count() > 1 && !cost::is_far(*registers, target * registers.lanes as f64 / 2.0);
        let crossing = if is_crossed { 2.0 * cost::MEMORY * target * (1.0 - 1.0 / workers) } else { 0.0 };
        cost::elapsed(tasks, task * (0.75 * full_tasks + 0.25 * tasks as f64)) + first_uses * first_use + crossing
    }

    fn bytes(&self) -> usize {
        self.scratch.bytes.saturating_mul(cost::workers(self.tasks()))
    }
}

fn tilings(shape: &Shape, packing: Packing) -> impl Iterator<Item = Tiling> {
    let Shape { ref correlation, registers, unit, panel_width, .. } = *shape;
    let (taps, buffer) = (correlation.taps(), shape.buffer_len());
    let (depths, most_channels) = match shape.patch([1; 4], correlation.channels, true).layout {
        Layout::Planes => ([MAX_DEPTH, MAX_DEPTH / 3], PLANE_ROWS * correlation.slides[3].taps / taps),
        // A source that is transposed for each piece of the filters needs those to be few, and so shallow.
        Layout::Pixels if correlation.source.channel > 1 && taps == 1 => ([MAX_DEPTH / 4, MAX_DEPTH / 6], usize::MAX),
        _ => ([MAX_DEPTH, MAX_DEPTH / 3], usize::MAX),
    };
    let most_channels = depths.map(|depth| most_channels.min(depth / taps));
    let channel_unit = if most_channels[0] >= registers.lanes { registers.lanes } else { 1 };
    let channel_cuts = most_channels.map(|most| Cut::at_most(correlation.channels, most, channel_unit));
    let distinct = if channel_cuts[0].size == channel_cuts[1].size { 1 } else { 2 };
    channel_cuts.into_iter().take(distinct).flat_map(move |channels| {
        let fitting = buffer * 3 / 2 / (channels.size * taps * panel_width);
        let panel_counts = cost::halvings(fitting.min((correlation.filters * unit).div_ceil(panel_width)));
        panel_counts.take(6).flat_map(move |panels| {
            let filters = Cut::at_most(correlation.filters, panels * shape.panel_filters(), shape.panel_filters());
            let most = correlation.pixels().min(buffer / (filters.size * unit).max(registers.lanes));
            let tilings =
                cost::halvings(most).map(move |pixels| Tiling::new(shape, packing, channels, filters, pixels));
            tilings.skip_while(move |tiling| tiling.patch.len > buffer && tiling.blocks.full().len() > 24).take(7)
        })
    })
}

pub(in crate::cpu::conv) fn plan(
    setting: &Setting,
    correlation: &Correlation,
    lanes: Lanes,
    packing: Packing,
) -> Box<dyn Stage> {
    let shape = Shape::new(correlation, setting.registers, lanes);
    let tiling = Tiling::best(tilings(&shape, packing), setting.limit).expect("one pixel always fits");
    let size = tiling.blocks.full().size;
    let sums_strides = tiling.sums_pitch.map_or(correlation.target.axes, |pitch| row_major(size, pitch));
    let (run_task, pack_panel) = dispatch!(setting.isa, correlation.dtype, V => (
        Forward::run_task::<V> as unsafe fn(&Forward, &Call, usize, Address),
        Forward::pack_panel::<V> as unsafe fn(&Forward, &Call, usize),
    ));
    Box::new(Forward {
        pixels: tiling.patch.outputs(size),
        depth: Tables::new(tiling.channels, |channels| shape.matrix.offsets(&tiling.patch, channels)),
        sums_rows: offsets(size, sums_strides),
        sums_strides,
        finisher: correlation
            .finisher(|it| it.channel)
            .filter(|_| tiling.sums_pitch.is_none() && correlation.has_epilogue()),
        tiling,
        run_task,
        pack_panel,
    })
}

struct Forward {
    tiling: Tiling,
    pixels: Vec<usize>,
    depth: Tables,
    sums_rows: Vec<usize>,
    sums_strides: [usize; 4],
    finisher: Option<Finisher>,
    run_task: unsafe fn(&Self, &Call, usize, Address),
    pack_panel: unsafe fn(&Self, &Call, usize),
}

impl Stage for Forward {
    fn costs(&self) -> Costs {
        let Tiling { shape, channels, panel_pitch, .. } = &self.tiling;
        let mut costs = Costs { run: self.tiling.cost(), workspace: self.tiling.bytes(), ..Costs::default() };
        if self.tiling.panels == Panels::Packed {
            let panels = shape.groups.count() * self.tiling.all_panels().count();
            let vectors = (panel_pitch / shape.registers.lanes) as f64;
            let each = shape.matrix.cost(shape.registers, channels.len, shape.panel_filters()) + cost::MEMORY * vectors;
            costs.pack = cost::elapsed(panels, each * panels as f64);
            costs.packed = panels.saturating_mul(panel_pitch * shape.registers.lane_bytes);
        }
        costs
    }

    fn packed_form(&self) -> Option<String> {
        let Tiling { shape, channels, panels, .. } = &self.tiling;
        (*panels == Panels::Packed).then(|| format!("direct {:?}", (shape.matrix.form(), shape.panel_width, channels)))
    }

    unsafe fn pack(&self, call: &Call) {
        if self.tiling.panels == Panels::Packed {
            let panels = self.tiling.shape.groups.count() * self.tiling.all_panels().count();
            // SAFETY: the filter and the packed memory are valid, and each task fills a panel of its own.
            parallel_for(panels, |panel, _| unsafe { (self.pack_panel)(self, call, panel) });
        }
    }

    unsafe fn run(&self, call: &Call) {
        let Tiling { scratch, memo, .. } = &self.tiling;
        for worker in 0..cost::workers(self.tiling.tasks()) {
            // SAFETY: the workspace has scratch memory for each worker.
            unsafe {
                memo.within(scratch.of(worker, call.workspace))
                    .write(Memo { panels: [usize::MAX; 2], margins: Margins::default() })
            };
        }
        parallel_for(self.tiling.tasks(), |task, worker| {
            // SAFETY: each worker has scratch memory with a memo, and each task a part of the target of its own.
            unsafe { (self.run_task)(self, call, task, scratch.of(worker, call.workspace)) }
        });
    }
}

impl Forward {
    /// # Safety
    /// As for [`Stage::pack`]. Nothing else uses this panel, and the type is summed in `V`.
    unsafe fn pack_panel<V: Vector>(&self, call: &Call, index: usize) {
        let Tiling { shape, channels, panel_pitch, .. } = &self.tiling;
        let panels = self.tiling.all_panels();
        let (groups, filters) = (shape.groups.get(index / panels.count()), panels.get(index % panels.count()));
        for channels in channels.iter() {
            let offset = index * panel_pitch + channels.start * shape.correlation.taps() * shape.panel_width;
            let to = call.packed.pointer::<V::Real>().wrapping_add(offset);
            // SAFETY: the packed filter has room for every panel.
            unsafe { self.read_panels::<V>(call, &Channels { groups: groups.clone(), channels }, &filters, to) };
        }
    }

    /// # Safety
    /// The filter is valid in `call`, and `to` has room for the panels of `filters`.
    unsafe fn read_panels<V: Vector>(&self, call: &Call, source: &Channels, filters: &Range<usize>, to: *mut V::Real) {
        let Tiling { shape, panel_pitch, .. } = &self.tiling;
        for (panel, first) in filters.clone().step_by(shape.panel_filters()).enumerate() {
            let filters = first..filters.end.min(first + shape.panel_filters());
            // SAFETY: this panel is one of those that `to` has room for.
            unsafe { shape.matrix.read::<V>(call, source, filters, to.add(panel * panel_pitch), shape.panel_width) };
        }
    }

    /// The first of the packed panels for `filters`, at the rows of `channels`.
    fn packed(&self, call: &Call, group: usize, filters: &Range<usize>, channels: &Range<usize>) -> Address {
        let Tiling { shape, panel_pitch, .. } = &self.tiling;
        let panel = group * self.tiling.all_panels().count() + filters.start / shape.panel_filters();
        let first_row = channels.start * shape.correlation.taps() * shape.panel_width;
        call.packed.plus((panel * panel_pitch + first_row) * shape.registers.lane_bytes)
    }

    /// What the product after the one for piece `step` of the channels will want.
    fn ahead(&self, call: &Call, task: usize, step: usize, has_panels: bool) -> Ahead {
        let Tiling { shape, channels, filters, blocks, patch, .. } = &self.tiling;
        let Shape { correlation, registers, panel_width, .. } = shape;
        let (is_last, mut ahead) = (step + 1 == channels.count(), Ahead::NOTHING);
        let (next, channels) = if is_last { (task + 1, channels.get(0)) } else { (task, channels.get(step + 1)) };
        if next < self.tiling.tasks() {
            let [group, piece, block] = self.tiling.place(next);
            let (source, filters) = (Channels { groups: shape.groups.get(group), channels }, filters.get(piece));
            let are_new = if is_last { block == 0 } else { !has_panels };
            if self.tiling.panels == Panels::Packed && (are_new || self.tiling.has_large_panels()) {
                let start = self.packed(call, group, &filters, &source.channels).offset;
                let len = source.channels.len() * correlation.taps() * panel_width;
                let panels = (filters.len().div_ceil(shape.panel_filters()), self.tiling.panel_pitch);
                ahead = Ahead::block(start, registers.lane_bytes, [(len, 1), panels]);
            } else if are_new || self.tiling.panels == Panels::Passing {
                ahead = shape.matrix.ahead(call, &source, filters);
            }
            ahead = ahead.and(patch.ahead(call, &blocks.get(block), &source));
        }
        if is_last {
            let [group, piece, block] = self.tiling.place(task);
            let target = Channels { groups: shape.groups.get(group), channels: filters.get(piece) };
            if self.tiling.sums_pitch.is_some() {
                ahead = ahead.and(correlation.target.ahead(call, correlation.dtype, &blocks.get(block), &target));
            }
            if correlation.has_epilogue() {
                ahead = ahead.and(correlation.epilogue_ahead(call, &blocks.get(block), &target));
            }
        }
        ahead
    }

    /// # Safety
    /// As for [`Stage::run`]. `scratch` is one worker's, as `run` or its last task left it, nothing else uses this
    /// task's part of the target, and the type is summed in `V`.
    unsafe fn run_task<V: Vector>(&self, call: &Call, task: usize, scratch: Address) {
        let tiling = &self.tiling;
        let Shape { correlation, panel_width, unit, .. } = &tiling.shape;
        let [group, piece, block] = tiling.place(task);
        let (groups, filters) = (tiling.shape.groups.get(group), tiling.filters.get(piece));
        let block: Block = tiling.blocks.get(block);
        let [patch, own_panels, own_sums] = tiling.parts.each_ref().map(|part| part.reals::<V::Real>(scratch));
        // SAFETY: `run` has set it, and it is this worker's.
        let memo = unsafe { &mut *tiling.memo.within(scratch) };
        let has_panels = std::mem::replace(&mut memo.panels, [group, piece]) == [group, piece];

        let target = correlation.target.index(groups.start, filters.start, block.start);
        let (sums, early_blend, late_blend) = match tiling.sums_pitch {
            Some(_) => (own_sums, (1.0, 0.0), correlation.blend(call)),
            None => (
                correlation.target.address(call, correlation.dtype, target).pointer(),
                correlation.blend(call),
                (1.0, 0.0),
            ),
        };
        let finish =
            correlation.finish_in_target(self.finisher.as_ref(), call, [groups.start, filters.start], block.start);
        for (step, channels) in tiling.channels.iter().enumerate() {
            let first_row = channels.start * correlation.taps() * panel_width;
            let (panels, are_ready) = match tiling.panels {
                Panels::Packed => (self.packed(call, group, &filters, &channels).pointer(), true),
                Panels::Kept => (own_panels.wrapping_add(first_row), has_panels),
                Panels::Passing => (own_panels, false),
            };
            let source = Channels { groups: groups.clone(), channels };
            // SAFETY: the block and the channels lie in the operands, and the tiling sized each part of the scratch
            // memory. A finisher is only made for inputs that lie as it needs.
            unsafe {
                if !are_ready {
                    self.read_panels::<V>(call, &source, &filters, panels);
                }
                Product {
                    a: tiling.patch.load::<V>(call, &block, &source, patch, &mut memo.margins),
                    a_rows: &self.pixels[..block.len()],
                    a_depth: self.depth.get(source.channels.len()),
                    lanewise: *unit > 1,
                    b: panels,
                    b_pitch: *panel_width,
                    panel_width: *panel_width,
                    panel_pitch: tiling.panel_pitch,
                    c: sums,
                    c_rows: &self.sums_rows[..block.len()],
                    columns: filters.len() * unit,
                    alpha: Stored::from_f64(early_blend.0),
                    beta: if source.channels.start == 0 { Stored::from_f64(early_blend.1) } else { Real::ONE },
                    ahead: self.ahead(call, task, step, has_panels),
                }
                .run_and_finish::<V>(finish.as_ref().filter(|_| step + 1 == tiling.channels.count()));
            }
        }
        if tiling.sums_pitch.is_some() || (correlation.has_epilogue() && finish.is_none()) {
            let sums = Sums { start: sums.cast_const(), pixels: self.sums_strides, channel: *unit, group: 1 };
            // SAFETY: the block is this task's, and the products have filled the sums.
            unsafe {
                correlation.finish::<V>(call, &block, &Channels { groups, channels: filters }, &sums, late_blend)
            };
        }
    }
}
