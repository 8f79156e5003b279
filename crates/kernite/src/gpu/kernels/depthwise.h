// What the depthwise kernels share. A thread takes a tile of TILE_H x TILE_W pixels of LANES channels.

// The data gradient is TRANSPOSED. Its tiles are multiples of the stride, and PHASE is `pad % stride`.
#define EXTENT(A) ((WINDOW_##A - 1) * DILATION_##A + 1)
#if TRANSPOSED
#define BEFORE(A) (MAX(EXTENT(A) - 1 - PHASE_##A, 0) / STRIDE_##A)
#define INPUTS(A) (BEFORE(A) + (TILE_##A - 1 + PHASE_##A) / STRIDE_##A + 1)
#define FIRST_INPUT(A, cell, pad) ((cell) * (TILE_##A / STRIDE_##A) + (pad) / STRIDE_##A - BEFORE(A))
#define DISTANCE(A, i, o) ((o) + PHASE_##A - ((i) - BEFORE(A)) * STRIDE_##A)
#else
#define INPUTS(A) ((TILE_##A - 1) * STRIDE_##A + EXTENT(A))
#define FIRST_INPUT(A, cell, pad) ((cell) * (TILE_##A * STRIDE_##A) - (pad))
#define DISTANCE(A, i, o) ((i) - (o) * STRIDE_##A)
#endif

// Whether the tile's input `i` and output `o` meet along axis A, and at which tap.
#define MEET(A, i, o) (WITHIN(DISTANCE(A, i, o), EXTENT(A)) && DISTANCE(A, i, o) % DILATION_##A == 0)
#define TAP(A, i, o) (DISTANCE(A, i, o) / DILATION_##A)

#define line_t in_t
#define INPUT_LINE(image, channel, row, column) \
  (in + ((image) * in_n + (channel) * in_c + (row) * in_h + (column) * in_w))

// Loads the tile's inputs a row at a time, and runs `product` with every input, output and tap that meet.
#define EACH_PRODUCT(image, channel, cell_h, cell_w, product) \
  { \
    const index_t top = FIRST_INPUT(H, cell_h, pad_h), left = FIRST_INPUT(W, cell_w, pad_w); \
    EACH(i, INPUTS(H)) { \
      GLOBAL const line_t* line = INPUT_LINE(image, channel, top + i, left); \
      real inputs[INPUTS(W)][LANES]; \
      EACH(j, INPUTS(W)) \
        LOAD_OR_ZERO(line, j * in_w, INSIDE(top + i, in_rows) & INSIDE(left + j, in_columns), LANES, inputs[j]); \
      EACH(row, TILE_H) \
        if (MEET(H, i, row)) EACH_IN_ROW(TAP(H, i, row), product); \
    } \
  }

#define EACH_IN_ROW(tap_row, product) \
  EACH(j, INPUTS(W)) \
    EACH(column, TILE_W) \
      if (MEET(W, j, column)) \
        EACH(l, LANES) { \
          const int r = tap_row, s = TAP(W, j, column); \
          const real input = inputs[j][l]; \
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
