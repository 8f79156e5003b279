//! Operands as TMA addresses them, or the reason that it cannot.

use crate::DType;
use crate::gpu::engines::require;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::tensor_map::{BoxShape, TensorMap};

/// A tensor from its innermost axis, as sizes and strides, with no box yet.
#[derive(Clone, Debug)]
pub(in crate::gpu) struct Addressable(TensorMap);

impl Addressable {
    pub fn new(name: &str, dtype: DType, axes: &[(usize, usize)]) -> Result<Self, String> {
        let line = 16 / dtype.size();
        require!(axes[0].0 == 1 || axes[0].1 == 1, "needs {name} contiguous along another axis");
        let strides: Vec<_> = axes[1..].iter().map(|&(size, stride)| if size > 1 { stride } else { line }).collect();
        require!(
            strides.iter().all(|&stride| stride % line == 0 && (1..1 << 37).contains(&stride)),
            "needs the strides of {name} to be multiples of 16 bytes"
        );
        Ok(Self(TensorMap {
            dtype,
            rounds_to_tf32: dtype == DType::F32,
            sizes: axes.iter().map(|&(size, _)| size).collect(),
            strides,
            steps: vec![1; axes.len()],
            shape: BoxShape::Tile(Vec::new()),
            swizzle: 128,
        }))
    }

    /// For f32 that no tensor core will read.
    pub fn unrounded(self) -> Self {
        Self(TensorMap { rounds_to_tf32: false, ..self.0 })
    }

    /// Boxes of `tile`, whose innermost size sets the swizzle. Axes that are left out have size 1.
    pub fn tiled(&self, tile: &[usize]) -> TensorMap {
        let shape = BoxShape::Tile(tile.iter().copied().chain(std::iter::repeat(1)).take(self.0.sizes.len()).collect());
        TensorMap { shape, swizzle: tile[0] * self.0.dtype.size(), ..self.0.clone() }
    }

    /// The same boxes with their elements in plain order, for threads to read.
    pub fn unswizzled(&self, tile: &[usize]) -> TensorMap {
        TensorMap { swizzle: 16, ..self.tiled(tile) }
    }
}

/// The right operand of a product: the host's side of `right_operand.h`.
#[derive(Clone, Debug)]
pub(in crate::gpu) struct Right {
    tensor: Addressable,
    pub is_transposed: bool,
}

impl Right {
    /// Each axis is a size and a stride. A filter has a matrix for each of its `taps`.
    pub fn new(name: &str, dtype: DType, [depth, columns, taps, groups]: [(usize, usize); 4]) -> Result<Self, String> {
        let tensor = |inner, outer| Addressable::new(name, dtype, &[inner, outer, taps, groups]);
        match tensor(depth, columns) {
            Err(_) if dtype.size() == 2 => Ok(Self { tensor: tensor(columns, depth)?, is_transposed: true }),
            plain => Ok(Self { tensor: plain?, is_transposed: false }),
        }
    }

    /// Adds the operand in `slot` as `name`, loaded as `columns` by `row_bytes` of depth.
    pub fn bind(
        &self,
        launch: KernelLaunch,
        name: &'static str,
        slot: usize,
        [row_bytes, columns]: [usize; 2],
    ) -> KernelLaunch {
        let chunk = row_bytes / self.tensor.0.dtype.size();
        let tile = if self.is_transposed { [columns.min(64), chunk] } else { [chunk, columns] };
        launch
            .header(include_str!("../../kernels/sm90/right_operand.h"))
            .flag("RIGHT_IS_TRANSPOSED", self.is_transposed)
            .tensor_map(name, self.tensor.tiled(&tile), slot)
    }

    /// The widths of a tile that cover `columns` with little waste.
    pub fn tile_widths(&self, columns: usize) -> Vec<usize> {
        tile_widths(columns, self.is_transposed)
    }
}

/// The widths of a tile that cover `columns` with little waste. A transposed operand comes in whole panels.
pub(in crate::gpu) fn tile_widths(columns: usize, is_transposed: bool) -> Vec<usize> {
    let round = |width: usize| match width {
        _ if !is_transposed => width.next_multiple_of(16),
        ..=64 => width.next_power_of_two().max(16),
        _ => width.next_multiple_of(64),
    };
    let mut widths = Vec::from([256, 192, 128, 64, 32].map(|most| round(columns.div_ceil(columns.div_ceil(most)))));
    widths.dedup();
    widths
}
