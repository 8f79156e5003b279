// The gradient of a sampler's image. Each thread takes LANES channels of one pixel, and walks the lists of the points
// that have it for a corner: see `grid_sample_lists`.

KERNEL {
  LOCATE_CELL;
  i32 starts[CORNERS];
  EACH(corner, CORNERS) starts[corner] = firsts[LIST(cell_h - corner / 2, cell_w - corner % 2)];
  const index_t before = n * point_count - 1;
  real sums[LANES] = {0};
  EACH(corner, CORNERS)
    for (i32 point = starts[corner]; point != 0; point = successors[before + point]) {
      index_t h = point - 1;
      const index_t w = take_digit(&h, columns);
      real past[2], gradients[LANES];
      LOAD_VECTOR(pasts, 2 * (before + point), 2, past);
      LOAD_CHANNELS(y, PIXEL(y, cell_d, h, w), gradients);
      EACH(l, LANES) sums[l] += WEIGHT(corner, past[0], past[1]) * gradients[l];
    }
  BLEND_CHANNELS(dx, PIXEL(dx, cell_d, cell_h, cell_w), sums);
}
