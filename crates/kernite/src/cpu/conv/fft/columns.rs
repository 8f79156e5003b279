//! The work of one frequency across: transforms down the columns, and the products between them.
//!
//! A complex product `x conj(w)` takes three real ones, by Gauss's trick, so each factor is stored in three forms.

use std::ops::Range;

use super::Chunk;
use super::filter::Filter;
use super::tiling::{Side, Stack, Tiling};
use super::transform::{Complex, Transform};
use crate::backend::Address;
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Cut, offsets};
use crate::cpu::gemm::Product;
use crate::cpu::simd::{Real, Vector, vectorized};
use crate::cpu::threads::parallel_for;

// The stacks.
const LEFT: usize = 0;
const RIGHT: usize = 1;
const PRODUCTS: usize = 2;

pub(super) struct Columns<V: Vector> {
    transform: Transform<V>,
    /// The offsets of the left factor's tiles and channels, and of the products' rows.
    tiles: Vec<usize>,
    channels: Vec<usize>,
    products: Vec<usize>,
}

/// # Safety
/// Its methods need the chunk's conditions, and `scratch`, which holds the stacks and `sequence`, to be this worker's.
struct Task<'a, V: Vector> {
    columns: &'a Columns<V>,
    tiling: &'a Tiling,
    chunk: &'a Chunk<'a>,
    frequency: usize,
    scratch: Address,
    sequence: *mut Complex<V>,
}

impl<V: Vector> Columns<V> {
    pub fn new(tiling: &Tiling) -> Self {
        let (tiles, depth) = (tiling.chunks.full().len(), tiling.depths.size);
        Self {
            transform: Transform::new(tiling.spans[0].len),
            tiles: offsets([tiles], [tiling.stacks[LEFT].row]),
            channels: offsets([depth], [1]),
            products: offsets([tiles.max(depth)], [tiling.stacks[PRODUCTS].row]),
        }
    }

    /// Calls `body` for each panel of filters of each frequency, with the source's tiles in the left stack.
    ///
    /// # Safety
    /// See [`Chunk`]. The source's spectra are filled.
    unsafe fn for_panels(&self, tiling: &Tiling, chunk: &Chunk, body: &(dyn Fn(&Task<V>, Range<usize>) + Sync)) {
        parallel_for(tiling.frequencies() * tiling.shares.count(), |task, worker| {
            let (frequency, share) = (task / tiling.shares.count(), tiling.shares.get(task % tiling.shares.count()));
            let scratch = chunk.scratch(worker);
            let task =
                Task { columns: self, tiling, chunk, frequency, scratch, sequence: tiling.sequence.reals(scratch) };
            // SAFETY: the memory is this worker's, and the left stack is sized for all vectors of a chunk's tiles.
            unsafe { task.load_tiles::<LEFT>(&tiling.source, 0..tiling.source.vectors) };
            for panel in (Cut { len: share.len(), size: tiling.panel }).iter() {
                body(&task, share.start + panel.start..share.start + panel.end);
            }
        });
    }

    /// Fills the target's spectra from the source's.
    ///
    /// # Safety
    /// See [`Chunk`]. The source's spectra are filled.
    pub unsafe fn correlate(&self, tiling: &Tiling, chunk: &Chunk, filter: &Filter<V>) {
        let tiles = &self.tiles[..chunk.tiles.len()];
        // SAFETY: the right stack is sized for a depth and a panel, and is filled before each product. The first
        // product starts the sums. Each task has its own frequency and vectors of the target's spectra.
        unsafe {
            self.for_panels(tiling, chunk, &|task, panel| {
                for channels in tiling.depths.iter() {
                    for (row, channel) in channels.clone().enumerate() {
                        for (column, vector) in panel.clone().enumerate() {
                            filter.column(tiling, chunk, [task.frequency, vector, channel], task.sequence);
                            task.forward::<RIGHT>(task.sequence, row, column);
                        }
                    }
                    task.multiply(
                        channels.start,
                        tiles,
                        &self.channels[..channels.len()],
                        panel.len(),
                        channels.start > 0,
                    );
                }
                task.tiles(&tiling.target, panel.clone(), &mut |tile, column, inside, rows| {
                    task.inverse(tile, column, rows, inside.end, false);
                });
            });
        }
    }

    /// Adds the chunk's part to the filter gradient's rows, or starts them with it.
    ///
    /// # Safety
    /// See [`Chunk`]. The spectra of both sides are filled, and so are the gradient's rows unless it `is_first`.
    pub unsafe fn add_to_gradient(&self, tiling: &Tiling, chunk: &Chunk, filter: &Filter<V>, is_first: bool) {
        let (tiles, taps) = (&self.tiles[..chunk.tiles.len()], tiling.correlation.slides[2].taps);
        // SAFETY: the right stack is sized for a chunk's tiles and a panel, and the products for a depth. No transform
        // is shorter than the window, and each task has its own frequency and vectors of the gradient.
        unsafe {
            self.for_panels(tiling, chunk, &|task, panel| {
                task.load_tiles::<RIGHT>(&tiling.target, panel.clone());
                for channels in tiling.depths.iter() {
                    task.multiply(channels.start, &self.channels[..channels.len()], tiles, panel.len(), false);
                    for (row, channel) in channels.enumerate() {
                        for (column, vector) in panel.clone().enumerate() {
                            let rows = filter.gradient(tiling, chunk, [task.frequency, vector, channel]);
                            task.inverse(row, column, rows, taps, !is_first);
                        }
                    }
                }
            });
        }
    }
}

type TileVisitor<'a, V> = &'a mut dyn FnMut(usize, usize, Range<usize>, *mut Complex<V>);

impl<V: Vector> Task<'_, V> {
    /// Where a vector of a stack's first matrix is, and the elements to the next matrix.
    fn place(&self, stack: usize, row: usize, column: usize) -> (*mut V::Real, usize) {
        let Stack { part, row: pitch, matrix } = &self.tiling.stacks[stack];
        (part.reals::<V::Real>(self.scratch).wrapping_add(row * pitch + column * V::LANES), *matrix)
    }

    /// Calls `body` with each tile's number, a vector's place in `vectors`, the places in the transform that hold
    /// rows, and the first of those rows.
    fn tiles(&self, side: &Side, vectors: Range<usize>, body: TileVisitor<V>) {
        let (tiles, [images, _, height, width]) = (&self.chunk.tiles, self.chunk.tiles.size);
        let spectra = side
            .spectra
            .reals::<Complex<V>>(self.chunk.call.workspace)
            .wrapping_add(self.frequency * side.frequency_pitch);
        let [rows, _] = side.pixels(tiles);
        for (image, across) in (0..images).flat_map(|image| (0..width).map(move |across| (image, across))) {
            for (column, vector) in vectors.clone().enumerate() {
                for down in 0..height {
                    let (inside, first) = side.segments[0].tile(tiles.start[2] + down, rows.start);
                    let start = spectra.wrapping_add(side.column(tiles, image, across, vector) + first);
                    body((image * width + across) * height + down, column, inside, start);
                }
            }
        }
    }

    /// # Safety
    /// The side's spectra are filled, and the stack has a row for each tile and a column for each of `vectors`.
    unsafe fn load_tiles<const STACK: usize>(&self, side: &Side, vectors: Range<usize>) {
        let (len, sequence) = (self.columns.transform.len, self.sequence);
        // SAFETY: `rows` has an element for each place `inside`, and the sequence has room for two columns.
        self.tiles(side, vectors, &mut |tile, column, inside, rows| unsafe {
            if inside.len() == len {
                return self.forward::<STACK>(rows, tile, column);
            }
            vectorized!(
                V,
                for place in 0..len {
                    *sequence.add(place) =
                        if inside.contains(&place) { *rows.add(place - inside.start) } else { Complex::zero() };
                }
            );
            self.forward::<STACK>(sequence, tile, column);
        });
    }

    /// Transforms a column into a stack of factors.
    ///
    /// # Safety
    /// `input` holds a column, and is `sequence` or lies outside it. The stack has that row and column.
    unsafe fn forward<const STACK: usize>(&self, input: *const Complex<V>, row: usize, column: usize) {
        let ((to, pitch), transform, sequence) =
            (self.place(STACK, row, column), &self.columns.transform, self.sequence);
        // SAFETY: the sequence has room for two columns, and a stack has three matrices for each frequency.
        vectorized!(V, unsafe {
            let result = transform.run(input, sequence);
            for frequency in 0..transform.len {
                let Complex { re, im } = *result.add(frequency);
                let forms = if STACK == LEFT { [re + im, re, im] } else { [re, re + im, re - im] };
                for (form, value) in forms.into_iter().enumerate() {
                    value.store(to.add((3 * frequency + form) * pitch));
                }
            }
        });
    }

    /// Transforms a column of products back, and stores or adds its first `count` rows.
    ///
    /// # Safety
    /// The products are filled at that row and column, and `count` is at most a column's length. `to` has `count`
    /// elements that no other thread uses, which are initialised if it `adds`.
    unsafe fn inverse(&self, row: usize, column: usize, to: *mut Complex<V>, count: usize, adds: bool) {
        let ((from, pitch), transform, sequence) =
            (self.place(PRODUCTS, row, column), &self.columns.transform, self.sequence);
        // SAFETY: the products have three matrices for each frequency, and the sequence has room for two columns.
        vectorized!(V, unsafe {
            for frequency in 0..transform.len {
                let from = from.add(3 * frequency * pitch);
                let shared = V::load(from);
                *sequence.add(frequency) =
                    Complex { re: shared - V::load(from.add(2 * pitch)), im: shared - V::load(from.add(pitch)) }
                        .swapped();
            }
            let result = transform.run(sequence, sequence);
            for place in 0..count {
                let value = (*result.add(place)).swapped();
                *to.add(place) = if adds { value + *to.add(place) } else { value };
            }
        });
    }

    /// Multiplies each left matrix, from its `channel` on, by its right one.
    ///
    /// # Safety
    /// The tables name filled elements of the left stack. The right one is filled for `vectors` in a row for each of
    /// `a_depth`. The products have a row for each of `a_rows`, which is filled if it `adds`.
    unsafe fn multiply(&self, channel: usize, a_rows: &[usize], a_depth: &[usize], vectors: usize, adds: bool) {
        let [(a, a_pitch), (b, b_pitch), (c, c_pitch)] = [LEFT, RIGHT, PRODUCTS].map(|stack| self.place(stack, 0, 0));
        let columns = vectors * V::LANES;
        for matrix in 0..3 * self.columns.transform.len {
            let product = Product {
                a: a.wrapping_add(matrix * a_pitch + channel),
                a_rows,
                a_depth,
                lanewise: false,
                b: b.wrapping_add(matrix * b_pitch),
                b_pitch: self.tiling.stacks[RIGHT].row,
                panel_width: columns,
                panel_pitch: columns,
                c: c.wrapping_add(matrix * c_pitch),
                c_rows: &self.columns.products[..a_rows.len()],
                columns,
                alpha: V::Real::ONE,
                beta: if adds { V::Real::ONE } else { V::Real::ZERO },
                ahead: Ahead::new(b.wrapping_add((matrix + 1) * b_pitch), b_pitch),
            };
            // SAFETY: each stack has this many matrices, and a panel is no wider than a tile of the product.
            unsafe { product.run::<V>() };
        }
    }
}
