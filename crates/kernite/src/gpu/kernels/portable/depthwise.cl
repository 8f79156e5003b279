// Depthwise convolution, forward or for the data gradient, with the filter and the sums in registers.

#define STORE_TILE \
  EACH(row, TILE_H) EACH(v, TILE_W / OUT_COLUMNS) { \
    real results[LANES * OUT_COLUMNS]; \
    EACH(l, LANES * OUT_COLUMNS) results[l] = sums[row][v * OUT_COLUMNS + l % OUT_COLUMNS][l % LANES]; \
    STORE_RESULTS(0, n, c, cell_h * TILE_H + row, cell_w * TILE_W + v * OUT_COLUMNS, results); \
  }

KERNEL {
  LOCATE_CELL;
  real taps[WINDOW_H][WINDOW_W][LANES], sums[TILE_H][TILE_W][LANES];
  EACH(r, WINDOW_H) EACH(s, WINDOW_W) LOAD_VECTOR(filter, ORIGIN(filter, 0, 0, c) + r * filter_h + s * filter_w, LANES, taps[r][s]);
  EACH(row, TILE_H) EACH(column, TILE_W) EACH(l, LANES) sums[row][column][l] = 0;
  EACH_PRODUCT(n, c, cell_h, cell_w, sums[row][column][l] += input * taps[r][s][l])
  // The same code twice, so that the usual case is compiled without the blend.
  if (IS_CUDA && out_beta == 0) STORE_TILE else STORE_TILE
}
