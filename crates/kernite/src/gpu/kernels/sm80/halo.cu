// The forward pass and the data gradient at stride 1, on mma.sync. A tile of the source is copied once for each chunk
// of CHUNK_VECTORS x 16 bytes of channels, with its halo, and each tap reads that same patch a few pixels further on.
// The filter streams through a ring, SLICES x 32 bytes of depth at each step.

constexpr int LANES = 16 / sizeof(source_t), STEP_VECTORS = 2 * SLICES;
// A filter's lines are an odd number of vectors apart, so that eight of them meet every bank.
constexpr int LINES = FILTER_ALONG_DEPTH ? TILE_N : STEP_VECTORS * LANES,
              LINE_VECTORS = FILTER_ALONG_DEPTH ? STEP_VECTORS : TILE_N / LANES;
constexpr int LINE_BYTES = 16 * (LINE_VECTORS + 1), STAGE_BYTES = LINES * LINE_BYTES;
constexpr int LINE_THREADS = LINE_VECTORS > 8   ? 16
                             : LINE_VECTORS > 4 ? 8
                                                : LINE_VECTORS,
              AT_ONCE = THREADS / LINE_THREADS;
constexpr int COPIES = (LINES + AT_ONCE - 1) / AT_ONCE;

STATIC_ASSERT(WARP_M % 16 == 0 && WARP_N % 16 == 0 && LINE_VECTORS <= 16, "fragments are loaded 16 indices at a time");
STATIC_ASSERT(SLICES % 2 == 0 && STAGES >= 3, "one slice is loaded during another's product");
STATIC_ASSERT(FILTER_ALONG_DEPTH || LANES == 8, "only 16-bit types can be transposed");

// Where a vector of a chunk's depth is: in the patch, and in the filter or -1.
struct ALIGNED(8) Tap {
  u32 place;
  int offset;
};

KERNEL {
  extern __shared__ ALIGNED(128) char shared[];
  Tap* const taps = (Tap*)(shared + STAGES * STAGE_BYTES + patches_bytes);
  const u32 ring = shared_address(shared), patches = ring + STAGES * STAGE_BYTES;
  const Patch<CHUNK_VECTORS> patch = PATCH_OF(source, (uint2*)(taps + chunk_steps * STEP_VECTORS));
  const Box tile = BOX_OF(tile_size), window = BOX_OF(window_size);
  const int lane = THREAD_ID % 32, warp = THREAD_ID / 32;
  const int warp_row = warp / (TILE_N / WARP_N) * WARP_M, warp_column = warp % (TILE_N / WARP_N) * WARP_N;

  index_t group = BLOCK_ID, corner[4];
  const index_t first_column = take_digit(&group, column_tiles) * TILE_N;
  take_corner(&group, BOX_OF(tiles), tile, corner);
  source += group * source_group;
  filter += group * filter_group;

  patch.list_sites();
  for (int i = THREAD_ID; i < chunk_steps * STEP_VECTORS; i += THREADS) {
    const u32 tap = window.position_of(i / CHUNK_VECTORS);
    const int w = digit_of(tap, 0), h = digit_of(tap, 1), d = digit_of(tap, 2), vector = i % CHUNK_VECTORS;
    const Tap own = {(u32)(first_place + w * tap_place0 + h * tap_place1 + d * tap_place2 + 16 * vector),
                     (int)(w * tap_stride0 + h * tap_stride1 + d * tap_stride2 + vector * LANES * filter_channel)};
    taps[i] = window.holds(tap) ? own : Tap{0, -1};
  }
  BARRIER();

  auto copy_patch = [&](index_t chunk) {
    const index_t lowest[4] = {corner[0] + lower0, corner[1] + lower1, corner[2] + lower2, corner[3]};
    patch.copy(patches + chunk % 2 * second_patch, source + chunk * (CHUNK_VECTORS * LANES), lowest);
  };
  // Steps past the end copy zeros, which keeps branches out of the main loop.
  int copied_step = 0;
  index_t copied_chunk = 0;
  auto copy_filter = [&](u32 stage) {
    const int along = (u32)THREAD_ID % LINE_THREADS, first_line = (u32)THREAD_ID / LINE_THREADS;
    auto is_copied = [&](int line) { return along < LINE_VECTORS && (LINES % AT_ONCE == 0 || line < LINES); };
    int offsets[COPIES];
    EACH(i, COPIES) {
      const int vector = FILTER_ALONG_DEPTH ? along : (first_line + i * AT_ONCE) / LANES;
      offsets[i] = taps[copied_step * STEP_VECTORS + MIN(vector, STEP_VECTORS - 1)].offset;
    }
    const filter_t* from =
        filter +
        (copied_chunk * (CHUNK_VECTORS * LANES) + (FILTER_ALONG_DEPTH ? 0 : first_line % LANES)) * filter_channel;
    EACH(i, COPIES) {
      const int line = first_line + i * AT_ONCE;
      const index_t column = first_column + (FILTER_ALONG_DEPTH ? line : along * LANES);
      const bool exists = offsets[i] >= 0 && column < columns && copied_chunk < chunks;
      if (is_copied(line))
        start_copy(ring + stage + line * LINE_BYTES + 16 * along, from + (offsets[i] + column * filter_column),
                   exists ? 16 : 0);
    }
    if (++copied_step == chunk_steps) copied_step = 0, ++copied_chunk;
  };
  copy_patch(0);
  ROLLED_FOR(int step = 0; step < STAGES - 1; ++step) copy_filter(step * STAGE_BYTES), commit_copies();

  u32 own_pixels[WARP_M / 16];
  EACH(m, WARP_M / 16) {
    const u32 position = tile.position_of(warp_row + 16 * m + lane % 16);
    own_pixels[m] = patches + (tile.holds(position) ? patch.place_of(position) : 0);
  }
  const u32 own_filter =
      ring + (FILTER_ALONG_DEPTH ? (warp_column + lane / 16 * 8 + lane % 8) * LINE_BYTES + lane / 8 % 2 * 16
                                 : lane % 16 * LINE_BYTES + 2 * warp_column + lane / 16 * 16);

  f32 sums[WARP_M / 16][WARP_N / 2] = {};
  u32 left[2][WARP_M / 16][4], right[2][WARP_N / 16][4];
  u32 stage = 0, free_stage = (STAGES - 1) * STAGE_BYTES, buffer = 0, tap = taps[lane / 16].place;
  int read_step = 0;
  auto load_slice = [&](int slice) {
    EACH(n, WARP_N / 16) {
      const int further = FILTER_ALONG_DEPTH ? 16 * n * LINE_BYTES + 32 * slice : 16 * slice * LINE_BYTES + 32 * n;
      load_matrices<!FILTER_ALONG_DEPTH>(right[slice % 2][n], own_filter + stage + further);
      if (LANES == 4) unbias_tf32(right[slice % 2][n]);
    }
    EACH(m, WARP_M / 16) {
      load_matrices<false>(left[slice % 2][m], own_pixels[m] + tap);
      if (LANES == 4) unbias_tf32(left[slice % 2][m]);
    }
    if (slice == SLICES - 1 && ++read_step == chunk_steps) read_step = 0, buffer ^= second_patch;
    tap = buffer + taps[read_step * STEP_VECTORS + (slice + 1) % SLICES * 2 + lane / 16].place;
  };
  await_copies<STAGES - 2>();
  BARRIER();
  load_slice(0);
  ROLLED_FOR(index_t chunk = 0; chunk < chunks; ++chunk) {
    // A chunk has at least STAGES - 1 steps, so this arrives in time.
    if (chunk + 1 < chunks) copy_patch(chunk + 1);
    ROLLED_FOR(int step = 0; step < chunk_steps; ++step)
      EACH(slice, SLICES) {
        if (slice == SLICES - 1) {
          commit_copies();
          await_copies<STAGES - 2>();
          BARRIER();
          free_stage = stage;
          stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
        }
        load_slice((slice + 1) % SLICES);
        if (slice == 0) copy_filter(free_stage);
        EACH(m, WARP_M / 16)
          EACH(n, WARP_N / 8) multiply_add(sums[m] + 4 * n, left[slice % 2][m], right[slice % 2][n / 2] + n % 2 * 2);
      }
  }
  await_copies<0>();

  const Output output = OUTPUT_OF(group, 0);
  auto row_of = [&](int row) {
    const u32 position = tile.position_of(warp_row + row + lane / 4);
    index_t at[4];
    EACH(axis, 4) at[axis] = corner[axis] + digit_of(position, axis);
    const bool exists = at[0] < row_size3.value && at[1] < row_size2.value && at[2] < row_size1.value;
    return row_at(&output, at[3], at[2], at[1], at[0], exists && at[3] < source_limit3 && tile.holds(position));
  };
  EACH(m, WARP_M / 16) {
    const Row own[2] = {row_of(16 * m), row_of(16 * m + 8)};
    store_fragments<WARP_N>(output, own, first_column + warp_column, columns, sums[m]);
  }
}
