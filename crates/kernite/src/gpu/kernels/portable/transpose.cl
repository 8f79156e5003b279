// A copy whose input is contiguous along `i` and whose output is contiguous along `o`, through a shared tile.

#define LOADS (TILE_I * TILE_O / (IN_LANES * THREADS))
#define STORES (TILE_I * TILE_O / (OUT_LANES * THREADS))

KERNEL {
  SHARED real tile[TILE_O][TILE_I + 1];
  index_t rest = BLOCK_ID;
  const index_t first_o = take_digit(&rest, tiles_o) * TILE_O, first_i = take_digit(&rest, tiles_i) * TILE_I;
  LOCATE_outer(rest);

  // Past an edge the last vector is read again, so that no load waits on a branch.
  RAW_VECTOR(a, IN_LANES) loaded[LOADS];
  EACH(u, LOADS) {
    const u32 element = (u * THREADS + THREAD_ID) * IN_LANES;
    const index_t i = MIN(first_i + (int)(element % TILE_I), size_i - IN_LANES);
    const index_t o = MIN(first_o + (int)(element / TILE_I), size_o - 1);
    LOAD_RAW(a, a_outer + o * a_step + i, loaded[u]);
  }
  EACH(u, LOADS) {
    const u32 element = (u * THREADS + THREAD_ID) * IN_LANES;
    EACH(l, IN_LANES) tile[element / TILE_I][element % TILE_I + l] = a_alpha * DECODE(a, loaded[u].lane[l]);
  }
  BARRIER();
  EACH(u, STORES) {
    const u32 element = (u * THREADS + THREAD_ID) * OUT_LANES;
    const int o = element % TILE_O, i = element / TILE_O;
    real values[OUT_LANES];
    EACH(l, OUT_LANES) values[l] = tile[o + l][i];
    if (first_o + o < size_o && first_i + i < size_i)
      BLEND_VECTOR(out, out_outer + (first_i + i) * out_step + first_o + o, OUT_LANES, values);
  }
}
