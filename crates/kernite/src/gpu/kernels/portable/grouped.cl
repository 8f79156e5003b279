// Convolution in narrow groups, forward or for the data gradient. A thread has a tile of LANES channels of the result,
// and loops over its group's channels of the source. Its neighbours have neighbouring tiles, and the same taps.

#define taps_t filter_t

KERNEL {
  LOCATE_CELL;
  const index_t group = quotient(c, group_width);
  c -= group * group_width.value;
  real sums[LANES][TILE_H][TILE_W];
  EACH(l, LANES)
    EACH(row, TILE_H)
      EACH(column, TILE_W) sums[l][row][column] = 0;
  ROLLED_FOR(index_t channel = 0; channel < in_channels; ++channel) {
    LOAD_WHOLE_TILE(ORIGIN(in, group, n, channel), cell_h, cell_w, inputs);
    GLOBAL const filter_t* taps = filter + ORIGIN(filter, group, channel, c);
    EACH(r, WINDOW_H)
      EACH(s, WINDOW_W) {
        real weights[LANES];
        LOAD_VECTOR(taps, r * filter_h + s * filter_w, LANES, weights);
        EACH_AT_TAP(r, s, inputs, EACH(l, LANES) sums[l][row][column] += input * weights[l]);
      }
  }
  EACH(l, LANES) {
    Fetched fetched[TILE_H][TILE_W / OUT_COLUMNS];
    EACH(row, TILE_H)
      EACH(v, TILE_W / OUT_COLUMNS)
        FETCH_INPUTS(group, n, c + l, cell_h * TILE_H + row, cell_w * TILE_W + v * OUT_COLUMNS, fetched[row][v]);
    EACH(row, TILE_H)
      EACH(v, TILE_W / OUT_COLUMNS)
        STORE_RESULTS(group, n, c + l, cell_h * TILE_H + row, cell_w * TILE_W + v * OUT_COLUMNS,
                      sums[l][row] + v * OUT_COLUMNS, fetched[row][v]);
  }
}
