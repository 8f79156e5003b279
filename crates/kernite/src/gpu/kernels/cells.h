// Gives each thread a vector of channels at one cell of an image, in the order that suits the layout.

// Declares the image `n`, the first channel `c`, and `cell_d`, `cell_h` and `cell_w`. Spare threads return.
#define LOCATE_CELL \
  index_t n = GLOBAL_ID; \
  if (n >= cell_count) return; \
  index_t c = take_digit(&n, inner_vectors); \
  const index_t cell_w = take_digit(&n, cell_columns), cell_h = take_digit(&n, cell_rows); \
  const index_t cell_d = take_digit(&n, cell_slices); \
  c = (c + take_digit(&n, outer_vectors)) * LANES

// The offset in `p` of the thread's channels at pixel 0.
#define PLANE(p) (n * p##_n + c * p##_c)
#define PIXEL(p, slice, row, column) (PLANE(p) + (slice) * p##_d + (row) * p##_h + (column) * p##_w)
