// The grid of an affine map. Each thread takes one coordinate of one point.

KERNEL {
  LOCATE_CELL;
  real terms[3];
  EACH(i, 3) terms[i] = LOAD(theta, n * theta_n + c * theta_c + i * theta_step);
  const real u = (cell_w - middle_w) * spacing_w, v = (cell_h - middle_h) * spacing_h;
  BLEND(grid, PIXEL(grid, cell_d, cell_h, cell_w), terms[0] * u + terms[1] * v + terms[2]);
}
