//! Winograd's method for the filter: both images go to the points, and only their summed product comes back.

use std::ops::Range;

use super::forward::slices;
use super::square::Points;
use super::tiles::{Staging, Tiles};
use super::{Form, POINT, PRODUCT_TRAFFIC, SPREAD_TRAFFIC, traffic};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Channels, Cut, Part, Scratch, offsets, unravel};
use crate::cpu::conv::partials::{ADDING, add_up};
use crate::cpu::conv::{Costs, Setting, Stage};
use crate::cpu::cost::{self, Estimate};
use crate::cpu::gemm::Product;
use crate::cpu::simd::{Real, Vector, dispatch};
use crate::cpu::threads::{self, parallel_for, share};

/// On the form in passes, where one core multiplies what others have transformed.
const CROSSING_FACTOR: f64 = 1.22;

struct Tiling {
    tiles: Tiles,
    form: Form,
    /// A task sums one piece of the channels, for one piece of the bands.
    channels: Cut,
    bands: Cut,
    /// The cells whose points are held at once.
    cells: Cut,
    /// The copies of the filter that are added up: one for each share of the cells if fused, and otherwise the total
    /// and the latest round. One alone is written out as it is made.
    copies: usize,
    /// For one piece of the channels.
    source: Points,
    /// For one band, as the sums are.
    target: Points,
    sums: Points,
    scratch: Scratch,
    staging: Staging,
    own_sums: Part,
    /// The source and the target, in a worker's scratch memory if fused, and otherwise after all of that.
    held: [Part; 2],
    taps: Part,
    shared: Scratch,
}

impl Tiling {
    fn new(tiles: &Tiles, form: Form, channels: Cut, bands: Cut, cells: Cut, splits: usize) -> Self {
        let bytes = |len: usize| len.saturating_mul(tiles.registers.lane_bytes);
        let copies = cells.count().min(if form == Form::Fused { splits } else { 2 });
        let source = tiles.source_layout(cells.size, channels.size);
        let target = tiles.layout(cells.size * tiles.per_cell(), tiles.band_width);
        let sums = tiles.layout(channels.size * tiles.planes(), tiles.band_width);
        let (mut scratch, mut shared) = (Scratch::default(), Scratch::default());
        let staging = tiles.staging(&mut scratch, channels.size);
        let own_sums = scratch.reserve(bytes(sums.len * bands.size));
        let held = match form {
            Form::Fused => [source.len, target.len].map(|len| scratch.reserve(bytes(len))),
            Form::Passes => {
                [source.len * channels.count(), target.len * bands.len].map(|len| shared.reserve(bytes(len)))
            }
        };
        let blocks = tiles.correlation.groups * bands.len * channels.count();
        let copy = blocks * channels.size * tiles.correlation.taps() * tiles.band_width;
        let taps = shared.reserve(if copies > 1 { bytes(copy).saturating_mul(copies) } else { 0 });
        Self {
            tiles: *tiles,
            form,
            channels,
            bands,
            cells,
            copies,
            source,
            target,
            sums,
            scratch,
            staging,
            own_sums,
            held,
            taps,
            shared,
        }
    }

    /// The tasks of the fused form.
    fn grid(&self) -> [usize; 4] {
        [self.copies, self.tiles.correlation.groups, self.bands.count(), self.channels.count()]
    }

    /// The blocks of one copy of the filter.
    fn blocks(&self) -> [usize; 3] {
        [self.tiles.correlation.groups, self.bands.len, self.channels.count()]
    }

    fn block_len(&self) -> usize {
        self.channels.size * self.tiles.correlation.taps() * self.tiles.band_width
    }

    fn own_bytes(&self) -> usize {
        let tasks = if self.form == Form::Fused { self.grid().iter().product() } else { usize::MAX };
        self.scratch.bytes.saturating_mul(cost::workers(tasks))
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        let Self { tiles, channels, bands, cells, copies, .. } = self;
        let held = self.scratch.bytes.saturating_add(if self.form == Form::Passes { self.shared.bytes } else { 0 });
        let moving = |points: &Points| traffic(tiles, points.len, held);
        let source = cells.size as f64 * tiles.source_cost(channels.size) + SPREAD_TRAFFIC * moving(&self.source);
        let target = cells.size as f64 * tiles.target_cost() + SPREAD_TRAFFIC * moving(&self.target);
        let (rows, depth) = (channels.size * tiles.planes(), cells.size * tiles.per_cell());
        let point = POINT + tiles.registers.product_cost(rows, depth, tiles.band_width, tiles.panel_width);
        let product = tiles.points() as f64 * point + PRODUCT_TRAFFIC * (moving(&self.source) + moving(&self.target));
        let collect = tiles.filter_cost(channels.size);
        let blocks: usize = self.blocks().iter().product();
        let adding = |copies: usize| ADDING * (copies * blocks * self.block_len() / tiles.registers.lanes) as f64;
        let (summing, adding) = match self.form {
            Form::Fused => {
                let round = source + bands.size as f64 * (target + product + PRODUCT_TRAFFIC * moving(&self.sums));
                let task =
                    cells.count().div_ceil(*copies) as f64 * round + bands.size as f64 * (collect + moving(&self.sums));
                let tasks = self.grid().iter().product();
                (cost::elapsed(tasks, tasks as f64 * task), adding(*copies))
            }
            Form::Passes => {
                let (tasks, slices) = (bands.len * channels.count(), slices(cells.size).count());
                let spreading = cost::elapsed(slices, channels.count() as f64 * source + bands.len as f64 * target);
                let round = CROSSING_FACTOR * (spreading + cost::elapsed(tasks, tasks as f64 * (product + collect)));
                ((tiles.correlation.groups * cells.count()) as f64 * round, adding(cells.count()))
            }
        };
        summing + if *copies > 1 { cost::elapsed(threads::count(), adding) } else { 0.0 }
    }

    fn bytes(&self) -> usize {
        self.own_bytes().saturating_add(self.shared.bytes)
    }
}

fn tilings(tiles: Tiles, form: Form) -> Vec<Tiling> {
    let (all, bands, lanes) = (tiles.correlation.channels, tiles.bands.count(), tiles.registers.lanes);
    let (widths, depths): (&[usize], &[usize]) = match form {
        Form::Fused => (&[32, 64, 128], &[16, 32, 64, 128]),
        Form::Passes => (&[16, 32, 48], &[32, 128, 256, 512]),
    };
    let cuts = |len: usize, limits: &[usize], divisor: usize, unit: usize| {
        let mut cuts: Vec<_> = limits.iter().map(|limit| Cut::at_most(len, limit / divisor, unit)).collect();
        cuts.dedup_by_key(|cut| cut.size);
        cuts
    };
    let mut tilings = Vec::new();
    for channels in cuts(all, widths, 1, lanes) {
        for cells in cuts(tiles.cells(), depths, tiles.per_cell(), 1) {
            for bands in cuts(bands, if form == Form::Fused { &[1, 4] } else { &[1] }, 1, 1) {
                let tasks = tiles.correlation.groups * bands.count() * channels.count();
                let mut splits = vec![threads::count().div_ceil(tasks), threads::count()];
                splits.dedup_by_key(|splits| if form == Form::Fused { *splits } else { 0 });
                tilings
                    .extend(splits.into_iter().map(|splits| Tiling::new(&tiles, form, channels, bands, cells, splits)));
            }
        }
    }
    tilings
}

pub(super) fn plan(setting: &Setting, transforms: impl Iterator<Item = Tiles>, form: Form) -> Option<Box<dyn Stage>> {
    let tiling = Tiling::best(transforms.flat_map(|tiles| tilings(tiles, form)), setting.limit)?;
    let (tiles, channels) = (&tiling.tiles, tiling.channels.size);
    Some(Box::new(FilterGradient {
        source_rows: tiles.source_offsets(channels, channels),
        sums_rows: offsets([channels * tiles.planes()], [tiling.sums.row]),
        depth: offsets([tiling.cells.size * tiles.per_cell()], [tiling.source.row]),
        run: dispatch!(setting.isa, tiles.correlation.dtype, V => FilterGradient::run_with::<V>),
        tiling,
    }))
}

struct FilterGradient {
    tiling: Tiling,
    source_rows: Vec<usize>,
    sums_rows: Vec<usize>,
    depth: Vec<usize>,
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

fn of(group: usize, channels: Range<usize>) -> Channels {
    Channels { groups: group..group + 1, channels }
}

impl FilterGradient {
    /// # Safety
    /// As for [`Stage::run`].
    unsafe fn run_with<V: Vector>(&self, call: &Call) {
        let tiling = &self.tiling;
        // SAFETY: each form goes to its own function.
        unsafe { if tiling.form == Form::Fused { self.fused::<V>(call) } else { self.passes::<V>(call) } };
        if tiling.copies > 1 {
            parallel_for(tiling.blocks().iter().product(), |index, _| {
                let block = unravel(index, tiling.blocks());
                // SAFETY: the first copy holds the total, and each block is a part of the filter of its own.
                unsafe { self.write::<V>(call, block, self.taps(call, 0, block).pointer()) };
            });
        }
    }

    /// Leaves the total in the first copy, or in the filter itself if there is only one.
    ///
    /// # Safety
    /// As for [`Stage::run`], where the form is [`Form::Fused`].
    unsafe fn fused<V: Vector>(&self, call: &Call) {
        let tiling = &self.tiling;
        let Tiling { tiles, copies, source, target, sums, .. } = tiling;
        parallel_for(tiling.grid().iter().product(), |task, worker| {
            let ([copy, group, bands, piece], scratch) =
                (unravel(task, tiling.grid()), tiling.scratch.of(worker, call.workspace));
            let (place, bands, channels) =
                ((call, &tiling.staging, scratch), tiling.bands.get(bands), of(group, tiling.channels.get(piece)));
            let [own_source, own_target] = tiling.held.each_ref().map(|part| part.reals::<V::Real>(scratch));
            let sums_of =
                |band: usize| tiling.own_sums.reals::<V::Real>(scratch).wrapping_add((band - bands.start) * sums.len);
            // SAFETY: the worker's memory holds the staging, both images' points and the sums of its bands. There are
            // no more copies than cuts of cells, so a first round fills the sums. Each task has its own blocks of a
            // copy.
            unsafe {
                for (round, cells) in
                    share(tiling.cells.count(), *copies, copy).map(|index| tiling.cells.get(index)).enumerate()
                {
                    tiles.spread_source::<V>(place, &cells, &channels, (own_source, *source), tiling.channels.size);
                    for band in bands.clone() {
                        tiles.spread_target::<V>(
                            place,
                            &cells,
                            &of(group, tiles.bands.get(band)),
                            (own_target, *target),
                        );
                        self.multiply::<V>(
                            [band, piece],
                            cells.len(),
                            [own_source, own_target, sums_of(band)],
                            round > 0,
                        );
                    }
                }
                bands
                    .clone()
                    .for_each(|band| self.collect::<V>(call, scratch, copy, [group, band, piece], sums_of(band)));
            }
        });
        if *copies > 1 {
            let len = tiling.blocks().iter().product::<usize>() * tiling.block_len();
            // SAFETY: the tasks have ended, and the copies lie one after another, in rows of whole vectors.
            unsafe { add_up::<V>(self.taps(call, 0, [0; 3]), len, *copies) };
        }
    }

    /// The same, in passes.
    ///
    /// # Safety
    /// As for [`Stage::run`], where the form is [`Form::Passes`].
    unsafe fn passes<V: Vector>(&self, call: &Call) {
        let tiling = &self.tiling;
        let Tiling { tiles, channels, source, target, held, .. } = tiling;
        let (shared, [groups, bands, pieces]) = (call.workspace.plus(tiling.own_bytes()), tiling.blocks());
        let at = |part: usize, points: &Points, index: usize, cell: usize| {
            held[part].reals::<V::Real>(shared).wrapping_add(index * points.len + cell * tiles.per_cell() * points.row)
        };
        for (round, cells) in tiling.cells.iter().enumerate() {
            let slices = slices(cells.len());
            for group in 0..groups {
                parallel_for(slices.count(), |slice, worker| {
                    let (place, own) =
                        ((call, &tiling.staging, tiling.scratch.of(worker, call.workspace)), slices.get(slice));
                    let cells = cells.start + own.start..cells.start + own.end;
                    for (piece, part) in channels.iter().enumerate() {
                        let to = (at(0, source, piece, own.start), *source);
                        // SAFETY: each worker has a staging, and each slice its own rows of each piece's points.
                        unsafe { tiles.spread_source::<V>(place, &cells, &of(group, part), to, channels.size) };
                    }
                    for (band, part) in tiles.bands.iter().enumerate() {
                        // SAFETY: the slice has its own rows of each band's points too.
                        unsafe {
                            tiles.spread_target::<V>(
                                place,
                                &cells,
                                &of(group, part),
                                (at(1, target, band, own.start), *target),
                            )
                        };
                    }
                });
                parallel_for(bands * pieces, |task, worker| {
                    let ([band, piece], scratch) =
                        (unravel(task, [bands, pieces]), tiling.scratch.of(worker, call.workspace));
                    let sums = tiling.own_sums.reals(scratch);
                    // SAFETY: the pass before has filled the points. The sums are the worker's, and the block is the
                    // task's.
                    unsafe {
                        self.multiply::<V>(
                            [band, piece],
                            cells.len(),
                            [at(0, source, piece, 0), at(1, target, band, 0), sums],
                            false,
                        );
                        self.collect::<V>(call, scratch, round.min(1), [group, band, piece], sums);
                    }
                });
            }
            if round > 0 {
                // SAFETY: a second round means two copies, in rows of whole vectors, and its tasks have ended.
                unsafe { add_up::<V>(self.taps(call, 0, [0; 3]), groups * bands * pieces * tiling.block_len(), 2) };
            }
        }
    }

    /// # Safety
    /// Each pointer starts the tiling's layout of that name. The source and the target are filled for the tiles of
    /// `cells`. The sums are this thread's alone, and are filled if it `adds`.
    unsafe fn multiply<V: Vector>(
        &self,
        [band, piece]: [usize; 2],
        cells: usize,
        [source, target, sums]: [*mut V::Real; 3],
        adds: bool,
    ) {
        let (tiling, tiles) = (&self.tiling, &self.tiling.tiles);
        let rows = tiling.channels.get(piece).len() * tiles.planes();
        let product = Product {
            a: source,
            a_rows: &self.source_rows[..rows],
            a_depth: &self.depth[..cells * tiles.per_cell()],
            lanewise: false,
            b: target,
            b_pitch: tiling.target.row,
            panel_width: tiles.panel_width,
            panel_pitch: tiles.panel_width,
            c: sums,
            c_rows: &self.sums_rows[..rows],
            columns: tiles.bands.get(band).len().next_multiple_of(V::LANES),
            alpha: Real::ONE,
            beta: if adds { Real::ONE } else { Real::ZERO },
            ahead: Ahead::NOTHING,
        };
        let steps = [tiling.source.point, tiling.target.point, tiling.sums.point];
        // SAFETY: the tables name rows of the three layouts, and the target's are filled up to whole vectors.
        unsafe { product.run_series::<V>((tiles.points(), steps), (&mut Ahead::NOTHING.over(0, 0), true)) };
    }

    /// Turns the sums of a block into taps: in their copy, or in the filter itself if there is only one.
    ///
    /// # Safety
    /// `call` is as for [`Stage::run`], and `sums` holds the block's. `scratch`, one worker's memory, and the block of
    /// that copy or of the filter are this thread's alone.
    unsafe fn collect<V: Vector>(
        &self,
        call: &Call,
        scratch: Address,
        copy: usize,
        block: [usize; 3],
        sums: *mut V::Real,
    ) {
        let tiling = &self.tiling;
        let taps =
            if tiling.copies > 1 { self.taps(call, copy, block).pointer() } else { tiling.staging.taps.reals(scratch) };
        let sizes = [tiling.channels.get(block[2]).len(), tiling.tiles.bands.get(block[1]).len()];
        // SAFETY: a copy's block and the staging's taps both have `block_len` elements, and the first call fills what
        // the second reads.
        unsafe {
            tiling.tiles.collect_filter::<V>((call, &tiling.staging, scratch), sizes, (sums, tiling.sums), taps);
            if tiling.copies == 1 {
                self.write::<V>(call, block, taps);
            }
        }
    }

    /// # Safety
    /// The block of the filter is valid for writing in `call` and is this thread's alone, and `taps` holds its rows.
    unsafe fn write<V: Vector>(&self, call: &Call, [group, band, piece]: [usize; 3], taps: *mut V::Real) {
        let Tiling { tiles, channels, .. } = &self.tiling;
        // SAFETY: the block's rows are `band_width` apart, as `collect_filter` leaves them.
        unsafe {
            tiles.matrix.write::<V>(
                call,
                &of(group, channels.get(piece)),
                tiles.bands.get(band),
                taps,
                tiles.band_width,
            )
        }
    }

    fn taps(&self, call: &Call, copy: usize, [group, band, piece]: [usize; 3]) -> Address {
        let (tiling, [groups, bands, pieces]) = (&self.tiling, self.tiling.blocks());
        let index = ((copy * groups + group) * bands + band) * pieces + piece;
        let start = Address::of(tiling.taps.within(call.workspace.plus(tiling.own_bytes())));
        start.plus(index * tiling.block_len() * tiling.tiles.registers.lane_bytes)
    }
}
