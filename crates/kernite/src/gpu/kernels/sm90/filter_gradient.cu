// The filter gradient. Rows are filters; columns are panels, each a chunk
// of one tap's channels; the depth is pixels, of which a block takes one split. Both operands are transposed.

constexpr int CHUNK = ROW_BYTES / 2, OWN_PANELS = TILE_N / CHUNK, PANELS = GROUPS_N * OWN_PANELS;
constexpr int GRADIENT_PANELS = CONSUMERS / GROUPS_N * ROWS, GRADIENT_PANEL_BYTES = PIXELS * 128,
              PANEL_BYTES = PIXELS * ROW_BYTES;
constexpr int GRADIENT_BYTES = GRADIENT_PANELS * GRADIENT_PANEL_BYTES,
              STAGE_BYTES = GRADIENT_BYTES + PANELS * PANEL_BYTES;

STATIC_ASSERT(PANELS <= 32 && GRADIENT_PANELS <= 32, "a lane of one warp fetches each panel");
STATIC_ASSERT(TILE_N % CHUNK == 0 && PIXELS % 16 == 0, "products take whole panels");

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<STAGES> ring = begin_block<STAGES>(buffers + STAGES * STAGE_BYTES, CONSUMERS, source, gradient);

  index_t group = BLOCK_ID;
  const int first_panel = take_digit(&group, column_tiles) * PANELS,
            first_filter = take_digit(&group, row_tiles) * GRADIENT_PANELS * 64;
  const int split = take_digit(&group, splits), first_step = split * split_steps,
            steps = MIN(split_steps, all_steps - first_step);
  const int warpgroup = own_warpgroup();

  if (warpgroup == CONSUMERS) {
    become_producer();
    // A lane for each panel, so that what it fetches is worked out once.
    const int lane = THREAD_ID % 128;
    if (lane < 32) {
      index_t tap = MIN(first_panel + lane, panels - 1);
      const int channel = take_digit(&tap, chunks) * CHUNK;
      ROLLED_FOR(int step = first_step; step < first_step + steps; ++step, ring.advance()) {
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        const Corner corner = CORNER_OF(step * PIXELS, SPATIAL_RANK);
        if (lane == 0) ring.claim(STAGE_BYTES);
        __syncwarp();
        if (lane < GRADIENT_PANELS)
          load_tile(buffer + lane * GRADIENT_PANEL_BYTES, gradient, ring.full(), first_filter + 64 * lane,
                    step * PIXELS, group);
        if (lane < PANELS)
          load_pixels(buffer + GRADIENT_BYTES + lane * PANEL_BYTES, source, ring.full(), SPATIAL_RANK, corner, channel,
                      group, group_channels, OFFSETS_OF(tap));
      }
    }
  } else {
    become_consumer();
    const int own_gradient = warpgroup / GROUPS_N * ROWS, own_panel = warpgroup % GROUPS_N * OWN_PANELS;
    f32 sums[ROWS][TILE_N / 2];
    clear<ROWS * TILE_N / 2>(sums[0]);
    ROLLED_FOR(int step = 0; step < steps; ++step, ring.advance()) {
      const u32 buffer = buffers + ring.stage * STAGE_BYTES;
      const u64 left = operand<128>(buffer + own_gradient * GRADIENT_PANEL_BYTES);
      const u64 right =
          operand<ROW_BYTES>(buffer + GRADIENT_BYTES + own_panel * PANEL_BYTES, 8 * ROW_BYTES, PANEL_BYTES);
      ring.await();
      begin_products();
      UNROLLED_FOR(int pixel = 0; pixel < PIXELS; pixel += 16)
        EACH(row, ROWS)
          wgmma<TILE_N, true, true>(sums[row], moved(left, row * GRADIENT_PANEL_BYTES + pixel * 128),
                                    moved(right, pixel * ROW_BYTES));
      commit_products();
      await_products<1>();
      if (step > 0) ring.release_previous();
    }
    await_products<0>();
    pin<ROWS * TILE_N / 2>(sums[0]);

    const Output output = OUTPUT_OF(group, split);
    EACH(row, ROWS) {
      const index_t filter = first_filter + (own_gradient + row) * 64 + own_row();
      const Row own[2] = {row_at(&output, 0, 0, 0, filter, filter < rows),
                          row_at(&output, 0, 0, 0, filter + 8, filter + 8 < rows)};
      EACH(panel, OWN_PANELS) {
        index_t tap = first_panel + own_panel + panel;
        const index_t channel = take_digit(&tap, chunks) * CHUNK, end = MIN((tap + 1) * group_channels, columns);
        store_fragments<CHUNK>(output, own, tap * group_channels + channel, end, sums[row] + panel * CHUNK / 2);
      }
    }
  }
}
