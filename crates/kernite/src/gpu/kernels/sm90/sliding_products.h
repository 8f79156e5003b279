// A line times the filter on wgmma. The taps of the height lie side by side in one product, so that its pixels leave
// shared memory once for all of them.

constexpr int BLOCKS_M = LINE / 64;
typedef f32 Sums[BLOCKS_M][WINDOW_H][OWN_N / 2];

DEVICE int first_pixel(int block) { return 64 * block + THREAD_ID % 128 / 32 * 16; }
DEVICE int first_own_column() { return 0; }

DEVICE void multiply(Sums& sums, u32 line, u32 filter) {
  const u64 left = operand<ROW_BYTES>(line), right = operand<ROW_BYTES>(filter);
  pin<sizeof(Sums) / sizeof(f32)>(sums[0][0]);
  begin_products();
  EACH(panel, PANELS)
    EACH(w, WINDOW_W)
      EACH(slice, SLICES)
        EACH(m, BLOCKS_M)
          wgmma<WINDOW_H * TILE_N>(
              sums[m][0], moved(left, panel * PANEL_BYTES + (64 * m + w * DILATION_W) * ROW_BYTES + 32 * slice),
              moved(right, (panel * WINDOW_W + w) * STACK_BYTES + 32 * slice));
  commit_products();
  await_products<0>();
  pin<sizeof(Sums) / sizeof(f32)>(sums[0][0]);
}
