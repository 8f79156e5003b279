// Pooling with a small 2-D window. A thread takes ROWS outputs in one column, and reduces each input row once.
//
// Positions outside the image are clamped to its edge. That repeats an element of the same window, which changes
// neither a maximum nor which element is the first to reach it.

#define INPUT_ROWS ((ROWS - 1) * stride_h + window_h)

KERNEL {
  LOCATE_CELL;
  const index_t first_row = cell_h * ROWS, top = first_row * stride_h - pad_h, left = cell_w * stride_w - pad_w;
  real across[INPUT_ROWS][LANES];
  index_t across_winners[INPUT_ROWS][LANES];
  EACH(r, INPUT_ROWS) {
    const index_t h = CLAMP(top + r, 0, size_h - 1);
    EACH(l, LANES) across[r][l] = 0;
    EACH(s, window_w) {
      const index_t w = CLAMP(left + s, 0, size_w - 1);
      real values[LANES];
      LOAD_VECTOR(x, PIXEL(x, cell_d, h, w), LANES, values);
      EACH(l, LANES) {
        const bool takes = IS_MAX ? s == 0 || beats(values[l], across[r][l]) : h == top + r && w == left + s;
        if (IS_MAX) across[r][l] = s == 0 ? values[l] : winner(across[r][l], values[l]);
        else across[r][l] = takes ? across[r][l] + values[l] : across[r][l];
        across_winners[r][l] = s == 0 || takes ? MARK(cell_d, h, w) : across_winners[r][l];
      }
    }
  }
  EACH(o, ROWS) {
    real results[LANES];
    index_t winners[LANES];
    EACH(l, LANES) {
      results[l] = across[o * stride_h][l];
      winners[l] = across_winners[o * stride_h][l];
      EACH(t, window_h - 1) {
        const int r = o * stride_h + t + 1;
        const bool takes = beats(across[r][l], results[l]);
        results[l] = IS_MAX ? winner(results[l], across[r][l]) : results[l] + across[r][l];
        winners[l] = takes ? across_winners[r][l] : winners[l];
      }
    }
    if (!IS_MAX) {
      const real share = fast_divide((real)1, COUNTED(h, first_row + o) * COUNTED(w, cell_w));
      EACH(l, LANES) results[l] *= share;
    }
    if (first_row + o < pooled_h) {
#if WRITES_VALUES
      BLEND_VECTOR(y, PIXEL(y, cell_d, first_row + o, cell_w), LANES, results);
#endif
#if WRITES_MARKS
      RAW_VECTOR(guide, LANES) marks;
      EACH(l, LANES) marks.lane[l] = winners[l];
      STORE_RAW(guide, PIXEL(guide, cell_d, first_row + o, cell_w), marks);
#endif
    }
  }
}
