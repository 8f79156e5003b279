// A line times the filter on mma.sync. A warp keeps BLOCKS_M x 16 pixels by OWN_N columns, for each tap of the height.

constexpr int WARPS_N = TILE_N / OWN_N, BLOCKS_M = LINE / 64 * WARPS_N;
typedef f32 Sums[BLOCKS_M][WINDOW_H][OWN_N / 2];

STATIC_ASSERT(4 % WARPS_N == 0, "a team's warps cover the tile");

DEVICE int first_pixel(int block) { return 16 * (THREAD_ID % 128 / 32 / WARPS_N * BLOCKS_M + block); }
DEVICE int first_own_column() { return THREAD_ID / 32 % WARPS_N * OWN_N; }

DEVICE void show_to_products() {}

DEVICE void multiply(Sums& sums, u32 line, u32 filter) {
  const u32 lane = THREAD_ID % 32;
  filter += swizzled(first_own_column() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  ROLLED_FOR(int panel = 0; panel < PANELS; ++panel, line += PANEL_BYTES, filter += WINDOW_W * STACK_BYTES)
    EACH(w, WINDOW_W) {
      const u32 pixels = line + swizzled(first_pixel(0) + lane % 16 + w * DILATION_W, lane / 16);
      EACH(slice, SLICES) {
        u32 left[BLOCKS_M][4], right[WINDOW_H][OWN_N / 16][4];
        EACH(h, WINDOW_H)
          EACH(n, OWN_N / 16)
            load_matrices<false>(right[h][n],
                                 (filter ^ 32 * slice) + w * STACK_BYTES + (h * TILE_N + 16 * n) * ROW_BYTES);
        EACH(m, BLOCKS_M) load_matrices<false>(left[m], (pixels ^ 32 * slice) + 16 * m * ROW_BYTES);
        EACH(m, BLOCKS_M)
          EACH(h, WINDOW_H)
            EACH(n, OWN_N / 8) multiply_add(sums[m][h] + 4 * n, left[m], right[h][n / 2] + n % 2 * 2);
      }
    }
}
