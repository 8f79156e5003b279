//! cuDNN's tensors of four axes, as Kernite's attention takes them.

use kernite::TensorDesc;

use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Tensor};
use crate::graph::kind::Kind;
use crate::graph::program::{Binding, Place};
use crate::status::{Result, failure, require};

/// A tensor seen as `[batch, heads, rows, width]`, or as a pool of pages.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub tensor: Tensor<'a>,
    pub sizes: [usize; 4],
    strides: [usize; 4],
    pages: Option<Tensor<'a>>,
}

impl<'a> Rows<'a> {
    pub fn new(tensor: Tensor<'a>) -> Result<Self> {
        match (tensor.sizes().try_into(), tensor.strides().try_into()) {
            (Ok(sizes), Ok(strides)) => Ok(Self { tensor, sizes, strides, pages: None }),
            _ => Err(failure!(NOT_SUPPORTED, "{tensor} has sizes {:?}; expected four axes", tensor.sizes())),
        }
    }

    pub fn transposed(tensor: Tensor<'a>) -> Result<Self> {
        let mut rows = Self::new(tensor)?;
        rows.sizes.swap(2, 3);
        rows.strides.swap(2, 3);
        Ok(rows)
    }

    pub fn with_pages(self, pages: Option<Tensor<'a>>) -> Self {
        Self { pages, ..self }
    }

    /// The pool that `tensor` is loaded from, if it is, and the lengths that go with that.
    pub fn loaded(flow: &Flow<'a>, tensor: Tensor<'a>) -> Result<Option<(Self, Tensor<'a>)>> {
        let Some(load) = flow.written_by(tensor, Kind::PagedCacheLoad) else { return Ok(None) };
        let pool = Self::new(load.tensor(PAGED_CACHE_LOAD_CONTAINER_DESC)?)?;
        let pages = load.optional(PAGED_CACHE_LOAD_PAGE_TABLE_DESC);
        Ok(Some((pool.with_pages(pages), load.tensor(PAGED_CACHE_LOAD_SEQUENCE_DESC)?)))
    }

    pub fn is_ragged(&self) -> bool {
        self.tensor.offsets().is_some()
    }

    /// The most rows that an example has.
    pub fn longest(&self) -> usize {
        let entries = self.pages.map_or(1, |table| table.sizes().get(2).copied().unwrap_or(1));
        self.sizes[2].saturating_mul(entries)
    }

    /// The table of pages, as `[batch, entries]`.
    pub fn table(&self) -> Result<Option<Binding>> {
        let flattened = |table: Tensor<'a>| {
            let (binding, sizes) = (Binding::of(table)?, Self::new(table)?.sizes);
            Ok(binding.seen_as(binding.desc.reshape(&[sizes[0], sizes[2]])?))
        };
        self.pages.map(flattened).transpose()
    }
}

/// A table of lengths or offsets, on one axis.
pub fn list(tensor: Tensor<'_>) -> Result<Binding> {
    let binding = Binding::of(tensor)?;
    Ok(binding.seen_as(binding.desc.reshape(&[binding.desc.len()])?))
}

/// How the examples of the queries' side, or of the keys' side, lie end to end.
#[derive(Clone, Copy)]
pub struct Ragged {
    pub offsets: Binding,
    /// The offsets' step from one row to the next.
    pub per_row: usize,
    pub longest: usize,
}

/// The tensors that have a row for each query, or those that have one for each key.
pub struct Side {
    pub ragged: Option<Ragged>,
    /// At least the rows of all the examples.
    rows: usize,
}

impl Side {
    /// The first of `tensors` gives the offsets. Those of the others are taken to name the same rows.
    pub fn new(tensors: &[Rows<'_>], statistics: Option<Rows<'_>>) -> Result<Self> {
        let first = tensors[0];
        if let Some(other) = tensors
            .iter()
            .chain(&statistics.filter(Rows::is_ragged))
            .find(|other| other.is_ragged() != first.is_ragged())
        {
            return Err(failure!(NOT_SUPPORTED, "only one of {} and {} is ragged", first.tensor, other.tensor));
        }
        let Some(offsets) = first.tensor.offsets() else { return Ok(Self { ragged: None, rows: 0 }) };
        let (step, multiplier) = (first.strides[2], first.tensor.multiplier() as usize);
        require!(NOT_SUPPORTED: step.is_multiple_of(multiplier), "the multiplier of {} splits its rows", first.tensor);
        for other in tensors {
            let is_alike = [0, 2].iter().all(|&axis| other.sizes[axis] == first.sizes[axis]);
            require!(is_alike, "{} has another batch or length than {}", other.tensor, first.tensor);
        }
        // cuDNN is not told the total. Where heads come first in memory, their stride bounds it.
        let all = tensors.iter().copied().chain(statistics.filter(Rows::is_ragged));
        let head_major = all.filter(|rows| rows.sizes[1] > 1 && rows.strides[1] >= rows.strides[2]);
        let bounds = head_major.map(|rows| rows.strides[1] / rows.strides[2].max(1));
        let rows = bounds.fold(first.sizes[0].saturating_mul(first.sizes[2]), usize::min);
        Ok(Self {
            ragged: Some(Ragged { offsets: list(offsets)?, per_row: step / multiplier, longest: first.sizes[2] }),
            rows,
        })
    }

    /// A ragged tensor loses its batch axis.
    pub fn binding(&self, rows: Rows<'_>) -> Result<Binding> {
        self.without_last(rows, 0)
    }

    /// These lose their width of 1 too.
    pub fn statistics(&self, rows: Rows<'_>) -> Result<Binding> {
        require!(rows.sizes[3] == 1, "the statistics have sizes {:?}; expected one value in a row", rows.sizes);
        self.without_last(rows, 1)
    }

    fn without_last(&self, Rows { tensor, mut sizes, strides, .. }: Rows<'_>, dropped: usize) -> Result<Binding> {
        let is_ragged = tensor.offsets().is_some();
        if is_ragged {
            sizes[2] = self.rows;
        }
        let axes = usize::from(is_ragged)..4 - dropped;
        let desc = TensorDesc::strided(tensor.stored_type()?, &sizes[axes.clone()], &strides[axes])?;
        Ok(Binding { place: Place::Tensor(tensor.id()), desc })
    }
}
