// One tap of a filter in shared memory: TILE_N columns by a chunk of ROW_BYTES of depth. A transposed filter has its
// columns contiguous, and lies in panels of up to 64 of them.

constexpr int CHUNK = ROW_BYTES / ELEMENT_BYTES, SLICES = ROW_BYTES / 32, TAP_BYTES = TILE_N * ROW_BYTES;
constexpr int PANEL_ROW = MIN(TILE_N, 64) * 2;

DEVICE void load_tap(u32 to, const TensorMap& map, u32 barrier, int column, int depth, int tap, int group) {
#if FILTER_IS_TRANSPOSED
  UNROLLED_FOR(int first = 0; first < TILE_N; first += 64)
    load_tile(to + first * ROW_BYTES, map, barrier, column + first, depth, tap, group);
#else
  load_tile(to, map, barrier, depth, column, tap, group);
#endif
}

#if FILTER_IS_TRANSPOSED
constexpr int FILTER_SLICE_BYTES = 16 * PANEL_ROW;
DEVICE u64 filter_operand(u32 address) { return operand<PANEL_ROW>(address, 8 * PANEL_ROW, CHUNK * PANEL_ROW); }
#else
constexpr int FILTER_SLICE_BYTES = 32;
DEVICE u64 filter_operand(u32 address) { return operand<ROW_BYTES>(address); }
#endif
