//! One thread's work on a tile of a norm: its sums, the coefficients that follow from them, and its results.

use std::array::from_fn;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::kernels::{self, Table};
use super::operands::Operands;
use super::tiling::{RECTANGLE, STATISTICS, Tile, Tiling};
use crate::backend::{Address, Call};
use crate::cpu::blocks::{Part, Scratch};
use crate::cpu::simd::{Real, Stored, Vector, vectorized};
use crate::cpu::transfer::Vectors;
use crate::op::norm::{NormProblem, slot};

/// The layout of a thread's scratch memory.
pub(super) struct Room {
    pub scratch: Scratch,
    buffers: [Part; 2],
    totals: [Part<f64>; 2],
    recent: [Part; 2],
    coefficients: [Part; 4],
}

impl Room {
    pub fn new<V: Vector>(tiling: &Tiling) -> Self {
        let (mut scratch, cells, bytes) = (Scratch::default(), tiling.width.size, size_of::<V::Real>());
        Self {
            buffers: from_fn(|_| scratch.reserve(RECTANGLE * bytes)),
            totals: from_fn(|_| scratch.reserve(cells * size_of::<f64>())),
            recent: from_fn(|_| scratch.reserve(cells * bytes)),
            coefficients: from_fn(|_| scratch.reserve(cells * bytes)),
            scratch,
        }
    }
}

/// What the tasks of one run share.
pub(super) struct Shared<'a> {
    pub problem: &'a NormProblem,
    pub tiling: &'a Tiling,
    pub call: &'a Call,
    pub operands: Operands<'a>,
    /// The scale and the bias in the arithmetic's type: one for each cell of a group norm, or else for each point.
    pub parameters: [Address; 2],
}

/// Its unsafe methods need the call to be valid for the problem, and their points to be this thread's alone.
///
/// `ACROSS` is the tiling's, and it `WEIGHS` if each point has parameters.
pub(super) struct Task<'a, V: Vector, const ACROSS: bool, const WEIGHS: bool> {
    shared: &'a Shared<'a>,
    tile: Tile,
    buffers: [*mut V::Real; 2],
    /// For each cell, its mean and the sum of its squared distances from that. Going backward, its `slopes`.
    pub totals: [&'a mut [f64]; 2],
    /// The sums of one rectangle.
    recent: Table<V, 2>,
    coefficients: Table<V, 4>,
    /// The tile's one rectangle, once it has been read.
    staged: Option<[Vectors<V::Real>; 2]>,
}

fn from<T, const K: usize>(table: &[*mut T], first: usize) -> [*mut T; K] {
    from_fn(|place| table[place].wrapping_add(first))
}

/// Adds a rectangle's sums to the totals of its cells, and clears them.
///
/// # Safety
/// `recent` has an entry for each of `cells`, counted from the first of them.
unsafe fn carry<V: Vector>(recent: Table<V, 2>, totals: &mut [&mut [f64]; 2], cells: &Range<usize>) {
    vectorized!(
        V,
        for (totals, recent) in totals.iter_mut().zip(recent) {
            // SAFETY: these are those entries.
            let recent = unsafe { from_raw_parts_mut(recent, cells.len()) };
            for (total, recent) in totals[cells.clone()].iter_mut().zip(recent) {
                *total += std::mem::take(recent).to_f64();
            }
        }
    );
}

impl<'a, V: Vector, const ACROSS: bool, const WEIGHS: bool> Task<'a, V, ACROSS, WEIGHS> {
    /// # Safety
    /// `scratch` is laid out as `room`, and is this task's alone while it lives.
    pub unsafe fn new(shared: &'a Shared<'a>, room: &Room, scratch: Address, tile: usize) -> Self {
        let tile = shared.tiling.tile(tile);
        // SAFETY: the room holds the widest tile's.
        let totals = |part: &Part<f64>| unsafe { from_raw_parts_mut(part.within(scratch), tile.cells.len()) };
        Self {
            shared,
            buffers: room.buffers.each_ref().map(|part| part.reals(scratch)),
            totals: room.totals.each_ref().map(totals),
            recent: room.recent.each_ref().map(|part| part.reals(scratch)),
            coefficients: room.coefficients.each_ref().map(|part| part.reals(scratch)),
            staged: None,
            tile,
        }
    }

    /// The entries of the tile's cells.
    ///
    /// # Safety
    /// The tables have those, and nothing else uses them meanwhile.
    unsafe fn entries<const K: usize>(&self, tables: Table<V, K>) -> [&'a mut [V::Real]; K] {
        // SAFETY: the contract says so.
        tables.map(|table| unsafe { from_raw_parts_mut(table, self.tile.cells.len()) })
    }

    /// The scale or the bias of each of the tile's cells, for a group norm.
    fn of_channels(&self, parameter: usize) -> Option<&'a [V::Real]> {
        let (table, cells) = (self.shared.parameters[parameter].pointer::<V::Real>(), &self.tile.cells);
        // SAFETY: the table of a group norm has an entry for each channel, which no task writes.
        let entries = || unsafe { std::slice::from_raw_parts(table.add(cells.start), cells.len()) };
        self.shared.problem.is_grouped().then(entries)
    }

    /// The statistic in `slot` of the tile's group numbered `group`.
    fn statistic(&self, slot: usize, group: usize) -> *mut V::Real {
        let offset = self.tile.start[STATISTICS] + group * self.shared.tiling.cells.strides[STATISTICS];
        self.shared.call.args[slot].address.pointer::<V::Real>().wrapping_add(offset)
    }

    /// Sets the first two coefficients to the saved mean and inverse deviation.
    unsafe fn recall_statistics(&self) {
        let (group, is_centered) = (self.shared.tiling.group, self.shared.problem.is_centered);
        // SAFETY: the coefficients are this task's, and a backward pass has statistics for each group.
        unsafe {
            let [means, inverses] = self.entries(from(&self.coefficients, 0));
            for (index, (means, inverses)) in means.chunks_mut(group).zip(inverses.chunks_mut(group)).enumerate() {
                means.fill(if is_centered { *self.statistic(slot::MEAN, index) } else { V::Real::ZERO });
                inverses.fill(*self.statistic(slot::INVERSE, index));
            }
        }
    }

    /// Sets the totals to those of `points`. A layer norm adds its parameters' gradients to `learnt`, by point.
    pub unsafe fn gather(&mut self, points: Range<usize>, learnt: Option<Table<V, 2>>) {
        let Shared { problem, tiling, operands, parameters, .. } = self.shared;
        let (is_small, &mut Self { buffers, recent, coefficients, .. }) = (tiling.has_small_tiles(), &mut *self);
        self.totals.iter_mut().for_each(|totals| totals.fill(0.0));
        // SAFETY: see `Task`. The tables have entries for the tile's cells, and if it `WEIGHS` for all points.
        unsafe {
            self.entries([recent[0], recent[1], coefficients[0]]).into_iter().for_each(|it| it.fill(V::Real::ZERO));
            if problem.dy.is_some() {
                self.recall_statistics();
            }
            tiling.for_rectangles(&self.tile, points.clone(), &mut |rectangle| {
                let (inputs, shape) = (operands.read::<V>(rectangle, buffers, is_small), tiling.shape(rectangle));
                let (cells, point) = (&rectangle.cells, rectangle.points.start);
                let (centres, upcoming) = (from(&coefficients, cells.start), operands.upcoming(rectangle, true));
                self.staged = is_small.then_some(inputs);
                if problem.dy.is_some() {
                    let scales = from(&parameters.map(Address::pointer), point);
                    kernels::slopes::<V, ACROSS, WEIGHS>(shape, inputs, centres, scales, recent, upcoming);
                    if let Some(learnt) = learnt.filter(|_| WEIGHS) {
                        let statistics = from(&coefficients, cells.start);
                        kernels::parameter_gradients::<V, ACROSS>(shape, inputs, statistics, from(&learnt, point));
                    }
                } else {
                    // Sums about the mean of a cell's first points do not cancel when the data are far from zero.
                    if problem.is_centered && point == points.start {
                        kernels::moments::<V, ACROSS>(shape, inputs[0], centres, recent, upcoming);
                        let share = V::Real::from_f64(1.0 / rectangle.points.len() as f64);
                        let [pivots, sums, squares] =
                            [centres[0], recent[0], recent[1]].map(|table| from_raw_parts_mut(table, cells.len()));
                        pivots.iter_mut().zip(sums).for_each(|(pivot, sum)| *pivot = std::mem::take(sum) * share);
                        squares.fill(V::Real::ZERO);
                    }
                    kernels::moments::<V, ACROSS>(shape, inputs[0], centres, recent, upcoming);
                }
                carry::<V>(recent, &mut self.totals, cells);
            });
            if problem.dy.is_none() && problem.is_centered {
                let ([pivots], share) = (self.entries([coefficients[0]]), 1.0 / points.len() as f64);
                let [means, squares] = &mut self.totals;
                for ((mean, squares), pivot) in means.iter_mut().zip(squares.iter_mut()).zip(pivots) {
                    (*mean, *squares) = (pivot.to_f64() + *mean * share, *squares - *mean * *mean * share);
                }
            } else if problem.dy.is_none() {
                self.totals[0].fill(0.0);
            }
        }
    }

    /// Sets the totals to those of all the tiling's parts. `of_part` gives the totals that one of them gathered.
    pub unsafe fn merge(&mut self, of_part: impl Fn(usize) -> [&'a [f64]; 2]) {
        let (tiling, is_backward) = (self.shared.tiling, self.shared.problem.dy.is_some());
        self.totals
            .iter_mut()
            .zip(of_part(0))
            .for_each(|(totals, first)| totals.copy_from_slice(&first[..totals.len()]));
        let [firsts, seconds] = &mut self.totals;
        for part in 1..tiling.parts {
            let (points, [later_firsts, later_seconds]) = (tiling.part(part), of_part(part));
            let share = points.len() as f64 / points.end as f64;
            for (cell, (first, second)) in firsts.iter_mut().zip(seconds.iter_mut()).enumerate() {
                let gap = later_firsts[cell] - *first;
                *first += if is_backward { later_firsts[cell] } else { gap * share };
                *second +=
                    later_seconds[cell] + if is_backward { 0.0 } else { gap * gap * share * points.start as f64 };
            }
        }
        if is_backward {
            // SAFETY: see `Task`.
            unsafe { self.recall_statistics() };
        }
    }

    /// Turns a forward pass's totals into the coefficients of [`kernels::normalise`].
    unsafe fn settle_forward(&mut self, saves: bool) {
        let (Shared { problem, tiling, .. }, group) = (self.shared, self.shared.tiling.group);
        let (points, epsilon) = (tiling.points.len() as f64, problem.epsilon);
        // SAFETY: the coefficients are this task's.
        let [centres, gains, shifts] = unsafe { self.entries(from(&self.coefficients, 0)) };
        let (parameters, [means, spreads]) = (self.of_channels(0).zip(self.of_channels(1)), &mut self.totals);
        vectorized!(V, {
            if group > 1 {
                for (means, squares) in means.chunks_mut(group).zip(spreads.chunks_mut(group)) {
                    let mean = means.iter().sum::<f64>() / group as f64;
                    let between = means.iter().map(|own| (own - mean) * (own - mean)).sum::<f64>();
                    squares.fill(squares.iter().sum::<f64>() + between * points);
                    means.fill(mean);
                }
            }
            let share = 1.0 / (points * group as f64);
            for spread in spreads.iter_mut() {
                *spread = 1.0 / (if *spread < 0.0 { 0.0 } else { *spread * share } + epsilon).sqrt();
            }
            let coefficients = centres.iter_mut().zip(gains.iter_mut()).zip(shifts.iter_mut());
            for (((centre, gain), shift), (&mean, &inverse)) in coefficients.zip(means.iter().zip(spreads.iter())) {
                (*centre, *gain) = (Stored::from_f64(mean), Stored::from_f64(inverse));
                // What rounding took from the mean.
                *shift = Stored::from_f64((centre.to_f64() - mean) * inverse);
            }
            if let Some((scales, biases)) = parameters {
                for ((gain, shift), (&scale, &bias)) in gains.iter_mut().zip(shifts).zip(scales.iter().zip(biases)) {
                    (*gain, *shift) = (*gain * scale, *shift * scale + bias);
                }
            }
        });
        for (slot, values) in [slot::MEAN, slot::INVERSE].into_iter().zip(&self.totals).filter(|_| saves) {
            for (index, &value) in values.iter().step_by(group).enumerate() {
                // SAFETY: the problem saves statistics for each group, and only one task of the tile writes them.
                unsafe { *self.statistic(slot, index) = Stored::from_f64(value) };
            }
        }
    }

    /// Turns a backward pass's totals into the coefficients of [`kernels::input_gradient`].
    unsafe fn settle_backward(&mut self, learnt: Option<Table<V, 2>>) {
        let (Shared { problem, tiling, .. }, group) = (self.shared, self.shared.tiling.group);
        let share = -1.0 / (tiling.points.len() * group) as f64;
        let share_of_mean = if problem.is_centered { share } else { 0.0 };
        // SAFETY: the coefficients are this task's, and so are the entries of its channels in `learnt`.
        let ([_, gains, slopes, offsets], learnt) = unsafe {
            (
                self.entries(self.coefficients),
                learnt.map(|table| self.entries::<2>(from(&table, self.tile.cells.start))),
            )
        };
        let (scales, [plain, weighted]) = (self.of_channels(0), &mut self.totals);
        if let Some([dbias, dscale]) = learnt {
            for (cell, (dbias, dscale)) in dbias.iter_mut().zip(dscale).enumerate() {
                *dbias = Stored::from_f64(plain[cell]);
                *dscale = Stored::from_f64(weighted[cell] * gains[cell].to_f64());
            }
        }
        if let Some(scales) = scales {
            for totals in [&mut *plain, &mut *weighted] {
                for (totals, scales) in totals.chunks_mut(group).zip(scales.chunks(group)) {
                    totals.fill(totals.iter().zip(scales).map(|(total, scale)| total * scale.to_f64()).sum());
                }
            }
        }
        let totals = plain.iter().zip(weighted.iter());
        for (((slope, offset), gain), (plain, weighted)) in slopes.iter_mut().zip(offsets).zip(&*gains).zip(totals) {
            let inverse = gain.to_f64();
            *slope = Stored::from_f64(weighted * inverse * share * inverse * inverse);
            *offset = Stored::from_f64(plain * share_of_mean * inverse);
        }
        gains.iter_mut().zip(scales.unwrap_or_default()).for_each(|(gain, &scale)| *gain = *gain * scale);
    }

    /// Stores the results of `points` from the totals of all. With the first point come the tile's statistics, or a
    /// group norm's gradients of its parameters, which go to `learnt` by channel.
    pub unsafe fn apply(&mut self, points: Range<usize>, learnt: Option<Table<V, 2>>) {
        let Shared { problem, tiling, operands, parameters, .. } = self.shared;
        // SAFETY: as in `gather`. Results that go through the first buffer replace each element after it is read.
        unsafe {
            match problem.dy {
                Some(_) => self.settle_backward(learnt.filter(|_| problem.is_grouped() && points.start == 0)),
                None => self.settle_forward(problem.saves && points.start == 0),
            }
            let (parameters, cells) = (parameters.map(Address::pointer), &self.coefficients);
            tiling.for_rectangles(&self.tile, points, &mut |rectangle| {
                let inputs = self.staged.unwrap_or_else(|| operands.read::<V>(rectangle, self.buffers, true));
                let (shape, cell, point) = (tiling.shape(rectangle), rectangle.cells.start, rectangle.points.start);
                operands.write::<V>(rectangle, self.buffers[0], |to, upcoming| {
                    if problem.dy.is_some() {
                        let (cells, scales) = (from(cells, cell), from(&parameters, point));
                        kernels::input_gradient::<V, ACROSS, WEIGHS>(shape, inputs, cells, scales, to, upcoming);
                    } else {
                        let (cells, points) = (from(cells, cell), from(&parameters, point));
                        kernels::normalise::<V, ACROSS, WEIGHS>(shape, inputs[0], cells, points, to, upcoming);
                    }
                });
            });
        }
    }
}
