// Either pass of a resizing, from the tables of `resize_tables`. Each thread gathers LANES channels of one pixel.

#define FIRST(a, result) firsts[entries_##a + (result)]
#define WEIGHT(a, result, tap) weights[weights_##a + (result) * taps_##a + (tap)]

// Steps through what the thread's pixel reads along axis `a`: the source's pixel `PLACE(a)`, times `SHARE(a)`.
#if IS_BACKWARD
#define USERS(a, bound) users[2 * (entries_##a + cell_##a) + (bound)]
#define EACH_TAP(a) for (index_t tap_##a = USERS(a, 0), end_##a = USERS(a, 1); tap_##a < end_##a; ++tap_##a)
#define PLACE(a) tap_##a
#define SHARE(a) WEIGHT(a, tap_##a, cell_##a - FIRST(a, tap_##a))
#else
#define EACH_TAP(a) for (index_t tap_##a = 0; tap_##a < taps_##a; ++tap_##a)
#define PLACE(a) (FIRST(a, cell_##a) + tap_##a)
#define SHARE(a) (taps_##a == 1 ? 1 : WEIGHT(a, cell_##a, tap_##a))
#endif

KERNEL {
  LOCATE_CELL;
  real sums[LANES] = {0};
  EACH_TAP(d)
    EACH_TAP(h) {
      const real of_row = SHARE(d) * SHARE(h);
      EACH_TAP(w) {
        const real weight = of_row * SHARE(w);
        real values[LANES];
        LOAD_CHANNELS(source, PIXEL(source, PLACE(d), PLACE(h), PLACE(w)), values);
        // A pixel with no weight may be infinite.
        if (weight != 0)
          EACH(l, LANES) sums[l] += weight * values[l];
      }
    }
  BLEND_CHANNELS(out, PIXEL(out, cell_d, cell_h, cell_w), sums);
}
