// The gradient of a sampler's grid. Each thread takes all channels of one point, LANES at a time.

KERNEL {
  LOCATE_CELL;
  LOCATE_POINT;
  real down = 0, across = 0;
  for (index_t channel = 0; !IS_NEAREST && channel < channels; channel += LANES) {
    real gradients[LANES];
    LOAD_CHANNELS(y, PIXEL(y, cell_d, cell_h, cell_w) + channel * y_c, gradients);
    LOAD_CORNERS(channel);
    EACH(l, LANES) {
      const real top = values[1][l] - values[0][l], twist = values[3][l] - values[2][l] - top;
      down += gradients[l] * (values[2][l] - values[0][l] + column.past * twist);
      across += gradients[l] * (top + row.past * twist);
    }
  }
  BLEND(dgrid, PIXEL(dgrid, cell_d, cell_h, cell_w), column.slope == 0 ? 0 : across * column.slope);
  BLEND(dgrid, PIXEL(dgrid, cell_d, cell_h, cell_w) + dgrid_c, row.slope == 0 ? 0 : down * row.slope);
}
