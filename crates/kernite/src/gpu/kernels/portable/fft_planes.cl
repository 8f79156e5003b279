// The whole 2-D Fourier transform of LINES planes of N x N points, which stay in shared memory between its passes.
// A thread transforms one column, and one pair of rows. A row's spectrum takes its place: real parts, then imaginary.

#define HALF (N / 2)
#define PITCH (2 * KEPT + 1)
// Planes start four banks apart.
#define PLANE_SIZE ((N * PITCH + 31) / 32 * 32 + 4)
#define POINT_AT(row, j) pair(planes[own][(row) * PITCH + (j)], planes[own][(row) * PITCH + KEPT + (j)])
#define SET_POINT(row, j, z) \
  (planes[own][(row) * PITCH + (j)] = (z).re, planes[own][(row) * PITCH + KEPT + (j)] = (z).im)

// The first and last columns are real, so half of their points mirror the others and are not stored.
#define IS_MIRROR(j) ((j) > HALF && (place == 0 || place == HALF))
#define POINT_NUMBER(j) ((j) <= HALF ? (j) * KEPT + place : (j) * (KEPT - 2) + 2 * KEPT + place - 1)
#define POINT_LINE(j) \
  ((IS_MIRROR(j) ? POINT_NUMBER(N - (j)) : POINT_NUMBER(j)) * plane_count + MIN(plane, plane_count - 1))

KERNEL {
  SHARED real planes[LINES][PLANE_SIZE];
  const int own = THREAD_ID % LINES, place = THREAD_ID / LINES;
  const index_t plane = BLOCK_ID * LINES + own;
  // On the images' side a thread takes two columns of a plane.
  const int slot = pixels_are_inner ? THREAD_ID / HALF : own, lane = pixels_are_inner ? THREAD_ID % HALF : place;
  const bool has_pixels = place < HALF && BLOCK_ID * LINES + slot < plane_count;
  Complex z[N];
#if INVERSE
  EACH(j, N) z[j] = LOAD_POINT(0, POINT_LINE(j));
  EACH(j, N)
    if (IS_MIRROR(j)) z[j].im = -z[j].im;
  FOURIER(N, z);
  EACH(j, N) SET_POINT(j, place, z[j]);
  BARRIER();
  if (place < HALF && place < span_h) {
    EACH(j, N) z[j] = both_rows(POINT_AT(place, MIN(j, N - j)), POINT_AT(place + HALF, MIN(j, N - j)), j > HALF);
    FOURIER(N, z);
    EACH(j, N) planes[own][place * PITCH + j] = z[j].re, planes[own][(place + HALF) * PITCH + j] = z[j].im;
  }
  BARRIER();
  if (has_pixels) {
    LOCATE_PLANE(BLOCK_ID * LINES + slot);
    for (int y = 0; y < span_h; ++y)
      EACH(part, 2) STORE_PIXEL(y, lane + part * HALF, planes[slot][y * PITCH + lane + part * HALF]);
  }
#else
  if (has_pixels) {
    LOCATE_PLANE(BLOCK_ID * LINES + slot);
    EACH(y, N) z[y] = pair(LOAD_PIXEL(y, lane), LOAD_PIXEL(y, lane + HALF));
    EACH(y, N) planes[slot][y * PITCH + lane] = z[y].re, planes[slot][y * PITCH + lane + HALF] = z[y].im;
  }
  BARRIER();
  if (place < HALF && place < span_h && plane < plane_count) {
    EACH(j, N) z[j] = pair(planes[own][place * PITCH + j], planes[own][(place + HALF) * PITCH + j]);
    FOURIER(N, z);
    EACH(j, KEPT) {
      const Complex a = first_row(z[j], z[(N - j) % N]), b = second_row(z[j], z[(N - j) % N]);
      SET_POINT(place, j, a), SET_POINT(place + HALF, j, b);
    }
  }
  BARRIER();
  if (plane < plane_count) {
    EACH(j, N) z[j] = j < span_h ? POINT_AT(j, place) : pair(0, 0);
    FOURIER(N, z);
    EACH(j, N)
      if (!IS_MIRROR(j)) STORE_POINT(0, POINT_LINE(j), z[j]);
  }
#endif
}
