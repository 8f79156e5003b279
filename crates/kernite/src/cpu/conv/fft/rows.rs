//! The transforms of real rows: from an image to the spectra in the workspace, and back.

use std::ops::Range;

use super::Chunk;
use super::tiling::{Side, Tiling};
use super::transform::{Complex, Transform};
use crate::backend::Address;
use crate::cpu::blocks::{Block, Channels, Cut, unravel};
use crate::cpu::conv::sums::Sums;
use crate::cpu::conv::transfer::read;
use crate::cpu::simd::{Vector, vectorized};
use crate::cpu::threads::parallel_for;
use crate::op::nest::Axis;

pub(super) struct Rows<V: Vector> {
    transform: Transform<V>,
    /// What turns the roots of 1 into the roots of `i`.
    twist: Vec<Complex<V::Real>>,
}

/// One task's pixels, which it holds in a patch by row, column and vector of channels.
struct Band {
    /// Within the chunk.
    image: usize,
    first_row: usize,
    pixels: Block,
    vectors: Range<usize>,
    channels: Range<usize>,
    scratch: Address,
}

/// One tile's part of one row, for one vector of channels.
struct Row<V> {
    /// The places in the transform that hold pixels, and the first of those in the patch.
    inside: Range<usize>,
    pixels: *mut V,
    spectrum: *mut Complex<V>,
}

impl Band {
    fn strides(&self, lanes: usize) -> [usize; 4] {
        let pixel = self.vectors.len() * lanes;
        [0, 0, self.pixels.size[3] * pixel, pixel]
    }

    fn rows<V>(&self, tiling: &Tiling, chunk: &Chunk, side: &Side, body: &mut dyn FnMut(Row<V>)) {
        let (patch, spectra) =
            (tiling.patch.reals::<V>(self.scratch), side.spectra.reals::<Complex<V>>(chunk.call.workspace));
        let [.., row_pitch, pixel_pitch] = self.strides(1);
        for across in 0..chunk.tiles.size[3] {
            let (inside, first) = side.segments[1].tile(chunk.tiles.start[3] + across, self.pixels.start[3]);
            for (index, vector) in self.vectors.clone().enumerate() {
                let column = side.column(&chunk.tiles, self.image, across, vector) + self.first_row;
                for row in 0..self.pixels.size[2] {
                    let pixels = patch.wrapping_add(row * row_pitch + first * pixel_pitch + index);
                    body(Row { inside: inside.clone(), pixels, spectrum: spectra.wrapping_add(column + row) });
                }
            }
        }
    }
}

fn for_bands(tiling: &Tiling, chunk: &Chunk, side: &Side, body: &(dyn Fn(&Band) + Sync)) {
    let ([rows, columns], lanes) = (side.pixels(&chunk.tiles), tiling.registers.lanes);
    let (bands, blocks) = (Cut { len: rows.len(), size: side.band }, Cut { len: side.vectors, size: side.width });
    let counts = [chunk.tiles.size[0], bands.count(), blocks.count()];
    parallel_for(counts.iter().product(), |task, worker| {
        let [image, band, block] = unravel(task, counts);
        let (band, vectors) = (bands.get(band), blocks.get(block));
        let start = [chunk.tiles.start[0] + image, 0, rows.start + band.start, columns.start];
        let pixels = Block { start, size: [1, 1, band.len(), columns.len()] };
        let channels = vectors.start * lanes..side.channels.min(vectors.end * lanes);
        body(&Band { image, first_row: band.start, pixels, vectors, channels, scratch: chunk.scratch(worker) });
    });
}

impl<V: Vector> Rows<V> {
    pub fn new(tiling: &Tiling) -> Self {
        let len = tiling.frequencies();
        let twist = (0..len).map(|at| Complex::on_circle(at as f64 / (4 * len) as f64, 1.0)).collect();
        Self { transform: Transform::new(len), twist }
    }

    /// # Safety
    /// See [`Chunk`]. `side` is the tiling's, and an input of the pass.
    pub unsafe fn forward(&self, tiling: &Tiling, chunk: &Chunk, side: &Side) {
        let (dtype, operand) = (tiling.correlation.dtype, side.operand);
        // SAFETY: each band lies within the image and fits its worker's patch, which `read` fills in whole vectors. It
        // has its own rows of the spectra.
        for_bands(tiling, chunk, side, &|band| unsafe {
            let strides = band.strides(V::LANES);
            let axes = std::array::from_fn(|axis| match axis {
                4 => Axis { size: band.channels.len(), strides: [1, operand.channel] },
                5 => Axis { size: 1, strides: [0; 2] },
                _ => Axis { size: band.pixels.size[axis], strides: [strides[axis], operand.axes[axis]] },
            });
            if band.pixels.len() > 0 {
                let from = operand.address(
                    chunk.call,
                    dtype,
                    operand.index(chunk.group, band.channels.start, band.pixels.start),
                );
                read::<V>(dtype, from, tiling.patch.reals(band.scratch), axes, true);
            }
            let sequence = tiling.sequence.reals(band.scratch);
            band.rows(tiling, chunk, side, &mut |row| {
                self.forward_row(row, band.vectors.len(), side.frequency_pitch, sequence)
            });
        });
    }

    /// # Safety
    /// The row's pixels `inside` are filled. Its spectrum has room at each frequency, and `sequence` for two
    /// transforms, and no other thread uses either.
    unsafe fn forward_row(&self, row: Row<V>, pixel_pitch: usize, frequency_pitch: usize, sequence: *mut Complex<V>) {
        let (Row { inside, pixels, spectrum }, len) = (row, self.transform.len);
        // SAFETY: only places `inside` are read, and the sequence is filled before it is transformed.
        vectorized!(V, unsafe {
            macro_rules! pixel {
                ($place:expr) => {
                    match $place.wrapping_sub(inside.start) {
                        index if index < inside.end - inside.start => *pixels.add(index * pixel_pitch),
                        _ => V::zero(),
                    }
                };
            }
            for (place, &twist) in self.twist.iter().enumerate() {
                *sequence.add(place) = Complex { re: pixel!(place), im: pixel!((place + len)) }.times(twist);
            }
            let result = self.transform.run(sequence, sequence);
            for frequency in 0..len {
                *spectrum.add(frequency * frequency_pitch) = *result.add(frequency);
            }
        });
    }

    /// Stores the target, through the blend and the epilogue.
    ///
    /// # Safety
    /// See [`Chunk`]. The target's spectra are filled.
    pub unsafe fn inverse(&self, tiling: &Tiling, chunk: &Chunk) {
        let Tiling { correlation, target, .. } = tiling;
        // SAFETY: each band fits its worker's patch and has its own part of the target. The target's tiles start at
        // their first place and cover the band, so they fill the sums.
        for_bands(tiling, chunk, target, &|band| unsafe {
            let sequence = tiling.sequence.reals(band.scratch);
            band.rows(tiling, chunk, target, &mut |row| {
                self.inverse_row(row, band.vectors.len(), target.frequency_pitch, sequence)
            });
            let sums =
                Sums { start: tiling.patch.reals(band.scratch), pixels: band.strides(V::LANES), channel: 1, group: 1 };
            let channels = Channels { groups: chunk.group..chunk.group + 1, channels: band.channels.clone() };
            correlation.finish::<V>(chunk.call, &band.pixels, &channels, &sums, correlation.blend(chunk.call));
        });
    }

    /// # Safety
    /// The row's spectrum is filled, and `inside` starts at 0. Its pixels have room, and `sequence` for two transforms,
    /// and no other thread uses either.
    unsafe fn inverse_row(&self, row: Row<V>, pixel_pitch: usize, frequency_pitch: usize, sequence: *mut Complex<V>) {
        let (Row { inside, pixels, spectrum }, len) = (row, self.transform.len);
        // SAFETY: the sequence is filled before it is transformed, and only places below `inside.end` are written.
        vectorized!(V, unsafe {
            for frequency in 0..len {
                *sequence.add(frequency) = (*spectrum.add(frequency * frequency_pitch)).swapped();
            }
            let result = self.transform.run(sequence, sequence);
            // While the parts are still swapped, the same twist undoes itself.
            for (place, &twist) in self.twist.iter().enumerate().take(inside.end) {
                let pair = (*result.add(place)).times(twist).swapped();
                *pixels.add(place * pixel_pitch) = pair.re;
                if place + len < inside.end {
                    *pixels.add((place + len) * pixel_pitch) = pair.im;
                }
            }
        });
    }
}
