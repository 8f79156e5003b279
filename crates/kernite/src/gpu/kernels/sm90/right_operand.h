// A tile of a product's right operand in shared memory: TILE_N columns by a chunk of ROW_BYTES of depth. A transposed
// operand has its columns contiguous, and lies in panels of up to 64 of them.

constexpr int CHUNK = ROW_BYTES / ELEMENT_BYTES, SLICES = ROW_BYTES / 32, RIGHT_BYTES = TILE_N * ROW_BYTES;
constexpr int PANEL_ROW = MIN(TILE_N, 64) * 2;
STATIC_ASSERT(!RIGHT_IS_TRANSPOSED || TILE_N == 16 || TILE_N == 32 || TILE_N % 64 == 0, "panels are whole");

// A filter has a matrix for each `tap`.
DEVICE void load_right(u32 to, const TensorMap& map, u32 barrier, int column, int depth, int tap, int group) {
#if RIGHT_IS_TRANSPOSED
  UNROLLED_FOR(int first = 0; first < TILE_N; first += 64)
    load_tile(to + first * ROW_BYTES, map, barrier, column + first, depth, tap, group);
#else
  load_tile(to, map, barrier, depth, column, tap, group);
#endif
}

#if RIGHT_IS_TRANSPOSED
constexpr int RIGHT_SLICE_BYTES = 16 * PANEL_ROW;
DEVICE u64 right_operand(u32 address) { return operand<PANEL_ROW>(address, 8 * PANEL_ROW, CHUNK * PANEL_ROW); }
#else
constexpr int RIGHT_SLICE_BYTES = 32;
DEVICE u64 right_operand(u32 address) { return operand<ROW_BYTES>(address); }
#endif

// Waits for the ring's buffer, starts adding its product to the sums, and releases the buffer before it unless this
// `is_first`. `left` holds this warpgroup's ROWS x 64 rows. `meanwhile` is called once the product has started.
template <bool TRANSPOSES_LEFT, int SIZE, class Action>
DEVICE void multiply_stage(f32 (*sums)[TILE_N / 2], Ring<SIZE>& ring, u32 left, u32 right, bool is_first,
                           Action meanwhile) {
  const u64 a = operand<ROW_BYTES>(left), b = right_operand(right);
  ring.await();
  begin_products();
  EACH(slice, SLICES)
    EACH(row, ROWS)
      wgmma<TILE_N, TRANSPOSES_LEFT, RIGHT_IS_TRANSPOSED>(
          sums[row], moved(a, row * 64 * ROW_BYTES + slice * (TRANSPOSES_LEFT ? 16 * ROW_BYTES : 32)),
          moved(b, slice * RIGHT_SLICE_BYTES));
  commit_products();
  meanwhile();
  await_products<1>();
  if (!is_first) ring.release_previous();
  ring.advance();
}
