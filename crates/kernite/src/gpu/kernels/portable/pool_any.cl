// Pooling with any window, in any direction. A thread takes one vector of the tensor that is written.

// The input positions of a window, and the windows over an input position.
#define EACH_TAP(i, axis) \
  for (index_t i = MAX(cell_##axis * stride_##axis - pad_##axis, 0); \
       i < MIN(cell_##axis * stride_##axis - pad_##axis + window_##axis, size_##axis); ++i)
#define EACH_WINDOW(o, axis) \
  for (index_t o = quotient(MAX(cell_##axis + pad_##axis - window_##axis + stride_##axis, 0), by_stride_##axis); \
       o < pooled_##axis && o * stride_##axis <= cell_##axis + pad_##axis; ++o)
#define IS_IN_WINDOW(i, axis) WITHIN((i) - (cell_##axis * stride_##axis - pad_##axis), window_##axis)

KERNEL {
  LOCATE_CELL;
  real results[LANES], values[LANES];
  EACH(l, LANES) results[l] = 0;
#if SCATTERS
  EACH_WINDOW(d, d)
    EACH_WINDOW(h, h)
      EACH_WINDOW(w, w) {
        LOAD_VECTOR(y, PIXEL(y, d, h, w), LANES, values);
#if IS_MAX
        RAW_VECTOR(guide, LANES) marks;
        LOAD_RAW(guide, PIXEL(guide, d, h, w), marks);
        EACH(l, LANES)
          if (marks.lane[l] == MARK(cell_d, cell_h, cell_w)) results[l] += values[l];
#else
        const real share = 1 / (COUNTED(d, d) * COUNTED(h, h) * COUNTED(w, w));
        EACH(l, LANES) results[l] += values[l] * share;
#endif
      }
  BLEND_VECTOR(x, PIXEL(x, cell_d, cell_h, cell_w), LANES, results);

#elif SELECTS
  EACH(l, LANES) {
    const index_t mark = guide[PIXEL(guide, cell_d, cell_h, cell_w) + l];
    const index_t w = mark % size_w, h = mark / size_w % size_h, d = mark / size_w / size_h;
    if (mark >= 0 && d < size_d && IS_IN_WINDOW(d, d) && IS_IN_WINDOW(h, h) && IS_IN_WINDOW(w, w))
      results[l] = LOAD(x, PIXEL(x, d, h, w) + l);
  }
  BLEND_VECTOR(y, PIXEL(y, cell_d, cell_h, cell_w), LANES, results);

#else
  index_t winners[LANES];
  EACH(l, LANES) winners[l] = -1;
  EACH_TAP(d, d)
    EACH_TAP(h, h)
      EACH_TAP(w, w) {
        LOAD_VECTOR(x, PIXEL(x, d, h, w), LANES, values);
        EACH(l, LANES) {
          if (!IS_MAX) {
            results[l] += values[l];
          } else if (winners[l] < 0 || beats(values[l], results[l])) {
            results[l] = values[l];
            winners[l] = MARK(d, h, w);
          }
        }
      }
  if (!IS_MAX)
    EACH(l, LANES) results[l] /= COUNTED(d, cell_d) * COUNTED(h, cell_h) * COUNTED(w, cell_w);
#if WRITES_VALUES
  BLEND_VECTOR(y, PIXEL(y, cell_d, cell_h, cell_w), LANES, results);
#endif
#if WRITES_MARKS
  EACH(l, LANES) guide[PIXEL(guide, cell_d, cell_h, cell_w) + l] = winners[l];
#endif
#endif
}
