//! Attention as engines see it.

use crate::DType;

/// Operand slots, in the order of an [`AnyPlan`](crate::AnyPlan)'s tables.
pub(crate) mod slot {
    pub const Q: usize = 0;
    pub const K: usize = 1;
    pub const V: usize = 2;
    pub const BIAS: usize = 3;
    pub const QUERY_LENGTHS: usize = 4;
    pub const KEY_LENGTHS: usize = 5;
    pub const QUERY_OFFSETS: usize = 6;
    pub const KEY_OFFSETS: usize = 7;
    pub const KEY_PAGES: usize = 8;
    pub const VALUE_PAGES: usize = 9;
    pub const SEED: usize = 10;
    pub const OFFSET: usize = 11;
    /// The backward pass reads it, and the statistics.
    pub const OUT: usize = 12;
    pub const DOUT: usize = 13;
    pub const STATISTICS: usize = 14;
    pub const DQ: usize = 15;
    pub const DK: usize = 16;
    pub const DV: usize = 17;
    pub const DBIAS: usize = 18;
    pub const SCALE: usize = 19;
    /// The bounds of a window. Each is cut to a whole number within twice `MAX_LENGTH` of 0.
    pub const BEFORE: usize = 20;
    pub const AFTER: usize = 21;
    /// The probability that dropout keeps an element.
    pub const KEEP: usize = 22;

    /// Whether the tensor has a row for each key, rather than for each query.
    pub fn is_of_keys(slot: usize) -> bool {
        matches!(slot, K | V | DK | DV)
    }
}

pub(crate) const MAX_WIDTH: usize = 256;

/// Of one example. Up to here f32 holds a window's bounds exactly.
pub(crate) const MAX_LENGTH: usize = 1 << 24;

/// Where the diagonal of a mask lies when there are not as many queries as keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Diagonal {
    /// The first query is at the first key, as in PyTorch's `is_causal`.
    TopLeft,
    /// Each example's last query is at its last key, as in decoding with a cache.
    BottomRight,
}

/// Query `i` is at key `i`, plus the example's keys less its queries if the diagonal is bottom-right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Mask {
    #[default]
    None,
    /// Keeps the keys up to that one.
    Causal(Diagonal),
    /// Keeps from `BEFORE` keys before that one to `AFTER` keys after it.
    Window(Diagonal),
}

/// In elements, and 0 along an axis of size 1. `batch` is 0 in a ragged operand, and steps over pages in a paged one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strides {
    pub batch: usize,
    pub head: usize,
    pub row: usize,
    pub column: usize,
}

/// A list of i32 or i64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Table {
    pub dtype: DType,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lengths {
    pub table: Table,
    /// Whether a length is the next entry less this one.
    pub is_cumulative: bool,
}

/// Example `b` has the rows from `table[b] / per_row` to `table[b + 1] / per_row`, of `rows` in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ragged {
    pub table: Table,
    pub per_row: usize,
    pub rows: usize,
}

/// The queries or the keys. An example has the least of `longest`, its length and its ragged rows.
///
/// Outputs get zeros from there to `longest`, and statistics minus infinity, unless they are ragged. What inputs hold
/// there has no effect, even if it is NaN. A table may hold anything, and must lead to no stray access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence {
    pub longest: usize,
    pub lengths: Option<Lengths>,
    pub ragged: Option<Ragged>,
}

/// Key `j` of example `b` is row `j % rows` of the page at `b * batch_stride + j / rows * table.stride` in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pages {
    pub table: Table,
    pub batch_stride: usize,
    pub rows: usize,
    /// The pages in the pool.
    pub count: usize,
}

/// A bias or its gradient. A row is a query and a column a key, both counted within the example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bias {
    pub dtype: DType,
    /// 0 along the axes that broadcast, over which a gradient is summed.
    pub strides: Strides,
}

/// Natural logarithms, in the accumulator type, from before dropout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Statistics {
    pub strides: Strides,
    /// Whether they follow the offsets of ragged queries, which they need not.
    pub is_ragged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gradients {
    pub dout: Strides,
    pub dq: Strides,
    pub dk: Strides,
    pub dv: Strides,
    pub dbias: Option<Bias>,
}

/// The backward pass if it has `gradients`, and then it has statistics and no pages. No output blends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AttentionProblem {
    pub dtype: DType,
    pub batch: usize,
    pub heads: usize,
    /// Query head `h` reads key head `h / (heads / key_heads)`, and likewise a value head.
    pub key_heads: usize,
    pub value_heads: usize,
    /// Of `q` and `k`.
    pub width: usize,
    /// Of `v` and the output.
    pub value_width: usize,
    pub queries: Sequence,
    pub keys: Sequence,
    pub mask: Mask,
    pub q: Strides,
    pub k: Strides,
    pub v: Strides,
    pub out: Strides,
    pub statistics: Option<Statistics>,
    pub bias: Option<Bias>,
    pub key_pages: Option<Pages>,
    pub value_pages: Option<Pages>,
    /// The types of the seed and the offset. See [`dropout`](super::dropout).
    pub dropout: Option<[DType; 2]>,
    pub gradients: Option<Gradients>,
}

impl AttentionProblem {
    /// Of `q`, `k`, `v`, the output, or one of their gradients.
    pub fn strides(&self, slot: usize) -> Strides {
        match (slot, &self.gradients) {
            (slot::Q, _) => self.q,
            (slot::K, _) => self.k,
            (slot::V, _) => self.v,
            (slot::OUT, _) => self.out,
            (slot::DOUT, Some(gradients)) => gradients.dout,
            (slot::DQ, Some(gradients)) => gradients.dq,
            (slot::DK, Some(gradients)) => gradients.dk,
            (slot::DV, Some(gradients)) => gradients.dv,
            _ => unreachable!("slot {slot} holds no rows in this pass"),
        }
    }

    /// Of the same tensors.
    pub fn width_of(&self, slot: usize) -> usize {
        if matches!(slot, slot::Q | slot::K | slot::DQ | slot::DK) { self.width } else { self.value_width }
    }

    /// The head of the keys and the head of the values.
    pub fn heads_read_by(&self, head: usize) -> [usize; 2] {
        [self.key_heads, self.value_heads].map(|heads| head / (self.heads / heads))
    }

    /// How many neighbouring query heads read both the same keys and the same values.
    pub fn sharing(&self) -> usize {
        let (mut divisor, mut rest) = (self.heads / self.key_heads, self.heads / self.value_heads);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        divisor
    }

    /// About how many scores are kept, for cost models. A window's bounds are not known yet.
    pub fn scores(&self) -> f64 {
        let (queries, keys) = (self.queries.longest as f64, self.keys.longest as f64);
        let side = queries.min(keys);
        let each = match self.mask {
            Mask::None | Mask::Window(_) => queries * keys,
            Mask::Causal(Diagonal::TopLeft) => queries * side - side * (side - 1.0) / 2.0,
            Mask::Causal(Diagonal::BottomRight) => keys * side - side * (side - 1.0) / 2.0,
        };
        (self.batch * self.heads) as f64 * each
    }
}
