// The filter gradient of a depthwise convolution. A block's threads stand `acrosses` over the channels and `alongs`
// over the tiles. Each sums many tiles in registers; the block then adds them up into one partial filter.

#define SUMS (WINDOW_H * WINDOW_W * LANES)
#define AT_ONCE MIN(SUMS, 20)
#define ADD_PRODUCT sums[(r * WINDOW_W + s) * LANES + l] += input * gradients[row][column][l]

#define dy_line_t dy_t
#define FETCH_GRADIENTS(h, exists, raws) \
  do { \
    GLOBAL const dy_line_t* dy_line = dy + (n * dy_n + c * dy_c + (h) * dy_h + cell_w * TILE_W * dy_w); \
    EACH(column, TILE_W) \
      FETCH_OR_ZERO(dy_line, column * dy_w, (exists) & (cell_w * TILE_W + column < dy_columns), raws[column]); \
  } while (0)

KERNEL {
  SHARED real meeting[AT_ONCE][THREADS + 1];
  index_t split = BLOCK_ID, outer_thread = THREAD_ID;
  const index_t first_vector = take_digit(&split, groups) * acrosses.value;
  const index_t inner_thread = take_digit(&outer_thread, inner_threads);
  const index_t across = CHANNELS_ARE_INNER ? inner_thread : outer_thread;
  const index_t along = CHANNELS_ARE_INNER ? outer_thread : inner_thread;
  const index_t c = (first_vector + across) * LANES;
  const index_t end = across < acrosses.value && along < alongs && c < in_channels ? tile_count : 0;

  real sums[SUMS];
  EACH(i, SUMS) sums[i] = 0;
  ROLLED_FOR(index_t tile = split * alongs + along; tile < end; tile += splits * alongs) {
    index_t n = tile;
    const index_t cell_w = take_digit(&n, cell_columns), cell_h = take_digit(&n, cell_rows);
    real gradients[TILE_H][TILE_W][LANES];
#if ROLLS
    EACH(row, TILE_H)
      EACH(column, TILE_W)
        EACH(l, LANES) gradients[row][column][l] = 0;
    BEGIN_STRIP(n, c, cell_h, cell_w, dy_rows);
    RAW_VECTOR(dy, LANES) coming_gradients[TILE_W];
    FETCH_GRADIENTS(first_row, true, coming_gradients);
    ROLLED_FOR(index_t i = 0; i < MIN(height + WINDOW_H - 1, in_rows - top); ++i) {
      TAKE_ROW(i);
      UNROLLED_FOR(int row = WINDOW_H - 1; row >= 0; --row)
        EACH(column, TILE_W)
          EACH(l, LANES)
            gradients[row][column][l] =
                row > 0 ? gradients[MAX(row - 1, 0)][column][l] : DECODE(dy, coming_gradients[column].lane[l]);
      FETCH_GRADIENTS(first_row + i + 1, i + 1 < height, coming_gradients);
      if (top + i >= 0)
        EACH(row, WINDOW_H) EACH_IN_ROW(row, ADD_PRODUCT);
    }
#else
    EACH(row, TILE_H) {
      RAW_VECTOR(dy, LANES) fetched[TILE_W];
      FETCH_GRADIENTS(cell_h * TILE_H + row, cell_h * TILE_H + row < dy_rows, fetched);
      EACH(column, TILE_W)
        EACH(l, LANES) gradients[row][column][l] = DECODE(dy, fetched[column].lane[l]);
    }
    EACH_PRODUCT(n, c, cell_h, cell_w, ADD_PRODUCT);
#endif
  }

  EACH(batch, (SUMS + AT_ONCE - 1) / AT_ONCE) {
    const int first = batch * AT_ONCE, count = MIN(AT_ONCE, SUMS - first);
    EACH(i, AT_ONCE)
      if (i < count) meeting[i][THREAD_ID] = sums[first + i];
    BARRIER();
    for (index_t item = THREAD_ID; item < count * acrosses.value; item += THREADS) {
      index_t i = item;
      const index_t owner = take_digit(&i, acrosses), tap = (first + i) / LANES;
      const index_t channel = (first_vector + owner) * LANES + (first + i) % LANES;
      real total = 0;
      for (int other = 0; other < alongs; ++other)
        total += meeting[i][CHANNELS_ARE_INNER ? other * acrosses.value + owner : owner * alongs + other];
      if (channel < in_channels)
        out[ORIGIN(out, split, 0, channel) + tap / WINDOW_W * out_h + tap % WINDOW_W * out_w] = total;
    }
    BARRIER();
  }
}
