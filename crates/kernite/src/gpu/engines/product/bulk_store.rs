//! The host's side of `bulk_store.h`: a tile leaves through shared memory and TMA.

use super::output::{Output, flat_stride};
use super::tma::Addressable;
use super::wgmma::Warpgroups;
use crate::gpu::launch::KernelLaunch;

/// What each warp stores at a time.
const ROWS: usize = 16;
/// A warp fills one while TMA reads another.
const BUFFERS: usize = 2;

pub(in crate::gpu) struct BulkStore {
    tensor: Addressable,
    row_bytes: usize,
    warps: usize,
}

impl BulkStore {
    /// For an output with no epilogue that is a plain matrix for each group and each of `splits`.
    pub fn new(output: &Output, splits: usize, warpgroups: Warpgroups) -> Option<Self> {
        let (strides, size) = (output.strides, output.dtype.size());
        let row_stride = flat_stride(output.row_sizes.into_iter().zip(strides.rows))?;
        let axes = [
            (output.columns, strides.column),
            (output.rows(), row_stride),
            (output.groups, strides.group),
            (splits, output.split_stride),
        ];
        let is_plain = output.aligned && output.epilogue.is_none() && output.place.bytes.is_multiple_of(16);
        // A copy's last 16 bytes are written whole.
        let is_plain = is_plain && (output.columns * size).is_multiple_of(16);
        let tensor = Addressable::new("the output", output.dtype, &axes).ok().filter(|_| is_plain)?.unrounded();
        // A box that passes the tile's edge would overwrite the next tile.
        let tile_bytes = warpgroups.columns * size;
        let fits = |&bytes: &usize| {
            tile_bytes.is_multiple_of(bytes) || output.columns <= warpgroups.columns && tile_bytes > bytes / 2
        };
        Some(Self { tensor, row_bytes: [128, 64].into_iter().find(fits)?, warps: 4 * warpgroups.consumers })
    }

    /// Of shared memory, a multiple of the swizzle's pattern.
    pub fn bytes(store: Option<&Self>) -> usize {
        store.map_or(0, |it| it.warps * BUFFERS * ROWS * it.row_bytes)
    }

    pub fn bind(store: Option<&Self>, launch: KernelLaunch, output: &Output) -> KernelLaunch {
        let Some(store) = store else { return launch.define("BULK_BLOCK_BYTES", 0) };
        launch
            .header(include_str!("../../kernels/sm90/bulk_store.h"))
            .define("BULK_ROW", store.row_bytes)
            .define("BULK_BUFFERS", BUFFERS)
            .tensor_map("out_map", store.tensor.tiled(&[store.row_bytes / output.dtype.size(), ROWS]), output.place)
    }
}
