// The gradient of pooling with a small 2-D window. A thread takes ROWS pixels in one column, and visits each window
// over them once. It reads the winners from a guide, or FINDS them in the input where windows do not overlap.

// ROWS is a multiple of the stride, so every thread meets its windows at the same rows. PHASE is `pad % stride`.
#define ABOVE (MAX(window_h - 1 - PHASE, 0) / stride_h)
#define WINDOW_ROWS (ABOVE + (ROWS - 1 + PHASE) / stride_h + 1)
#define WINDOW_COLUMNS ((window_w + stride_w - 1) / stride_w)

KERNEL {
  LOCATE_CELL;
  const index_t first_row = cell_h * ROWS, top = cell_h * (ROWS / stride_h) + pad_h / stride_h - ABOVE;
  real results[ROWS][LANES];
  EACH(r, ROWS)
    EACH(l, LANES) results[r][l] = 0;
  EACH(i, WINDOW_ROWS)
    EACH(j, WINDOW_COLUMNS) {
      // A window that does not exist is read from the nearest that does, and then ignored.
      const index_t column = (cell_w + pad_w) / stride_w - j;
      const index_t h = CLAMP(top + i, 0, pooled_h - 1), w = CLAMP(column, 0, pooled_w - 1);
      const bool covers = h == top + i && w == column && cell_w + pad_w - column * stride_w < window_w;
      real values[LANES];
      LOAD_VECTOR(y, PIXEL(y, cell_d, h, w), LANES, values);
      index_t winners[LANES];
#if !IS_MAX
      const real share = fast_divide((real)1, COUNTED(h, h)) * fast_divide((real)1, COUNTED(w, w));
      EACH(l, LANES) values[l] *= share;
#elif FINDS
      real best[LANES];
      EACH(t, window_h)
        EACH(s, window_w) {
          const index_t tap_h = CLAMP(h * stride_h - pad_h + t, 0, size_h - 1);
          const index_t tap_w = CLAMP(w * stride_w - pad_w + s, 0, size_w - 1);
          real taps[LANES];
          LOAD_VECTOR(guide, PIXEL(guide, cell_d, tap_h, tap_w), LANES, taps);
          EACH(l, LANES) {
            const bool takes = t + s == 0 || beats(taps[l], best[l]);
            best[l] = t + s == 0 ? taps[l] : winner(best[l], taps[l]);
            winners[l] = takes ? MARK(cell_d, tap_h, tap_w) : winners[l];
          }
        }
#else
      RAW_VECTOR(guide, LANES) marks;
      LOAD_RAW(guide, PIXEL(guide, cell_d, h, w), marks);
      EACH(l, LANES) winners[l] = marks.lane[l];
#endif
      EACH(r, ROWS)
        if (WITHIN(r + PHASE - (i - ABOVE) * stride_h, window_h))
          EACH(l, LANES) {
            const bool gains = covers & (!IS_MAX || winners[l] == MARK(cell_d, first_row + r, cell_w));
            results[r][l] = gains ? results[r][l] + values[l] : results[r][l];
          }
    }
  EACH(r, ROWS)
    if (first_row + r < size_h) BLEND_VECTOR(x, PIXEL(x, cell_d, first_row + r, cell_w), LANES, results[r]);
}
