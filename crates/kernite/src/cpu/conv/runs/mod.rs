//! The engine for layers that leave the others' vectors or windows mostly empty: few filters, few pixels, or windows
//! that lie largely in the padding.
//!
//! Its lanes go along the windows or along the rows of pixels, in all three passes, and each tile is trimmed to the
//! products that meet the input. So its time follows the useful work.

mod form;
mod tables;
mod tiling;

use std::array::from_fn;
use std::ops::Range;

pub(super) use form::Side;
use form::{FILTER, Form, GROUP, INDICES, LANE, Layout, ROW, Region, Sizes, Staged, Tile, has, own, sizes_of};
use tables::Tables;
use tiling::Tiling;

use super::correlation::{Correlation, Slide};
use super::partials::add_up;
use super::sums::Sums;
use super::transfer::{read, write};
use super::{Costs, Setting, Stage};
use crate::DType;
use crate::backend::{Address, Arg, Call};
use crate::cpu::blocks::{Block, Channels, Cut, unravel};
use crate::cpu::cost::{self, Estimate};
use crate::cpu::gemm::runs::{ACROSS, ALONG, IMAGE};
use crate::cpu::simd::{Vector, dispatch};
use crate::cpu::threads::{parallel_for, share};
use crate::op::conv::Pass;
use crate::op::nest::Axis;

/// Declines only where the workspace is too small.
pub(super) fn plan(setting: &Setting, forward: &Correlation, pass: Pass, side: Side) -> Option<Box<dyn Stage>> {
    let layouts = (0..4).map(|bits| Layout { interleaved: bits & 1 != 0, keeps_gaps: bits & 2 != 0 });
    let forms = layouts.map(|layout| Form::new(forward, pass, side, layout)).filter(Form::is_distinct);
    let tilings = forms.filter_map(|form| Tiling::search(&form, setting.registers, setting.limit));
    let run = dispatch!(setting.isa, forward.dtype, V => Engine::run_with::<V> as unsafe fn(&Engine, &Call));
    Some(Box::new(Engine { tiling: Tiling::best(tilings, setting.limit)?, run }))
}

/// The seconds that the useful products take at full speed, or the tensors' passage through the cache if that is more.
pub(super) fn bound(setting: &Setting, forward: &Correlation) -> f64 {
    let form = Form::new(forward, Pass::Forward, Side::Taps, Layout { interleaved: false, keeps_gaps: false });
    let pairs = |slide: &Slide| {
        // The taps that an output meets change slowly, so a few outputs stand for all.
        let outputs = Cut::at_most(slide.target, slide.target.div_ceil(16), 1);
        let met = |output: usize| slide.inside(slide.position(output, 0), slide.dilation, slide.taps).len();
        outputs.iter().map(|part| part.len() as f64 * met(part.start + part.len() / 2) as f64).sum::<f64>()
    };
    let outer: f64 = [GROUP, FILTER, ROW, LANE].map(|index| form.sizes[index] as f64).iter().product();
    let products = outer * form.slides.iter().map(pairs).product::<f64>();
    let moving = cost::MEMORY * [IMAGE, ALONG, ACROSS].map(|matrix| form.len(matrix)).iter().sum::<f64>();
    let total = products.max(moving) / setting.registers.lanes as f64;
    cost::seconds(setting.registers, total / cost::workers(usize::MAX) as f64)
}

struct Engine {
    tiling: Tiling,
    run: unsafe fn(&Self, &Call),
}

impl Stage for Engine {
    fn costs(&self) -> Costs {
        Costs { run: self.tiling.cost(), workspace: self.tiling.bytes(), ..Costs::default() }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: it has the same contract, and was chosen for this type and processor.
        unsafe { (self.run)(self, call) }
    }
}

/// The part of the result that a task sums, with the whole of each index that it sums over.
struct Cell {
    tile: Tile,
    region: Region,
}

impl Engine {
    /// # Safety
    /// As for [`Stage::run`], and the type computes in `V`.
    unsafe fn run_with<V: Vector>(&self, call: &Call) {
        let Tiling { splits, sums_len, scratch, parts, .. } = &self.tiling;
        let (shared, cells) = (call.workspace.plus(self.tiling.own_bytes()), self.tiling.tasks() / splits);
        let shared_sums = |task: usize| shared.pointer::<V::Real>().wrapping_add(task * sums_len);
        parallel_for(self.tiling.tasks(), |task, worker| {
            let (cell, scratch) = (self.cell(task % cells), scratch.of(worker, call.workspace));
            let sums = if *splits == 1 { parts[3].reals(scratch) } else { shared_sums(task) };
            // SAFETY: the scratch memory is this worker's, and the sums and the cell are this task's.
            unsafe {
                self.sum::<V>(call, &cell, task / cells, sums, scratch);
                if *splits == 1 {
                    self.store::<V>(call, &cell, sums);
                }
            }
        });
        if *splits > 1 {
            // SAFETY: the workspace holds the sums of every task, split by split.
            unsafe { add_up::<V>(shared, cells * sums_len, *splits) };
            // SAFETY: the first split's sums are now complete, and no two cells overlap.
            parallel_for(cells, |cell, _| unsafe { self.store::<V>(call, &self.cell(cell), shared_sums(cell)) });
        }
    }

    fn cell(&self, number: usize) -> Cell {
        let cuts = &self.tiling.cells;
        let point = unravel(number, cuts.map(Cut::count));
        let range = |index: usize| cuts[index].get(point[index]);
        Cell { tile: from_fn(range), region: from_fn(|axis| range(INDICES + axis)) }
    }

    /// Sums one split's share of a cell's tiles.
    ///
    /// # Safety
    /// The inputs are valid in `call`. `sums` and `scratch` have the room that the tiling asks for, and no other user.
    unsafe fn sum<V: Vector>(&self, call: &Call, cell: &Cell, split: usize, sums: *mut V::Real, scratch: Address) {
        let Tiling { form, splits, sums: held, parts, tables: entries, .. } = &self.tiling;
        // SAFETY: that is their length.
        unsafe { sums.write_bytes(0, self.tiling.sums_len) };
        let Some(live) = form.live(cell.tile.clone(), &cell.region) else { return };
        let sizes = self.tiling.tile();
        let cuts: [_; INDICES] = from_fn(|index| Cut { len: live[index].len(), size: sizes[index] });
        let counts: Sizes = from_fn(|index| if index == FILTER { 1 } else { cuts[index].count() });
        let piece = |index: usize, piece: Range<usize>| live[index].start + piece.start..live[index].start + piece.end;
        let mut matrices = [IMAGE, ALONG, ACROSS].map(|matrix| parts[matrix].reals::<V::Real>(scratch));
        let (mut loaded, mut tables): ([Option<Tile>; 3], Option<Tables>) = Default::default();
        for point in share(counts.iter().product(), *splits, split).map(|number| unravel(number, counts)) {
            let tile = from_fn(|index| piece(index, cuts[index].get(point[index])));
            let Some(mut tile) = form.live(tile, &cell.region) else { continue };
            let image = form.staged(IMAGE, sizes_of(&tile), size_of::<V::Real>());
            // Where the tile starts in the sums, but for the image's spatial axes.
            let is_placed = |index: usize| form.written != IMAGE && has(form.written, index);
            let offsets = (0..INDICES).filter(|&index| is_placed(index));
            let start: usize = offsets.map(|at| (tile[at].start - cell.tile[at].start) * held.strides[at]).sum();
            if form.written == IMAGE {
                // SAFETY: the part has room for any tile, and a vector more.
                unsafe { matrices[IMAGE].write_bytes(0, image.len + V::LANES) };
            }
            for filters in cuts[FILTER].iter() {
                tile[FILTER] = piece(FILTER, filters);
                let mut staged = [image; 3];
                for matrix in [IMAGE, ALONG, ACROSS] {
                    if matrix == form.written {
                        if matrix != IMAGE {
                            (staged[matrix], matrices[matrix]) = (*held, sums.wrapping_add(start));
                        }
                        continue;
                    }
                    staged[matrix] = form.staged(matrix, sizes_of(&tile), size_of::<V::Real>());
                    let own = from_fn(|index| if has(matrix, index) { tile[index].clone() } else { 0..1 });
                    if loaded[matrix].as_ref() != Some(&own) {
                        // SAFETY: the tile lies within the tensor, and the part has room for it.
                        unsafe { self.load::<V>(call, matrix, &own, &staged[matrix], matrices[matrix]) };
                        loaded[matrix] = Some(own);
                    }
                }
                if tables.as_ref().is_none_or(|tables| tables.sizes != sizes_of(&tile)) {
                    // SAFETY: the tiling counted the entries, and the tables that were there are no longer used.
                    tables =
                        Some(unsafe { Tables::new(form, sizes_of(&tile), &staged, V::LANES, entries.within(scratch)) });
                }
                // SAFETY: all three are held as `staged` says, each with a vector to spare.
                tables.iter().for_each(|tables| unsafe { tables.multiply::<V>(matrices, form.written) });
            }
            if form.written == IMAGE {
                let dtype = form.correlation.dtype.accumulator();
                for_each_inside(form, &tile, &cell.region, &image, held.strides, &mut |sizes, [from, to]| {
                    let (from, to) = (matrices[IMAGE].wrapping_add(from), Address::of(sums.wrapping_add(to)));
                    let strides = [image.strides, form.stepped(held.strides)];
                    // SAFETY: the positions lie in both the tile and the region, and each comes once.
                    unsafe { blend::<V>(from, dtype, Arg { address: to, alpha: 1.0, beta: 1.0 }, sizes, strides) }
                });
            }
        }
    }

    /// Copies a tile of an input, with zeros for the padding and in the vector after it.
    ///
    /// # Safety
    /// The input is valid in `call`, and `to` has room for `staged` and a vector.
    unsafe fn load<V: Vector>(&self, call: &Call, matrix: usize, tile: &Tile, staged: &Staged, to: *mut V::Real) {
        let form = &self.tiling.form;
        let (dtype, operand) = (form.correlation.dtype, form.operands[matrix]);
        let copy = |sizes: Sizes, start: [usize; 2]| {
            for_each_block(sizes, [staged.strides, staged.tensor], &mut |[scratch, tensor], axes| {
                let from = operand.address(call, dtype, operand.offset + start[1] + tensor);
                // SAFETY: the block lies in both the tensor and the copy.
                unsafe { read::<V>(dtype, from, to.add(start[0] + scratch), axes, false) }
            });
        };
        // Whole vectors are loaded, so whatever follows a run has to be initialised.
        let has_gaps = staged.len > staged.sizes.iter().product();
        let is_padded = matrix == IMAGE && (0..3).any(|axis| form.is_padded(axis, tile, staged));
        let kept = if has_gaps || is_padded { 0 } else { staged.len };
        // SAFETY: it has that room.
        unsafe { to.add(kept).write_bytes(0, staged.len + V::LANES - kept) };
        if matrix == IMAGE {
            let outer: usize = [GROUP, ROW, LANE].map(|index| tile[index].start * staged.tensor[index]).iter().sum();
            let whole = form.slides.map(|slide| 0..slide.source);
            return for_each_inside(
                form,
                tile,
                &whole,
                staged,
                form.strides[IMAGE],
                &mut |sizes, [scratch, tensor]| {
                    copy(sizes, [scratch, outer + tensor]);
                },
            );
        }
        copy(staged.sizes, [0, form.start(matrix, tile)]);
        // SAFETY: it now holds the tile.
        unsafe { mirror(form, matrix, staged.sizes, staged.strides, to) };
    }

    /// Blends a cell's sums into the result.
    ///
    /// # Safety
    /// The operands are valid in `call`, and `sums` holds the cell. Nothing else uses it, or the cell of the result.
    unsafe fn store<V: Vector>(&self, call: &Call, Cell { tile, region }: &Cell, sums: *mut V::Real) {
        let Tiling { form, sums: Staged { strides, tensor, .. }, .. } = &self.tiling;
        let (correlation, matrix, mut tile) = (&form.correlation, form.written, tile.clone());
        if matrix == IMAGE {
            tile[ROW + 1..LANE].fill(0..1);
            tile[LANE + 1..].clone_from_slice(region);
        } else if matrix != form.filter().0 {
            let first = if matrix == ALONG { LANE } else { ROW };
            let block = Block::of(from_fn(|axis| tile[first + axis].clone()));
            let channels = Channels { groups: tile[GROUP].clone(), channels: tile[FILTER].clone() };
            let pixels = from_fn(|axis| strides[first + axis]);
            let sums = Sums { start: sums.cast_const(), pixels, channel: strides[FILTER], group: strides[GROUP] };
            // SAFETY: the sums cover the block.
            return unsafe { correlation.finish::<V>(call, &block, &channels, &sums, correlation.blend(call)) };
        }
        let (operand, sizes) = (form.operands[matrix], own(matrix, sizes_of(&tile)));
        let target = operand.address(call, correlation.dtype, operand.offset + form.start(matrix, &tile));
        // SAFETY: the sums cover the cell, which lies in the result.
        unsafe {
            mirror(form, matrix, sizes, *strides, sums);
            blend::<V>(
                sums,
                correlation.dtype,
                Arg { address: target, ..call.args[operand.slot] },
                sizes,
                [*strides, *tensor],
            );
        }
    }
}

/// Visits the blocks of a staged image that lie in `region`, with their sizes, their start in the copy, and their
/// start in the region at `strides`.
fn for_each_inside(
    form: &Form,
    tile: &Tile,
    region: &Region,
    image: &Staged,
    strides: Sizes,
    visit: &mut dyn FnMut(Sizes, [usize; 2]),
) {
    let along = |axis: usize, (mut sizes, start): (Sizes, [usize; 2]), visit: &mut dyn FnMut((Sizes, [usize; 2]))| {
        let (slide, row, lane) = (form.slides[axis].cropped(&region[axis]), ROW + 1 + axis, LANE + 1 + axis);
        let (count, mut phase) = (image.sizes[row], 0);
        let position = |phase: usize, at: usize| slide.position(tile[row].start + phase, tile[lane].start + at);
        let inside = |phase: usize| slide.inside(position(phase, 0), slide.dilation, image.sizes[lane]);
        let mut block = |phases: Range<usize>, part: Range<usize>| {
            if !part.is_empty() {
                (sizes[row], sizes[lane]) = (phases.len(), part.len());
                let held = phases.start * image.strides[row] + part.start * image.strides[lane];
                visit((
                    sizes,
                    [start[0] + held, start[1] + position(phases.start, part.start) as usize * strides[lane]],
                ));
            }
        };
        // What all phases have inside moves at once, unless that is the lesser part.
        let common = inside(0).start..inside(count - 1).end;
        let common = if 2 * common.len() > image.sizes[lane] { common } else { usize::MAX..usize::MAX };
        block(0..count, common.clone());
        while phase < count {
            // Later phases have the same positions inside, until one comes in at the start or leaves at the end.
            let (own, phases) = (inside(phase), |at: usize| slide.inside(position(0, at), slide.step, count));
            let entering = own.start.checked_sub(1).map_or(count, |before| phases(before).start);
            let end = own.end.checked_sub(1).map_or(count, |last| phases(last).end).min(entering);
            block(phase..end, own.start..own.end.min(common.start));
            block(phase..end, common.end..own.end);
            phase = end;
        }
    };
    along(0, (image.sizes, [0; 2]), &mut |part| {
        along(1, part, &mut |part| along(2, part, &mut |(sizes, start)| visit(sizes, start)));
    });
}

/// Cuts a block with `[scratch, tensor]` strides into those of six axes that a transfer takes.
fn for_each_block(sizes: Sizes, strides: [Sizes; 2], visit: &mut dyn FnMut([usize; 2], [Axis<2>; 6])) {
    let mut axes: [_; INDICES] = from_fn(|index| Axis { size: sizes[index], strides: strides.map(|all| all[index]) });
    axes.sort_unstable_by_key(|axis| (axis.size == 1, axis.strides[0] != 1, axis.strides[1]));
    let outer: [_; INDICES - 6] = from_fn(|index| axes[INDICES - 1 - index]);
    for number in 0..outer.iter().map(|axis| axis.size).product() {
        let point = unravel(number, outer.map(|axis| axis.size));
        let start = from_fn(|side| outer.iter().zip(point).map(|(axis, at)| at * axis.strides[side]).sum());
        visit(start, from_fn(|index| axes[index]));
    }
}

/// Stores a block with `[from, target]` strides through the blend of `target`.
///
/// # Safety
/// Both hold the block, and `dtype` computes in `V`.
unsafe fn blend<V: Vector>(from: *const V::Real, dtype: DType, target: Arg, sizes: Sizes, strides: [Sizes; 2]) {
    for_each_block(sizes, strides, &mut |[scratch, tensor], axes| {
        let target = Arg { address: target.address.plus(tensor * dtype.size()), ..target };
        // SAFETY: this part lies within the block.
        unsafe { write::<V>(from.add(scratch), dtype, target, axes) }
    });
}

/// Turns a block's taps round, if `matrix` is the filter of a reversed correlation.
///
/// # Safety
/// `start` holds the block, and nothing else uses it.
unsafe fn mirror<T>(form: &Form, matrix: usize, sizes: Sizes, strides: Sizes, start: *mut T) {
    let (filter, first) = form.filter();
    if !form.correlation.reversed || matrix != filter {
        return;
    }
    for index in first..first + 3 {
        for tap in 0..sizes[index] / 2 {
            let mut slice = sizes;
            slice[index] = 1;
            let [low, high] = [tap, sizes[index] - 1 - tap].map(|tap| start.wrapping_add(tap * strides[index]));
            // SAFETY: both are elements of the block.
            for_each_offset(&slice, &strides, 0, &mut |at| unsafe { low.add(at).swap(high.add(at)) });
        }
    }
}

fn for_each_offset(sizes: &[usize], strides: &[usize], start: usize, visit: &mut impl FnMut(usize)) {
    match sizes.iter().position(|&size| size > 1) {
        None => visit(start),
        Some(axis) => (0..sizes[axis]).for_each(|at| {
            for_each_offset(&sizes[axis + 1..], &strides[axis + 1..], start + at * strides[axis], visit);
        }),
    }
}
