//! Which probabilities attention drops. Stored runs resume with these numbers, so they never change.
//!
//! `gpu/kernels/attention.h` has the same functions. A row's bits and a column's are each made once, so an element
//! takes one 32-bit hash, whichever way round a kernel holds the scores.

use crate::op::dropout::{draw, draw_key};

/// The draws of one head of one example.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Draws {
    rows: u32,
    columns: u32,
    /// An element is kept if its top 24 bits are below this.
    limit: u32,
}

impl Draws {
    /// `head` is `example * heads + head`. An i32 seed or offset is widened with its sign.
    pub fn new(seed: i64, offset: i64, head: usize, keep: f64) -> Self {
        let key = draw_key(seed as u64, offset as u64);
        let [rows, columns] = [0, 1].map(|side| draw(key, 2 * head as u64 + side) as u32);
        Self { rows, columns, limit: (keep as f32 * 16_777_216.0) as u32 }
    }

    #[inline(always)]
    pub fn row(self, query: usize) -> u32 {
        scramble(self.rows.wrapping_add(query as u32))
    }

    #[inline(always)]
    pub fn column(self, key: usize) -> u32 {
        scramble(self.columns.wrapping_add(key as u32))
    }

    #[inline(always)]
    pub fn keeps(self, row: u32, column: u32) -> bool {
        scramble(row ^ column) >> 8 < self.limit
    }
}

/// The factor on what is kept.
pub(crate) fn kept_scale(keep: f64) -> f64 {
    if keep > 0.0 { 1.0 / keep } else { 0.0 }
}

/// The finaliser of MurmurHash3.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}
