//! Winograd's method for the target.

use std::ops::Range;

use super::square::Points;
use super::tiles::{Place, STAGED_CHANNELS, Staging, Tiles};
use super::{Form, POINT, PRODUCT_TRAFFIC, SPREAD_TRAFFIC, traffic};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Channels, Cut, Part, Scratch, offsets, unravel};
use crate::cpu::conv::{Costs, Packing, Setting, Stage};
use crate::cpu::cost::{self, Estimate};
use crate::cpu::gemm::{Finisher, MOST_FETCHED, Product};
use crate::cpu::simd::{Real, Vector, dispatch};
use crate::cpu::threads::{self, parallel_for};

const MAX_DEPTH: usize = 512;

/// The factor on [`traffic`] for storing the packed filter.
const PACK_TRAFFIC: f64 = 2.0;
/// Bringing a vector of a kept filter from main memory: what the products do not hide of a packed one's wait, and
/// the whole wait for one that tasks read in short runs.
const COLD_PACKED_VECTOR: f64 = 7.0;
const COLD_PLAIN_VECTOR: f64 = 50.0;
/// A vector of points that one core writes and another reads.
const CROSSING_VECTOR: f64 = 3.0 * cost::MEMORY;
/// The most bytes of a packed filter that compete with the points for a core's cache.
const CACHED_FILTER_BYTES: usize = 2 * cost::BUFFER_BYTES;

struct Tiling {
    tiles: Tiles,
    form: Form,
    packing: Packing,
    keeps_filter: bool,
    /// The channels of one product.
    channels: Cut,
    /// The cells whose points are held at once: a task's if fused, and otherwise those of one round of passes.
    cells: Cut,
    /// Into how many tasks those are split: by bands if fused, and otherwise by cells for each band.
    splits: usize,
    source: Points,
    /// For one band, as the sums are.
    filter: Points,
    sums: Points,
    scratch: Scratch,
    staging: Staging,
    own_filter: Part,
    /// The source and the sums, in a worker's scratch memory if fused, and otherwise after all of that.
    held: [Part; 2],
    shared: Scratch,
}

impl Tiling {
    fn new(setting: &Setting, tiles: &Tiles, form: Form, packing: Packing, cells: Cut, splits: usize) -> Self {
        let Tiles { correlation, registers, band_width, bands, .. } = *tiles;
        let bytes = |len: usize| len.saturating_mul(registers.lane_bytes);
        let depth = match packing {
            Packing::Ahead => MAX_DEPTH,
            Packing::InTasks => 2 * cost::BUFFER_BYTES / bytes(tiles.points() * band_width),
        };
        let channels = Cut::at_most(correlation.channels, depth / tiles.planes(), STAGED_CHANNELS);
        let source = tiles.source_layout(cells.size, correlation.channels);
        let filter = tiles.layout(channels.size * tiles.planes(), band_width);
        let sums = tiles.layout(cells.size * tiles.per_cell(), band_width);
        let (mut scratch, mut shared) = (Scratch::default(), Scratch::default());
        let staging = tiles.staging(&mut scratch, STAGED_CHANNELS);
        let own_filter = scratch.reserve(if packing == Packing::InTasks { bytes(filter.len) } else { 0 });
        let held = match form {
            Form::Fused => [source.len, sums.len].map(|len| scratch.reserve(bytes(len))),
            Form::Passes => [source.len, sums.len.saturating_mul(bands.count())].map(|len| shared.reserve(bytes(len))),
        };
        Self {
            tiles: *tiles,
            form,
            packing,
            keeps_filter: setting.keeps_filter,
            channels,
            cells,
            splits,
            source,
            filter,
            sums,
            scratch,
            staging,
            own_filter,
            held,
            shared,
        }
    }

    /// The tasks of the fused form.
    fn grid(&self) -> [usize; 3] {
        [self.tiles.correlation.groups, self.splits, self.cells.count()]
    }

    /// The channels of the tasks that transform the source of `cells`, which alone may be too few to share out.
    fn source_parts(&self, cells: usize) -> Cut {
        let (all, parts) = (self.tiles.correlation.channels, (4 * threads::count()).div_ceil(slices(cells).count()));
        Cut::at_most(all, all.div_ceil(parts), self.tiles.widest_band())
    }

    fn own_bytes(&self) -> usize {
        let tasks = if self.form == Form::Fused { self.grid().iter().product() } else { usize::MAX };
        self.scratch.bytes.saturating_mul(cost::workers(tasks))
    }

    /// The pieces of the whole filter.
    fn pieces(&self) -> [usize; 3] {
        [self.tiles.correlation.groups, self.tiles.bands.count(), self.channels.count()]
    }

    /// The bytes of the packed filter, and then of the scratch memory with which each worker makes it.
    fn packed_bytes(&self) -> [usize; 2] {
        let pieces: usize = self.pieces().iter().product();
        let filter = pieces.saturating_mul(self.filter.len * self.tiles.registers.lane_bytes);
        if self.packing == Packing::Ahead {
            [filter, cost::workers(pieces) * self.pack_scratch().0.bytes]
        } else {
            [0; 2]
        }
    }

    fn pack_scratch(&self) -> (Scratch, Staging) {
        let mut scratch = Scratch::default();
        let staging = self.tiles.staging(&mut scratch, STAGED_CHANNELS);
        (scratch, staging)
    }

    fn pack_cost(&self) -> f64 {
        let pieces = self.pieces().iter().product();
        let each = self.tiles.filter_cost(self.channels.size)
            + PACK_TRAFFIC * traffic(&self.tiles, self.filter.len, self.packed_bytes()[0]);
        let crossing = self.crossing_cost(self.packed_bytes()[0]);
        if self.packing == Packing::Ahead { cost::elapsed(pieces, pieces as f64 * each) + crossing } else { 0.0 }
    }

    /// Of points that all workers write, and then all read.
    fn crossing_cost(&self, bytes: usize) -> f64 {
        let (workers, registers) = (threads::count() as f64, self.tiles.registers);
        CROSSING_VECTOR * (bytes / registers.lane_bytes / registers.lanes) as f64 * (1.0 - 1.0 / workers) / workers
    }

    fn cold_cost(&self) -> f64 {
        let Tiles { correlation, registers, .. } = &self.tiles;
        let weights = [correlation.groups, correlation.channels, correlation.filters, correlation.taps()];
        let cost = match self.packing {
            _ if !self.keeps_filter => 0.0,
            Packing::Ahead => COLD_PACKED_VECTOR * (self.packed_bytes()[0] / registers.lane_bytes) as f64,
            Packing::InTasks => COLD_PLAIN_VECTOR * weights.iter().map(|&size| size as f64).product::<f64>(),
        };
        cost / (registers.lanes * threads::count()) as f64
    }

    fn run_cost(&self) -> f64 {
        let Self { tiles, channels, cells, splits, .. } = self;
        let Tiles { correlation, registers, bands, .. } = tiles;
        let packed = self.packed_bytes()[0];
        let held = self.scratch.bytes.saturating_add(self.shared.bytes).saturating_add(packed.min(CACHED_FILTER_BYTES));
        let pieces = channels.len as f64 / channels.size as f64;
        let product = |cells: usize| {
            let (rows, depth) = (cells * tiles.per_cell(), channels.size * tiles.planes());
            let filter = match self.packing {
                Packing::Ahead => PRODUCT_TRAFFIC * traffic(tiles, self.filter.len, packed.max(held)),
                Packing::InTasks => tiles.filter_cost(channels.size),
            };
            let point = POINT + registers.product_cost(rows, depth, tiles.band_width, tiles.panel_width);
            let moving = traffic(tiles, tiles.points() * rows * (depth + tiles.band_width), held);
            pieces * (filter + tiles.points() as f64 * point + PRODUCT_TRAFFIC * moving)
        };
        let spread = cells.size as f64 * tiles.source_cost(channels.len)
            + SPREAD_TRAFFIC * traffic(tiles, self.source.len, held);
        let collect = cells.size as f64 * tiles.target_cost() + traffic(tiles, self.sums.len, held);
        // A short last round counts halfway between its share and a full one.
        let rounds = correlation.groups as f64 * (cells.count() as f64 + cells.len as f64 / cells.size as f64) / 2.0;
        self.cold_cost()
            + match self.form {
                Form::Fused => {
                    let task = spread + bands.count().div_ceil(*splits) as f64 * (product(cells.size) + collect);
                    cost::elapsed(self.grid().iter().product(), rounds * *splits as f64 * task)
                }
                Form::Passes => {
                    let (tasks, slices) = (bands.count() * splits, slices(cells.size).count());
                    let products = cost::elapsed(tasks, tasks as f64 * product(cells.size.div_ceil(*splits)));
                    let collecting = cost::elapsed(slices * bands.count(), bands.count() as f64 * collect);
                    let spreading = cost::elapsed(slices * self.source_parts(cells.size).count(), spread);
                    rounds * (spreading + products + collecting + self.crossing_cost(self.shared.bytes))
                }
            }
    }
}

/// The tasks of a pass that only transforms.
pub(super) fn slices(cells: usize) -> Cut {
    Cut::at_most(cells, cells.div_ceil(4 * threads::count()), 1)
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        self.run_cost() + if self.keeps_filter { 0.0 } else { self.pack_cost() }
    }

    fn bytes(&self) -> usize {
        self.packed_bytes().into_iter().fold(self.own_bytes().saturating_add(self.shared.bytes), usize::saturating_add)
    }
}

pub(super) fn plan(
    setting: &Setting,
    transforms: impl Iterator<Item = Tiles>,
    form: Form,
    packing: Packing,
) -> Option<Box<dyn Stage>> {
    let tilings = transforms.flat_map(|tiles| {
        let rows: &[usize] =
            if form == Form::Fused { &[6, 12, 18, 24, 36, 48, 72, 96, 144] } else { &[24, 96, 192, 384, 768] };
        let mut cuts: Vec<_> =
            rows.iter().map(|rows| Cut::at_most(tiles.cells(), rows / tiles.per_cell(), 1)).collect();
        cuts.dedup_by_key(|cut| cut.size);
        cuts.into_iter().flat_map(move |cells| {
            let most = if form == Form::Fused { tiles.bands.count() } else { cells.size };
            cost::halvings(most.min(threads::count()))
                .map(move |splits| Tiling::new(setting, &tiles, form, packing, cells, splits))
        })
    });
    let tiling = Tiling::best(tilings, setting.limit)?;
    let (tiles, rows) = (&tiling.tiles, tiling.cells.size * tiling.tiles.per_cell());
    Some(Box::new(Forward {
        source_rows: offsets([rows], [tiling.source.row]),
        sums_rows: offsets([rows], [tiling.sums.row]),
        depth: tiles.source_offsets(tiling.channels.size, tiling.channels.len),
        pack: dispatch!(setting.isa, tiles.correlation.dtype, V => Forward::pack_with::<V>),
        run: dispatch!(setting.isa, tiles.correlation.dtype, V => Forward::run_with::<V>),
        finisher: tiles.finisher(),
        fetches_in_tiles: tiling.packed_bytes()[0] <= cost::own_cache_bytes(),
        tiling,
    }))
}

struct Forward {
    tiling: Tiling,
    source_rows: Vec<usize>,
    sums_rows: Vec<usize>,
    depth: Vec<usize>,
    finisher: Option<Finisher>,
    /// Whether the products fetch the images ahead, and not the filter.
    fetches_in_tiles: bool,
    pack: unsafe fn(&Self, &Call),
    run: unsafe fn(&Self, &Call),
}

impl Stage for Forward {
    fn costs(&self) -> Costs {
        let (tiling, [filter, staging]) = (&self.tiling, self.tiling.packed_bytes());
        let workspace = tiling.own_bytes().saturating_add(tiling.shared.bytes);
        Costs { run: tiling.run_cost(), pack: tiling.pack_cost(), workspace, packed: filter.saturating_add(staging) }
    }

    fn packed_form(&self) -> Option<String> {
        let Tiling { tiles, packing, channels, filter, .. } = &self.tiling;
        let form = (tiles.matrix.form(), tiles.size, tiles.bands, channels, filter);
        (*packing == Packing::Ahead).then(|| format!("winograd {form:?}"))
    }

    unsafe fn pack(&self, call: &Call) {
        if self.tiling.packing == Packing::Ahead {
            // SAFETY: the contract is the same, and `plan` chose the vector.
            unsafe { (self.pack)(self, call) }
        }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: the contract is the same, and `plan` chose the vector.
        unsafe { (self.run)(self, call) }
    }
}

impl Forward {
    /// # Safety
    /// As for [`Stage::pack`], where the packing is [`Packing::Ahead`].
    unsafe fn pack_with<V: Vector>(&self, call: &Call) {
        let (Tiling { tiles, channels, filter, .. }, pieces) = (&self.tiling, self.tiling.pieces());
        let ((scratch, staging), after) = (self.tiling.pack_scratch(), call.packed.plus(self.tiling.packed_bytes()[0]));
        parallel_for(pieces.iter().product(), |index, worker| {
            let [group, band, piece] = unravel(index, pieces);
            let source = Channels { groups: group..group + 1, channels: channels.get(piece) };
            let to = call.packed.pointer::<V::Real>().wrapping_add(index * filter.len);
            // SAFETY: `packed_bytes` counts a piece for each task, and after those a staging for each worker.
            unsafe {
                tiles.spread_filter::<V>(
                    (call, &staging, scratch.of(worker, after)),
                    &source,
                    &tiles.bands.get(band),
                    (to, *filter),
                )
            };
        });
    }

    /// # Safety
    /// As for [`Stage::run`].
    unsafe fn run_with<V: Vector>(&self, call: &Call) {
        let tiling = &self.tiling;
        let Tiling { tiles, splits, source, sums, held, .. } = tiling;
        let (all, bands) = (tiles.correlation.channels, tiles.bands.count());
        let place = |worker: usize| (call, &tiling.staging, tiling.scratch.of(worker, call.workspace));
        let of = |group: usize, channels: Range<usize>| Channels { groups: group..group + 1, channels };
        if tiling.form == Form::Fused {
            return parallel_for(tiling.grid().iter().product(), |task, worker| {
                let ([group, split, block], place) = (unravel(task, tiling.grid()), place(worker));
                let (cells, [own_source, own_sums]) =
                    (tiling.cells.get(block), held.each_ref().map(|part| part.reals(place.2)));
                // SAFETY: the worker's memory holds the staging and the points of one cut of cells. Each step fills
                // what the next reads, and the tasks cut up the target by group, band and cells.
                unsafe {
                    tiles.spread_source::<V>(place, &cells, &of(group, 0..all), (own_source, *source), all);
                    for band in threads::share(bands, *splits, split) {
                        let is_last = band + 1 == threads::share(bands, *splits, split).end;
                        let next = tiling.cells.get((block + 1).min(tiling.cells.count() - 1));
                        let ahead =
                            if is_last { tiles.source_ahead(call, &next, &of(group, 0..all)) } else { Ahead::NOTHING };
                        let filters = of(group, tiles.bands.get(band));
                        let ahead = tiles.target_ahead(call, &cells, &filters).and(ahead);
                        self.multiply::<V>(place, [group, band], cells.len(), [own_source, own_sums], &ahead);
                        tiles.collect_target::<V>(place, &cells, &filters, (own_sums, *sums), self.finisher.as_ref());
                    }
                }
            });
        }
        let shared: Address = call.workspace.plus(tiling.own_bytes());
        let source_at =
            |cell: usize| held[0].reals::<V::Real>(shared).wrapping_add(cell * tiles.per_cell() * source.row);
        let sums_at = |band: usize, cell: usize| {
            held[1].reals::<V::Real>(shared).wrapping_add(band * sums.len + cell * tiles.per_cell() * sums.row)
        };
        for (group, cells) in
            (0..tiles.correlation.groups).flat_map(|group| tiling.cells.iter().map(move |cells| (group, cells)))
        {
            let slices = slices(cells.len());
            let absolute = |slice: Range<usize>| cells.start + slice.start..cells.start + slice.end;
            let parts = tiling.source_parts(cells.len());
            parallel_for(slices.count() * parts.count(), |task, worker| {
                let (slice, part) = (slices.get(task / parts.count()), parts.get(task % parts.count()));
                let (to, cells) = (source_at(slice.start).wrapping_add(part.start), absolute(slice));
                // SAFETY: each worker has a staging, and each task its own whole vectors of rows of the shared source.
                unsafe { tiles.spread_source::<V>(place(worker), &cells, &of(group, part), (to, *source), all) };
            });
            let splits = cells.len().min(*splits);
            parallel_for(bands * splits, |task, worker| {
                let (band, own) = (task / splits, threads::share(cells.len(), splits, task % splits));
                // SAFETY: the pass before has filled the source, and each task has its own rows of one band's sums.
                unsafe {
                    self.multiply::<V>(
                        place(worker),
                        [group, band],
                        own.len(),
                        [source_at(own.start), sums_at(band, own.start)],
                        &Ahead::NOTHING,
                    )
                };
            });
            parallel_for(bands * slices.count(), |task, worker| {
                let (band, slice) = (task / slices.count(), slices.get(task % slices.count()));
                let (from, filters) = (sums_at(band, slice.start), of(group, tiles.bands.get(band)));
                // SAFETY: the pass before has filled the sums, and the tasks cut up the target by band and slice.
                unsafe {
                    tiles.collect_target::<V>(
                        place(worker),
                        &absolute(slice),
                        &filters,
                        (from, *sums),
                        self.finisher.as_ref(),
                    )
                };
            });
        }
    }

    /// The sums of one band at every point. It fetches `ahead` meanwhile.
    ///
    /// # Safety
    /// See [`Place`], and the packed filter is as for [`Stage::run`]. `source` and `sums` start rows of the tiling's
    /// layouts for the tiles of `cells`. The first are filled, and the second are this thread's alone.
    unsafe fn multiply<V: Vector>(
        &self,
        place: Place<'_>,
        [group, band]: [usize; 2],
        cells: usize,
        [source, sums]: [*mut V::Real; 2],
        ahead: &Ahead,
    ) {
        let (tiling, (call, _, scratch)) = (&self.tiling, place);
        let Tiling { tiles, filter, .. } = tiling;
        let (rows, filters) = (cells * tiles.per_cell(), tiles.bands.get(band));
        let products = tiles.points() * tiling.channels.count();
        let mut fetcher = (!self.fetches_in_tiles).then(|| ahead.over(products, usize::MAX));
        for (piece, channels) in tiling.channels.iter().enumerate() {
            let mut panels = tiling.own_filter.reals::<V::Real>(scratch);
            if tiling.packing == Packing::Ahead {
                let index = (group * tiles.bands.count() + band) * tiling.channels.count() + piece;
                panels = call.packed.pointer::<V::Real>().wrapping_add(index * filter.len);
            } else {
                let part = Channels { groups: group..group + 1, channels: channels.clone() };
                // SAFETY: when packing in tasks, the worker's `own_filter` has the layout of one piece.
                unsafe { tiles.spread_filter::<V>(place, &part, &filters, (panels, *filter)) };
            }
            let product = Product {
                a: source.wrapping_add(channels.start),
                a_rows: &self.source_rows[..rows],
                a_depth: &self.depth[..channels.len() * tiles.planes()],
                lanewise: false,
                b: panels,
                b_pitch: filter.row,
                panel_width: tiles.panel_width,
                panel_pitch: tiles.panel_width,
                c: sums,
                c_rows: &self.sums_rows[..rows],
                columns: filters.len().next_multiple_of(V::LANES),
                alpha: Real::ONE,
                beta: if piece == 0 { Real::ZERO } else { Real::ONE },
                ahead: Ahead::NOTHING,
            };
            let fetcher = fetcher.get_or_insert_with(|| ahead.over(products * product.stretches::<V>(), MOST_FETCHED));
            let steps = [tiling.source.point, filter.point, tiling.sums.point];
            // SAFETY: the tables name rows of the three layouts. The filter's are filled up to whole vectors, and the
            // first piece does not read the sums.
            unsafe { product.run_series::<V>((tiles.points(), steps), (fetcher, !self.fetches_in_tiles)) };
        }
    }
}
