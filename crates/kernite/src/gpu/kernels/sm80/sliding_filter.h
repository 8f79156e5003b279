// Copying a block's columns of the filter into shared memory. MERGED narrow groups share a product, as the blocks of
// its diagonal.

struct Filter {
  const filter_t* start;
  index_t taps[3], column, channel, group;
};

DEVICE void copy_filter(u32 to, const Filter& filter, index_t first_column, index_t columns) {
  constexpr u32 VECTORS = CHUNKS * ROW_VECTORS, ITEMS = WINDOW_D * WINDOW_H * WINDOW_W * TILE_N * VECTORS;
  constexpr u32 AT_ONCE = MIN((ITEMS + THREADS - 1) / THREADS, FILTER_IN_VECTORS ? 9 : 5);
  constexpr u32 GROUP_DEPTH = FOLDED * CHANNELS / MERGED;
  ROLLED_FOR(u32 first = THREAD_ID; first < ITEMS; first += AT_ONCE * THREADS) {
    Channels<FILTER_IN_VECTORS> held[AT_ONCE];
    u32 places[AT_ONCE];
    EACH(i, AT_ONCE) {
      // Neighbouring threads take whichever of the filter's axes is contiguous.
      const u32 item = first + i * THREADS, tap = item / (TILE_N * VECTORS);
      const int vector = FILTER_IN_VECTORS ? item % VECTORS : item / TILE_N % VECTORS,
                own_column = FILTER_IN_VECTORS ? item / VECTORS % TILE_N : item % TILE_N;
      const int w = tap % WINDOW_W, h = tap / WINDOW_W % WINDOW_H, d = tap / (WINDOW_W * WINDOW_H);
      const index_t column = first_column + own_column, group = MERGED > 1 ? column / GROUP_COLUMNS : 0;
      const int channel = vector * LANES - group * GROUP_DEPTH,
                present = item < ITEMS && column < columns ? GROUP_DEPTH : 0;
      const filter_t* from =
          filter.start + (d * filter.taps[0] + h * filter.taps[1] + w * filter.taps[2] + group * filter.group +
                          (column - group * GROUP_COLUMNS) * filter.column + channel * filter.channel);
      if constexpr (FILTER_IN_VECTORS) held[i].load(from, INSIDE(channel, present));
      else
        EACH(l, LANES) held[i].load_lane(l, from + l * filter.channel, INSIDE(channel + l, present));
      const u32 stack = (d * CHUNKS + vector / ROW_VECTORS) * WINDOW_W + w;
      places[i] = to + swizzled((stack * WINDOW_H + h) * TILE_N + product_column(own_column), vector % ROW_VECTORS);
    }
    EACH(i, AT_ONCE)
      if (first + i * THREADS < ITEMS) held[i].store(places[i]);
  }
}
