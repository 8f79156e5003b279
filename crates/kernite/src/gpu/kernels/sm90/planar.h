// wgmma takes TF32 from shared memory only with the depth contiguous. A left operand whose rows are contiguous instead
// goes through registers. It lies in panels of 32 depths by 32 rows, two for each product.

constexpr int PLANAR_BYTES = 32 * 128;

STATIC_ASSERT(ELEMENT_BYTES == 4 && (!QUADS || ROWS == 2), "panels hold TF32, and a quad spans two products");

// With QUADS a warp takes a whole panel, and a lane's rows in the two products are these four neighbours of it.
DEVICE int own_quad() { return THREAD_ID / 4 % 2 * 16 + THREAD_ID % 32 / 8 * 4; }

// Waits for the ring's buffer, adds its product to the sums, and releases it. `panels` are this warpgroup's.
template <int SIZE> DEVICE void multiply_planar(f32 (*sums)[TILE_N / 2], Ring<SIZE>& ring, u32 panels, u64 right) {
  const int warp = THREAD_ID % 128 / 32, row = warp % 2 * 16 + THREAD_ID % 32 / 4, depth = THREAD_ID % 4;
  u32 left[4][ROWS][4];
  ring.await();
  UNROLLED_FOR(int i = 0; i < 4; i += QUADS ? 2 : 1) {
    const int own_row = QUADS ? own_quad() : row + i % 2 * 8, own_depth = depth + i / 2 * 4;
    const u32 first =
        panels + (QUADS ? warp : warp / 2) * PLANAR_BYTES + own_depth * 128 + (own_row * 4 ^ own_depth * 16);
    EACH(slice, 4)
      if constexpr (QUADS) {
        u32 *low = left[slice][0] + i, *high = left[slice][ROWS - 1] + i;
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(low[0]), "=r"(low[1]), "=r"(high[0]), "=r"(high[1])
                     : "r"(first + slice * 8 * 128));
      } else {
        EACH(product, ROWS)
          asm volatile("ld.shared.b32 %0, [%1];"
                       : "=r"(left[slice][product][i])
                       : "r"(first + product * 2 * PLANAR_BYTES + slice * 8 * 128));
      }
  }
  begin_products();
  EACH(slice, 4)
    EACH(product, ROWS) wgmma<TILE_N>(sums[product], left[slice][product], moved(right, 32 * slice));
  commit_products();
  await_products<0>();
  ring.advance();
  ring.release_previous();
}
