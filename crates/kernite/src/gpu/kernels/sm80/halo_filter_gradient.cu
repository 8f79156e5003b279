// The filter gradient at stride 1, on mma.sync. Rows are a box of taps, each with a chunk of CHUNK_VECTORS x 8
// channels; columns are filters; the depth is pixels, of which a block takes one split. Each step copies a tile of the
// gradient, and one patch of the source that serves all of the taps.

constexpr int GRADIENT_ROW = 16 * (TILE_N / 8 + 1);

STATIC_ASSERT(sizeof(source_t) == 2, "only 16-bit types can be transposed");
STATIC_ASSERT(WARP_M % 16 == 0 && WARP_N % 16 == 0 && STAGES >= 2, "fragments are loaded 16 indices at a time");

KERNEL {
  extern __shared__ ALIGNED(128) char shared[];
  const u32 ring = shared_address(shared);
  const Patch<CHUNK_VECTORS> patch = PATCH_OF(source, (uint2*)(shared + STAGES * stage_bytes));
  const Patch<TILE_N / 8> tile = PATCH_OF(gradient, patch.sites + source_pixels);
  // Where each of the tile's pixels has its first tap in the patch.
  u32* const places = (u32*)(tile.sites + gradient_pixels);
  const Box taps = BOX_OF(taps_size);
  const int lane = THREAD_ID % 32, warp = THREAD_ID / 32;
  const int warp_row = warp / (TILE_N / WARP_N) * WARP_M, warp_column = warp % (TILE_N / WARP_N) * WARP_N;

  // Taps are counted here by their position in the window, whichever way the filter is stored.
  index_t group = BLOCK_ID, first_tap[4];
  const index_t first_column = take_digit(&group, column_tiles) * TILE_N;
  take_corner(&group, BOX_OF(parts), taps, first_tap);
  const index_t channel = take_digit(&group, chunks) * CHUNK_VECTORS * 8, split = take_digit(&group, splits);
  const index_t first_step = split * split_steps, end_step = MIN(first_step + split_steps, all_steps);
  source += group * source_group + channel;
  gradient += group * gradient_group + first_column;

  patch.list_sites(), tile.list_sites();
  for (int i = THREAD_ID; i < gradient_pixels; i += THREADS) {
    const u32 position = tile.box.position_of(i);
    places[i] = tile.box.holds(position) ? patch.place_of(position) : 0;
  }
  BARRIER();

  auto copy_step = [&](index_t step, u32 stage) {
    if (step < end_step) {
      index_t corner[4];
      take_corner(&step, BOX_OF(tiles), tile.box, corner);
      tile.copy(ring + stage, gradient, corner, (columns - first_column) / 8);
      const index_t lowest[4] = {corner[0] + lower0 + first_tap[0] * dilation0,
                                 corner[1] + lower1 + first_tap[1] * dilation1,
                                 corner[2] + lower2 + first_tap[2] * dilation2, corner[3]};
      patch.copy(ring + stage + gradient_pixels * GRADIENT_ROW, source, lowest);
    }
    commit_copies();
  };
  ROLLED_FOR(int step = 0; step < STAGES - 1; ++step) copy_step(first_step + step, step * stage_bytes);

  u32 own_taps[WARP_M / 16];
  EACH(m, WARP_M / 16) {
    const u32 vector = warp_row / 8 + 2 * m + lane / 8 % 2, tap = taps.position_of(vector / CHUNK_VECTORS);
    const u32 position =
        digit_of(tap, 0) * dilation0 | digit_of(tap, 1) * dilation1 << 8 | digit_of(tap, 2) * dilation2 << 16;
    own_taps[m] = ring + gradient_pixels * GRADIENT_ROW + patch.place_of(position) + vector % CHUNK_VECTORS * 16;
  }
  const u32 own_gradient = ring + lane % 16 * GRADIENT_ROW + 2 * warp_column + lane / 16 * 16;
  // Warps that share a scheduler copy at different times, so that one of them keeps its tensor core busy.
  const int copying_pixel = STAGES > 2 && warp / 4 % 2 ? gradient_pixels / 64 * 32 : 0;

  f32 sums[WARP_M / 16][WARP_N / 2] = {};
  u32 stage = 0, free_stage = (STAGES - 1) * stage_bytes;
  ROLLED_FOR(index_t step = first_step; step < end_step; ++step) {
    await_copies<STAGES - 2>();
    BARRIER();
    ROLLED_FOR(int pixel = 0; pixel < gradient_pixels; pixel += 32) {
      if (pixel == copying_pixel) copy_step(step + STAGES - 1, free_stage);
      u32 own_places[2];
      EACH(slice, 2) own_places[slice] = stage + places[pixel + 16 * slice + lane / 16 * 8 + lane % 8];
      EACH(slice, 2) {
        u32 right[WARP_N / 16][4];
        EACH(n, WARP_N / 16)
          load_matrices<true>(right[n], own_gradient + stage + (pixel + 16 * slice) * GRADIENT_ROW + 32 * n);
        EACH(m, WARP_M / 16) {
          u32 left[4];
          load_matrices<true>(left, own_taps[m] + own_places[slice]);
          EACH(n, WARP_N / 8) multiply_add(sums[m] + 4 * n, left, right[n / 2] + n % 2 * 2);
        }
      }
    }
    free_stage = stage;
    stage = stage == (STAGES - 1) * stage_bytes ? 0 : stage + stage_bytes;
  }

  const Output output = OUTPUT_OF(group, split);
  auto row_of = [&](u32 vector) {
    const u32 tap = taps.position_of(vector / CHUNK_VECTORS);
    const index_t window[3] = {row_size2.value, row_size1.value, window_d};
    index_t at[3];
    bool exists = taps.holds(tap);
    EACH(axis, 3) {
      at[axis] = first_tap[axis] + digit_of(tap, axis);
      exists &= at[axis] < window[axis];
      if (flip) at[axis] = window[axis] - 1 - at[axis];
    }
    return row_at(&output, at[2], at[1], at[0], channel + vector % CHUNK_VECTORS * 8 + lane / 4, exists);
  };
  EACH(m, WARP_M / 16) {
    const Row own[2] = {row_of(warp_row / 8 + 2 * m), row_of(warp_row / 8 + 2 * m + 1)};
    store_fragments<WARP_N>(output, own, first_column + warp_column, columns, sums[m]);
  }
}
