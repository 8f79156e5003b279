//! Moving elements between tensors, of any type and strides, and vectors or scratch memory in the arithmetic's type.
//!
//! `element` is the one place that converts. Over it, a `port` moves single vectors, `rows` rectangles, and `read`
//! and `write` blocks of up to six axes.

mod element;
mod loops;
pub(super) mod port;
mod read;
mod rows;
mod transpose;
mod write;

pub(super) use element::{load_integer, store_integer, with_stored};
pub(super) use loops::{AXES, SCRATCH, TENSOR};
pub(super) use read::read;
pub(super) use rows::{Blend, Sides, Strided, Vectors, narrow_rows, widen_rows};
pub(super) use write::{Rectangles, write};
