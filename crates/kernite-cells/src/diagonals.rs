//! Synapses stored as jagged diagonals, so that neighbouring threads read neighbouring words.
//!
//! Cells form tiles, and within a tile those with more inputs come first. Diagonal `i` of a tile holds input `i` of
//! each cell that has one. Those are always its first cells, so nothing is padded.

use std::cmp::Reverse;
use std::ops::Range;

use crate::network::Network;

/// The cells of a tile, which one block steps. A device with smaller blocks halves its tiles, which keeps their order.
pub(crate) const TILE: usize = 256;

/// Tiles whose longest rows differ by less than this keep their order, and so stay near their neighbours.
const SIMILAR_INPUTS: u32 = 16;

/// Where each tile's synapses lie.
#[derive(Clone, Copy)]
pub(crate) struct Diagonals<'a> {
    /// Each tile's first diagonal and first synapse, and then their totals.
    pub firsts: &'a [[i32; 2]],
    /// Each diagonal's first synapse, and then their total.
    pub starts: &'a [i32],
}

impl Diagonals<'_> {
    /// The synapses of each of the tile's diagonals.
    pub fn of(self, tile: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let starts = &self.starts[self.firsts[tile][0] as usize..=self.firsts[tile + 1][0] as usize];
        starts.windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
    }

    /// All the synapses of the tile.
    pub fn span(self, tile: usize) -> Range<usize> {
        self.firsts[tile][1] as usize..self.firsts[tile + 1][1] as usize
    }

    /// The place of each synapse's listener, with the synapse, for tiles of `width` cells.
    pub fn listeners(self, width: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.firsts.len() - 1).flat_map(move |tile| self.of(tile).flat_map(move |run| (tile * width..).zip(run)))
    }
}

fn input_counts(network: &Network) -> Vec<u32> {
    let mut counts = vec![0; network.cells()];
    network.targets.iter().for_each(|&target| counts[target as usize] += 1);
    counts
}

/// Reorders `cells` into tiles. Those with long rows come first, or a step would end by waiting for them.
pub(crate) fn arrange(network: &Network, cells: &mut [u32]) {
    let counts = input_counts(network);
    cells.chunks_mut(TILE).for_each(|tile| tile.sort_by_key(|&cell| Reverse(counts[cell as usize])));
    cells.as_chunks_mut::<TILE>().0.sort_by_key(|tile| Reverse(counts[tile[0] as usize] / SIMILAR_INPUTS));
}

pub(crate) struct Synapses {
    pub firsts: Vec<[i32; 2]>,
    pub starts: Vec<i32>,
    pub sources: Vec<i32>,
    pub weights: Vec<f32>,
}

impl Synapses {
    /// `places` says where each cell is stored, once the first `listeners` of them are [arranged](arrange).
    /// A tile has `width` cells, which divides [`TILE`].
    pub fn new(network: &Network, places: &[u32], listeners: usize, width: usize) -> Self {
        let mut counts = vec![0; network.cells()];
        input_counts(network).into_iter().zip(places).for_each(|(count, &place)| counts[place as usize] = count);
        let (mut firsts, mut starts) = (vec![[0; 2]], vec![0]);
        for tile in counts[..listeners].chunks(width) {
            assert!(tile.is_sorted_by_key(Reverse), "a kernel would take another cell's synapses");
            for input in 0..tile[0] {
                starts.push(starts[starts.len() - 1] + tile.partition_point(|&count| count > input) as i32);
            }
            firsts.push([starts.len() as i32 - 1, starts[starts.len() - 1]]);
        }
        let (mut sources, mut weights) = (vec![0; network.synapses()], vec![0.0; network.synapses()]);
        let mut placed = vec![0; listeners];
        network.edges().for_each(|(source, target, weight)| {
            let place = places[target as usize] as usize;
            let at = starts[firsts[place / width][0] as usize + placed[place] as usize] as usize + place % width;
            (sources[at], weights[at]) = (places[source as usize] as i32, weight);
            placed[place] += 1u32;
        });
        Self { firsts, starts, sources, weights }
    }
}
