// Winograd's F(2x2, 3x3) in one kernel. A block takes a 32 x 32 product at each of the 16 points: it transforms
// DEPTH slices of both operands into shared memory, multiplies with 8 x 8 sums in each thread, and transforms back.
//
// Rows are tiles, columns are output channels and the depth is input channels. For the FILTER_GRADIENT, rows are
// input channels and the depth is tiles, which are split among blocks.

#define SIDE 32
#define PITCH (SIDE + 4)
#define SLICE(operand, point, k) ((((operand) * 16 + (point)) * DEPTH + (k)) * PITCH)

typedef struct ALIGNED(16) {
  real lane[4];
} Quad;

STATIC_ASSERT(THREADS == 16 * SIDE * SIDE / 64 && DEPTH * SIDE <= THREADS, "each thread has 8 x 8 sums of one point");

KERNEL {
  SHARED ALIGNED(16) real reals[2 * 16 * DEPTH * PITCH];
  IN_SHARED Quad* quads = (IN_SHARED Quad*)reals;
  index_t split = BLOCK_ID;
  const index_t first_column = take_digit(&split, column_blocks) * SIDE,
                first_row = take_digit(&split, row_blocks) * SIDE;
  const index_t group = take_digit(&split, groups);
  const int point = THREAD_ID / 16, quad_m = THREAD_ID / 4 % 4, quad_n = THREAD_ID % 4;
  // Loading threads follow the order of memory.
  const int left_k = left_runs_deep ? THREAD_ID % DEPTH : THREAD_ID / SIDE;
  const int left_m = left_runs_deep ? THREAD_ID / DEPTH : THREAD_ID % SIDE;
  const int right_k = right_runs_deep ? THREAD_ID % DEPTH : THREAD_ID / SIDE;
  const int right_n = right_runs_deep ? THREAD_ID / DEPTH : THREAD_ID % SIDE;
  // Columns are dealt to the threads in turn, so that each round of the output is 8 neighbouring ones.
  const int right_place = right_n / 16 * 16 + right_n % 4 * 4 + right_n / 4 % 4;

  real sums[8][8];
  EACH(m, 8)
    EACH(n, 8) sums[m][n] = 0;
  ROLLED_FOR(index_t first = split * split_depth; first < MIN((split + 1) * split_depth, depth); first += DEPTH) {
    if (THREAD_ID < DEPTH * SIDE) {
      const index_t column = first_column + right_n;
#if FILTER_GRADIENT
      LOCATE_TILE(first + right_k);
      ANALYSE(OTHER, other, group, column, column < other_channels, top, left, rights);
#else
      real rights[4][4];
      const index_t at = (group * depth + first + right_k) * out_channels + column;
      EACH(p, 16)
        rights[p / 4][p % 4] = first + right_k < depth && column < out_channels ? other[p * point_size + at] : 0;
#endif
      {
        const index_t channel = FILTER_GRADIENT ? first_row + left_m : first + left_k;
        LOCATE_TILE(FILTER_GRADIENT ? first + left_k : first_row + left_m);
        ANALYSE(FORTH, in, group, channel, channel < in_channels, top - pad_h, left - pad_w, lefts);
        EACH(p, 16) reals[SLICE(0, p, left_k) + left_m] = lefts[p / 4][p % 4];
      }
      EACH(p, 16) reals[SLICE(1, p, right_k) + right_place] = rights[p / 4][p % 4];
    }
    BARRIER();
    DEPTH_FOR(int k = 0; k < DEPTH; ++k) {
      Quad lefts[2], rights[2];
      EACH(side, 2) {
        lefts[side] = quads[SLICE(0, point, k) / 4 + side * 4 + quad_m];
        rights[side] = quads[SLICE(1, point, k) / 4 + side * 4 + quad_n];
      }
      EACH(m, 8)
        EACH(n, 8) sums[m][n] += lefts[m / 4].lane[m % 4] * rights[n / 4].lane[n % 4];
    }
    BARRIER();
  }

  const int own_m = columns_are_inner ? THREAD_ID / 8 : THREAD_ID % SIDE;
  const int own_n = columns_are_inner ? THREAD_ID % 8 : THREAD_ID / SIDE;
  EACH(turn, 4) {
    EACH(n, 2)
      EACH(side, 2) {
        Quad quad;
        EACH(m, 4) quad.lane[m] = sums[side * 4 + m][turn * 2 + n];
        quads[(point * 8 + n * 4 + quad_n) * PITCH / 4 + side * 4 + quad_m] = quad;
      }
    BARRIER();
    real points[4][4];
    EACH(p, 16) points[p / 4][p % 4] = reals[(p * 8 + own_n) * PITCH + own_m];
    const index_t row = first_row + own_m, column = first_column + turn * 8 + own_n;
#if FILTER_GRADIENT
    if (row < out_channels && column < out_images) SYNTHESISE(points, split * groups.value + group, column, row, 0, 0);
#else
    LOCATE_TILE(row);
    if (image < out_images && column < out_channels) SYNTHESISE(points, group, image, column, top, left);
#endif
    BARRIER();
  }
}
