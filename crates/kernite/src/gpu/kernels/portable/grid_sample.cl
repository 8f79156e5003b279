// The sampler. Each thread takes LANES channels of one point.

KERNEL {
  LOCATE_CELL;
  LOCATE_POINT;
  LOAD_CORNERS(c);
  real results[LANES] = {0};
  EACH(corner, CORNERS)
    EACH(l, LANES) results[l] += WEIGHT(corner, row.past, column.past) * values[corner][l];
  BLEND_CHANNELS(y, PIXEL(y, cell_d, cell_h, cell_w), results);
}
