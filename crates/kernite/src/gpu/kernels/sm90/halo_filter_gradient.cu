// The filter gradient at stride 1, for few channels. Tiles of the gradient and of the source, with its halo, are loaded
// once. The depth of a product is 2 x 8 pixels. Its columns are TAPS_W neighbouring taps of a chunk of channels, which
// are the same pixels addressed one further on each time. Each warpgroup takes its own rows of taps.
//
// Where filters are few, STACK copies of them fill the 64 rows, each shifted by an image row to meet the next taps.

constexpr int CHUNK = ROW_BYTES / 2, FILTERS = 64 / STACK, GRADIENT_ROW = 2 * FILTERS, SHIFT = (STACK - 1) * DILATION_H;
constexpr int PITCH = TILE_W + (TAPS_W - 1) * DILATION_W, SOURCE_H = TILE_H + (CONSUMERS - 1) * STACK * DILATION_H;
constexpr int GRADIENT_BYTES = (TILE_H + SHIFT) * TILE_W * GRADIENT_ROW, SOURCE_BYTES = SOURCE_H * PITCH * ROW_BYTES;
constexpr int SOURCE_AT = (GRADIENT_BYTES + 1023) / 1024 * 1024,
              STAGE_BYTES = SOURCE_AT + (SOURCE_BYTES + 1023) / 1024 * 1024;

STATIC_ASSERT(TILE_N == TAPS_W * CHUNK, "a product's columns are whole taps");
STATIC_ASSERT(TILE_H % 2 == 0 && TILE_W % 8 == 0, "a product is 2 x 8 pixels deep");
STATIC_ASSERT(PITCH <= 256 && SOURCE_H <= 256 && TILE_H + SHIFT <= 256, "a side of TMA's box is at most 256");

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<STAGES> ring = begin_block<STAGES>(buffers + STAGES * STAGE_BYTES, CONSUMERS, source, gradient);

  // Taps are counted here by their position in the window, whichever way the filter is stored.
  index_t split = BLOCK_ID;
  const int tap_w = take_digit(&split, parts_w) * TAPS_W, tap_h = take_digit(&split, parts_h) * CONSUMERS * STACK,
            tap_d = take_digit(&split, window_d);
  const int channel = take_digit(&split, chunks) * CHUNK, first_filter = take_digit(&split, filter_tiles) * FILTERS,
            group = take_digit(&split, groups);
  const int first_step = split * split_steps, steps = MIN(split_steps, all_steps - first_step),
            warpgroup = own_warpgroup();

  if (warpgroup == CONSUMERS) {
    become_producer();
    if (THREAD_ID % 128 == 0)
      ROLLED_FOR(int step = first_step; step < first_step + steps; ++step, ring.advance()) {
        index_t n = step;
        const int w = take_digit(&n, tiles_w) * TILE_W, h = take_digit(&n, tiles_h) * TILE_H,
                  d = take_digit(&n, output_d);
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        ring.claim(GRADIENT_BYTES + SOURCE_BYTES);
        load_box(buffer, gradient, ring.full(), group * rows + first_filter, w, h - SHIFT, d, n);
        load_box(buffer + SOURCE_AT, source, ring.full(), group * group_channels + channel,
                 w + lower_w + tap_w * DILATION_W, h + lower_h + tap_h * DILATION_H, d + lower_d + tap_d * DILATION_D,
                 n);
      }
  } else {
    become_consumer();
    f32 sums[TAPS_W * CHUNK / 2];
    clear<TAPS_W * CHUNK / 2>(sums);
    ROLLED_FOR(int step = 0; step < steps; ++step, ring.advance()) {
      const u32 buffer = buffers + ring.stage * STAGE_BYTES,
                own_source = SOURCE_AT + warpgroup * STACK * DILATION_H * PITCH * ROW_BYTES;
      const u64 left = operand<GRADIENT_ROW>(buffer, TILE_W * GRADIENT_ROW, DILATION_H * TILE_W * GRADIENT_ROW);
      const u64 right = operand<ROW_BYTES>(buffer + own_source, PITCH * ROW_BYTES, DILATION_W * ROW_BYTES);
      ring.await();
      begin_products();
      UNROLLED_FOR(int h = 0; h < TILE_H; h += 2)
        UNROLLED_FOR(int w = 0; w < TILE_W; w += 8)
          wgmma<TILE_N, true, true>(sums, moved(left, (h * TILE_W + w) * GRADIENT_ROW),
                                    moved(right, (h * PITCH + w) * ROW_BYTES));
      commit_products();
      await_products<1>();
      if (step > 0) ring.release_previous();
    }
    await_products<0>();
    pin<TAPS_W * CHUNK / 2>(sums);

    const Output output = OUTPUT_OF(group, split);
    const int filter = first_filter + own_row() % FILTERS,
              h = tap_h + warpgroup * STACK + STACK - 1 - own_row() / FILTERS;
    const Row own[2] = {row_at(&output, 0, 0, 0, filter, filter < rows),
                        row_at(&output, 0, 0, 0, filter + 8, filter + 8 < rows)};
    EACH(w, TAPS_W) {
      const index_t position = (tap_d * window_h + h) * window_w + tap_w + w;
      const index_t start = flip ? columns - (position + 1) * group_channels : position * group_channels;
      const bool exists = h < window_h && tap_w + w < window_w;
      store_fragments<CHUNK>(output, own, exists ? start + channel : 0, exists ? start + group_channels : 0,
                             sums + w * CHUNK / 2);
    }
  }
}
