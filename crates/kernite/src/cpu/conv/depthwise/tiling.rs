//! Cutting a depthwise layer into pieces, and what that costs.

use std::array::from_fn;
use std::ops::Range;

use super::stencil::Stencil;
use super::tile::RESULTS;
use crate::cpu::blocks::{Block, Blocks, Cut, Part, Scratch, unravel};
use crate::cpu::conv::correlation::{Correlation, Operand, Slide};
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::threads;
use crate::op::conv::Pass;

/// The most products for each vector of the source at which it is read where it lies. With more, a compact copy pays
/// for itself by staying in the first-level cache.
const IN_PLACE_PRODUCTS: usize = 25;

/// The most pixels that one copy of a filter's gradient sums, which bounds the rounding error.
const SPLIT_PIXELS: usize = 1 << 15;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up a piece.
const PIECE: f64 = 2.0 * cost::CALL;
/// Setting up a tile.
const TILE: f64 = 30.0;
/// Loading or storing a tile's results, for one vector of channels.
const VECTOR: f64 = 20.0;
/// Setting up one round of that vector.
const ROUND: f64 = 10.0;
/// One product of a round, with its share of the loads.
const PRODUCT: f64 = 1.1;
/// Writing one element of the filter's gradient.
const WRITTEN_WEIGHT: f64 = 3.0;
/// Packing one element of the filter.
pub(super) const PACKED_WEIGHT: f64 = 2.0;

pub(super) struct Tiling {
    /// One group of all channels, whose target has the results.
    pub flat: Correlation,
    pub registers: Registers,
    pub stencils: [Stencil; 4],
    pub rounds: usize,
    pub taps: usize,
    pub channels: Cut,
    pub blocks: Blocks,
    pub source_in_place: bool,
    pub results_in_place: bool,
    /// Between pixels in scratch memory.
    pub pitch: usize,
    /// For the filter's gradient, the tasks that share the blocks.
    pub splits: Option<usize>,
    pub scratch: Scratch,
    /// The source and the results.
    pub parts: [Part; 2],
}

/// Some channels of a block of results, and the source that they meet.
pub(super) struct Piece {
    pub channels: Range<usize>,
    pub results: Block,
    pub source: Block,
}

impl Tiling {
    pub fn all(
        registers: Registers,
        forward: &Correlation,
        pass: Pass,
        stencils: [Stencil; 4],
    ) -> impl Iterator<Item = Self> {
        let (flat, rounds, taps) = (flat(forward, &stencils), forward.channels, forward.taps());
        let is_plain = |operand: &Operand| flat.is_wide() && operand.channel == 1;
        let source_in_place = is_plain(&flat.source) && rounds * taps <= IN_PLACE_PRODUCTS;
        let results_in_place = is_plain(&flat.target) && !flat.has_epilogue();
        let width = match flat.source.channel {
            1 => (if source_in_place { 2048 } else { 256 }) / registers.lane_bytes,
            // Wide windows have much to set up for each tile, which several vectors can share.
            _ if rounds == 1 && taps > IN_PLACE_PRODUCTS => 128 / registers.lane_bytes,
            _ => registers.lanes,
        };
        let channels = Cut::at_most(flat.channels, width, registers.lanes);
        let pitch = channels.size.next_multiple_of(registers.lanes);
        let pixel_bytes = pitch * registers.lane_bytes;
        // Cores with the widest vectors have a cache of a megabyte or more.
        let buffer = cost::BUFFER_BYTES * if registers.lanes * registers.lane_bytes == 64 { 2 } else { 1 };
        let tilings = cost::halvings(flat.pixels().min(buffer / pixel_bytes)).map(move |pixels| {
            let blocks = Blocks::at_most(flat.sizes(), pixels);
            let source = if source_in_place { 0 } else { source_pixels(&stencils, &blocks) };
            let mut scratch = Scratch::default();
            let parts = [source, blocks.full().len()].map(|pixels| scratch.reserve(pixels.saturating_mul(pixel_bytes)));
            let wanted = (8 * threads::count()).div_ceil(channels.count()).max((flat.pixels() / SPLIT_PIXELS).min(256));
            let splits = (pass == Pass::BackwardFilter).then(|| wanted.min(blocks.count()));
            Self {
                flat,
                registers,
                stencils,
                rounds,
                taps,
                channels,
                blocks,
                source_in_place,
                results_in_place,
                pitch,
                splits,
                scratch,
                parts,
            }
        });
        // The next piece is fetched beside this one.
        tilings.skip_while(move |Self { blocks, .. }| {
            let pixels = source_pixels(&stencils, blocks).saturating_add(blocks.full().len());
            pixels > buffer / pixel_bytes && blocks.full().len() > 8 * RESULTS
        })
    }

    pub fn vectors(&self) -> usize {
        self.flat.channels.div_ceil(self.registers.lanes)
    }

    pub fn weights_len(&self) -> usize {
        self.vectors() * self.rounds * self.taps * self.registers.lanes
    }

    pub fn tasks(&self) -> usize {
        self.splits.unwrap_or(self.blocks.count()) * self.channels.count()
    }

    /// Where the copies of the filter's gradient start in the workspace.
    pub fn own_bytes(&self) -> usize {
        self.scratch.bytes.saturating_mul(cost::workers(self.tasks()))
    }

    pub fn piece(&self, index: usize) -> Piece {
        let [block, channels] = unravel(index, [self.blocks.count(), self.channels.count()]);
        let results = self.blocks.get(block);
        let source = Block::of(from_fn(|axis| self.stencils[axis].span(results.start[axis], results.size[axis])));
        Piece { channels: self.channels.get(channels), results, source }
    }
}

fn source_pixels(stencils: &[Stencil; 4], blocks: &Blocks) -> usize {
    stencils.iter().zip(blocks.full().size).map(|(stencil, size)| stencil.longest_span(size)).product()
}

fn flat(forward: &Correlation, stencils: &[Stencil; 4]) -> Correlation {
    let merged = |operand: Operand| Operand {
        group: 0,
        channel: if forward.channels == 1 { operand.group } else { operand.channel },
        ..operand
    };
    let (source, target) =
        if stencils[0].backward { (forward.target, forward.source) } else { (forward.source, forward.target) };
    Correlation {
        groups: 1,
        channels: forward.groups * forward.channels,
        filters: forward.groups * forward.filters,
        slides: stencils.map(|stencil| Slide::identity(stencil.results())),
        source: merged(source),
        target: merged(target),
        epilogue: forward.epilogue.map(|epilogue| epilogue.laid_out(merged)),
        ..*forward
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        let Self { flat, registers, stencils, channels, blocks, .. } = self;
        let (block, vectors) = (blocks.full(), (self.pitch / registers.lanes) as f64);
        let moving = |operand: &Operand, pixels: usize, in_place: bool| match in_place {
            true => cost::OVERLAPPED_MEMORY * vectors * pixels as f64,
            false => {
                cost::CALL + cost::transfer(*registers, (channels.size, operand.channel), (pixels, operand.axes[3]))
            }
        };
        let spacing = stencils[3].spacings()[0];
        let tiles = block.len() / block.size[3] * spacing * block.size[3].div_ceil(spacing * RESULTS);
        let met = |stencil: &Stencil| {
            stencil.slide.taps as f64 / if stencil.backward { stencil.slide.step as f64 } else { 1.0 }
        };
        // Rows of the window that lie outside the source are skipped.
        let lines = stencils[..3].iter().map(|stencil| met(stencil).min(stencil.sources() as f64));
        let products = lines.product::<f64>() * met(&stencils[3]) * RESULTS as f64;
        let tile = TILE + vectors * (VECTOR + self.rounds as f64 * (PRODUCT * products + ROUND));
        let short_runs = match channels.size < registers.lanes {
            true if self.source_in_place => block.len() as f64,
            true => (2 * (source_pixels(stencils, blocks) + block.len())) as f64,
            false => 0.0,
        };
        let piece = PIECE
            + cost::SHORT_RUN * short_runs
            + moving(&flat.source, source_pixels(stencils, blocks), self.source_in_place)
            + moving(&flat.target, block.len(), self.results_in_place)
            + tiles as f64 * tile;
        // A short block counts halfway between its share and a full one.
        let pieces =
            (flat.pixels() as f64 / block.len() as f64 + blocks.count() as f64) / 2.0 * channels.count() as f64;
        let adding = self.splits.map_or(0.0, |splits| {
            let copies = cost::MEMORY * splits as f64 / registers.lanes as f64;
            cost::elapsed(self.vectors(), (WRITTEN_WEIGHT + copies) * self.weights_len() as f64)
        });
        cost::elapsed(self.tasks(), pieces * piece) + adding
    }

    fn bytes(&self) -> usize {
        let copies = self.splits.unwrap_or(0) * self.registers.lane_bytes;
        self.own_bytes().saturating_add(copies.saturating_mul(self.weights_len()))
    }
}
