// Depthwise convolution, forward or for the data gradient, with the filter and the sums in registers.

#define FETCH_ROWS(count, output_row) \
  Fetched fetched[count][TILE_W / OUT_COLUMNS]; \
  EACH(row, count) \
    EACH(v, TILE_W / OUT_COLUMNS) \
  FETCH_INPUTS(0, n, c, (output_row) + row, cell_w * TILE_W + v * OUT_COLUMNS, fetched[row][v])

#define STORE_ROWS_ONCE(first, count, output_row) \
  EACH(row, count) \
    EACH(v, TILE_W / OUT_COLUMNS) { \
      real results[LANES * OUT_COLUMNS]; \
      EACH(l, LANES * OUT_COLUMNS) results[l] = sums[(first) + row][v * OUT_COLUMNS + l % OUT_COLUMNS][l % LANES]; \
      STORE_RESULTS(0, n, c, (output_row) + row, cell_w * TILE_W + v * OUT_COLUMNS, results, fetched[row][v]); \
    }

// The same code twice, so that the usual case is compiled without the blend.
#define STORE_ROWS(first, count, output_row) \
  do { \
    if (IS_CUDA && out_beta == 0) { \
      STORE_ROWS_ONCE(first, count, output_row); \
    } else { \
      STORE_ROWS_ONCE(first, count, output_row); \
    } \
  } while (0)

#define MOVE_ON(row) \
  EACH(column, TILE_W) \
    EACH(l, LANES) sums[row][column][l] = (row) > 0 ? sums[MAX((row) - 1, 0)][column][l] : 0

STATIC_ASSERT(TILE_W % OUT_COLUMNS == 0 && (!ROLLS || TILE_H == WINDOW_H),
              "stores are whole, and a strip holds a window");

KERNEL {
  LOCATE_CELL;
  real taps[WINDOW_H][WINDOW_W][LANES], sums[TILE_H][TILE_W][LANES];
  EACH(r, WINDOW_H)
    EACH(s, WINDOW_W) LOAD_VECTOR(filter, ORIGIN(filter, 0, 0, c) + r * filter_h + s * filter_w, LANES, taps[r][s]);
  EACH(row, TILE_H)
    EACH(column, TILE_W)
      EACH(l, LANES) sums[row][column][l] = 0;
#if ROLLS
  BEGIN_STRIP(n, c, cell_h, cell_w, out_rows);
  ROLLED_FOR(index_t i = 0; i < height + WINDOW_H - 1; ++i) {
    TAKE_ROW(i);
    FETCH_ROWS(1, i >= WINDOW_H - 1 ? first_row + i - (WINDOW_H - 1) : -1);
    // In the first branch the moves are free, since the first product of each sum makes them.
    if (INSIDE(top + i, in_rows)) {
      UNROLLED_FOR(int row = WINDOW_H - 1; row >= 0; --row) {
        MOVE_ON(row);
        EACH_IN_ROW(TAP(H, row, 0), sums[row][column][l] += input * taps[r][s][l]);
      }
    } else {
      UNROLLED_FOR(int row = WINDOW_H - 1; row >= 0; --row) MOVE_ON(row);
    }
    if (i >= WINDOW_H - 1) STORE_ROWS(WINDOW_H - 1, 1, first_row + i - (WINDOW_H - 1));
  }
#else
  EACH_PRODUCT(n, c, cell_h, cell_w, sums[row][column][l] += input * taps[r][s][l]);
  FETCH_ROWS(TILE_H, cell_h * TILE_H);
  STORE_ROWS(0, TILE_H, cell_h * TILE_H);
#endif
}
