//! How Hopper's copy engine (TMA) sees a tensor. Axes run from the innermost, whose stride is one element.

use crate::DType;

#[derive(Clone, Debug)]
pub(super) struct TensorMap {
    pub dtype: DType,
    /// Rounds f32 to TF32 while loading, where a tensor core would only cut it.
    pub rounds_to_tf32: bool,
    pub sizes: Vec<usize>,
    /// In elements, for every axis but the innermost.
    pub strides: Vec<usize>,
    /// The step along each axis from one copied element to the next.
    pub steps: Vec<usize>,
    pub shape: BoxShape,
    /// The bytes in a row of the swizzle pattern: 32, 64 or 128, or 16 for none.
    pub swizzle: usize,
}

/// What one copy moves. Whatever lies outside the tensor loads as zero and is not stored.
#[derive(Clone, Debug)]
pub(super) enum BoxShape {
    /// So many positions along each axis.
    Tile(Vec<usize>),
    /// `pixels` window corners in a row, which run from `lower` to `size + upper` on each spatial axis.
    Im2col { lower: Vec<isize>, upper: Vec<isize>, channels: usize, pixels: usize },
}
