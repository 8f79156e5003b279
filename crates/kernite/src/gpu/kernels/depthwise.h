// What the depthwise and the grouped kernels share. A thread takes a tile of TILE_H x TILE_W pixels of LANES channels.

// The data gradient is TRANSPOSED. Its tiles are multiples of the stride, and PHASE is `pad % stride`.
#define EXTENT(A) ((WINDOW_##A - 1) * DILATION_##A + 1)
#if TRANSPOSED
#define BEFORE(A) (MAX(EXTENT(A) - 1 - PHASE_##A, 0) / STRIDE_##A)
#define INPUTS(A) (BEFORE(A) + (TILE_##A - 1 + PHASE_##A) / STRIDE_##A + 1)
#define FIRST_INPUT(A, cell, pad) ((cell) * (TILE_##A / STRIDE_##A) + (pad) / STRIDE_##A - BEFORE(A))
#define DISTANCE(A, i, o) ((o) + PHASE_##A - ((i) - BEFORE(A)) * STRIDE_##A)
#define SHIFTED(A, o, tap) ((o) + PHASE_##A + BEFORE(A) * STRIDE_##A - (tap) * DILATION_##A)
#define INPUT_AT(A, o, tap) (SHIFTED(A, o, tap) % STRIDE_##A == 0 ? SHIFTED(A, o, tap) / STRIDE_##A : -1)
#else
#define INPUTS(A) ((TILE_##A - 1) * STRIDE_##A + EXTENT(A))
#define FIRST_INPUT(A, cell, pad) ((cell) * (TILE_##A * STRIDE_##A) - (pad))
#define DISTANCE(A, i, o) ((i) - (o) * STRIDE_##A)
#define INPUT_AT(A, o, tap) ((o) * STRIDE_##A + (tap) * DILATION_##A)
#endif

// Whether the tile's input `i` and output `o` meet along axis A, and at which tap.
#define MEET(A, i, o) (WITHIN(DISTANCE(A, i, o), EXTENT(A)) && DISTANCE(A, i, o) % DILATION_##A == 0)
#define TAP(A, i, o) (DISTANCE(A, i, o) / DILATION_##A)

#define line_t in_t
#define INPUT_LINE(image, channel, row, column) \
  (in + ((image) * in_n + (channel) * in_c + (row) * in_h + (column) * in_w))

// Loads the tile's inputs a row at a time, and runs `product` with every input, output and tap that meet.
#define EACH_PRODUCT_OF(load, product) \
  EACH(i, INPUTS(H)) { \
    real inputs[INPUTS(W)][LANES]; \
    EACH(j, INPUTS(W)) load(i, j, inputs[j]); \
    EACH(row, TILE_H) \
      if (MEET(H, i, row)) EACH_IN_ROW(TAP(H, i, row), product); \
  }

#define LOCATE_CORNER(plane, cell_h, cell_w) \
  const index_t top = FIRST_INPUT(H, cell_h, pad_h), left = FIRST_INPUT(W, cell_w, pad_w); \
  const index_t corner = (plane) + top * in_h + left * in_w

#define LOAD_INPUT(i, j, lanes, values) \
  do { \
    GLOBAL const line_t* line = in + (corner + (i) * in_h); \
    LOAD_OR_ZERO(line, (j) * in_w, INSIDE(top + (i), in_rows) & INSIDE(left + (j), in_columns), lanes, values); \
  } while (0)

#define LOAD_LANES(i, j, values) LOAD_INPUT(i, j, LANES, values)
#define EACH_PRODUCT(image, channel, cell_h, cell_w, product) \
  { \
    LOCATE_CORNER((image) * in_n + (channel) * in_c, cell_h, cell_w); \
    EACH_PRODUCT_OF(LOAD_LANES, product) \
  }

// Declares all `inputs` of a tile in one channel.
#define LOAD_WHOLE_TILE(plane, cell_h, cell_w, inputs) \
  LOCATE_CORNER(plane, cell_h, cell_w); \
  real inputs[INPUTS(H)][INPUTS(W)]; \
  EACH(i, INPUTS(H)) \
    EACH(j, INPUTS(W)) LOAD_INPUT(i, j, 1, inputs[i] + j)

// Runs `product` with each output of the tile that has an input at this tap.
#define EACH_AT_TAP(r, s, inputs, product) \
  EACH(row, TILE_H) \
    EACH(column, TILE_W) \
      if (INPUT_AT(H, row, r) >= 0 && INPUT_AT(W, column, s) >= 0) { \
        const real input = inputs[MAX(INPUT_AT(H, row, r), 0)][MAX(INPUT_AT(W, column, s), 0)]; \
        product; \
      }

#define EACH_IN_ROW(tap_row, product) \
  EACH(s, WINDOW_W) \
    EACH(column, TILE_W) \
      if (INPUT_AT(W, column, s) >= 0) \
        EACH(l, LANES) { \
          const int r = tap_row; \
          const real input = inputs[MAX(INPUT_AT(W, column, s), 0)][l]; \
          product; \
        }

// The unrolled products of a large window overflow the instruction cache. A tile that ROLLS is a strip of `strip_rows`
// rows at stride 1, which a loop goes down. In each turn input row `i` meets output rows `i - row` of the strip, for
// every `row` of the window, while the next input row is on its way.
#define BEGIN_STRIP(image, channel, cell_h, cell_w, rows) \
  const index_t first_row = (cell_h) * strip_rows, height = MIN(strip_rows, (rows) - first_row); \
  const index_t top = first_row + FIRST_INPUT(H, 0, pad_h), left = FIRST_INPUT(W, cell_w, pad_w); \
  GLOBAL const line_t* line = INPUT_LINE(image, channel, top, left); \
  RAW_VECTOR(line, LANES) coming[INPUTS(W)]; \
  FETCH_ROW(0)

#define FETCH_ROW(i) \
  EACH(j, INPUTS(W)) FETCH_OR_ZERO(line, j* in_w, INSIDE(top + (i), in_rows) & INSIDE(left + j, in_columns), coming[j])

#define TAKE_ROW(i) \
  real inputs[INPUTS(W)][LANES]; \
  EACH(j, INPUTS(W)) \
    EACH(l, LANES) inputs[j][l] = DECODE(line, coming[j].lane[l]); \
  line += in_h; \
  FETCH_ROW((i) + 1)
