// The filter gradient of a convolution in narrow groups. A thread sums the taps between one channel and LANES filters
// over many tiles. The ALONGS threads of a channel take neighbouring tiles, and the block's other channels find the
// same gradients in the cache. The block then adds its sums up into one partial filter.

#define TAPS (WINDOW_H * WINDOW_W)
#define AT_ONCE MIN(TAPS* LANES, 24)
#define ACROSSES (THREADS / ALONGS)
#define plane_t dy_t

KERNEL {
  SHARED real meeting[AT_ONCE][THREADS + 1];
  index_t split = BLOCK_ID;
  const index_t first_channel = take_digit(&split, channel_parts) * ACROSSES;
  const index_t first_filter = take_digit(&split, filter_parts) * LANES, group = take_digit(&split, groups);
  const index_t channel = MIN(first_channel + THREAD_ID / ALONGS, in_channels - 1);

  real sums[TAPS * LANES];
  EACH(i, TAPS * LANES) sums[i] = 0;
  ROLLED_FOR(index_t tile = split * ALONGS + THREAD_ID % ALONGS; tile < tile_count; tile += splits * ALONGS) {
    index_t n = tile;
    const index_t cell_w = take_digit(&n, cell_columns), cell_h = take_digit(&n, cell_rows);
    LOAD_WHOLE_TILE(ORIGIN(in, group, n, channel), cell_h, cell_w, inputs);
    EACH(l, LANES) {
      real gradients[TILE_H][TILE_W];
      GLOBAL const dy_t* plane = dy + (ORIGIN(dy, group, n, first_filter + l) + cell_h * TILE_H * dy_h);
      EACH(row, TILE_H)
        UNROLLED_FOR(int first = 0; first < TILE_W; first += DY_COLUMNS) {
          const index_t column = cell_w * TILE_W + first;
          const bool exists = (IS_EVEN || cell_h * TILE_H + row < dy_rows) & (IS_EVEN || column < dy_columns);
          LOAD_OR_ZERO(plane, row * dy_h + column * dy_w, exists, DY_COLUMNS, gradients[row] + first);
        }
      EACH(r, WINDOW_H)
        EACH(s, WINDOW_W)
          EACH_AT_TAP(r, s, inputs, sums[l * TAPS + r * WINDOW_W + s] += input * gradients[row][column]);
    }
  }

  EACH(batch, (TAPS * LANES + AT_ONCE - 1) / AT_ONCE) {
    const int first = batch * AT_ONCE, count = MIN(AT_ONCE, TAPS * LANES - first);
    EACH(i, AT_ONCE)
      if (i < count) meeting[i][THREAD_ID] = sums[first + i];
    BARRIER();
    for (int item = THREAD_ID; item < count * ACROSSES; item += THREADS) {
      const int i = item % count, owner = item / count, tap = (first + i) % TAPS;
      real total = 0;
      for (int other = 0; other < ALONGS; ++other) total += meeting[i][owner * ALONGS + other];
      const index_t at =
          ORIGIN(out, split * groups.value + group, first_filter + (first + i) / TAPS, first_channel + owner);
      if (first_channel + owner < in_channels) out[at + tap / WINDOW_W * out_h + tap % WINDOW_W * out_w] = total;
    }
    BARRIER();
  }
}
