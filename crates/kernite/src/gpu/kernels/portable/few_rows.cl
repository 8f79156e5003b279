// A few rows by a wide matrix on plain multiply-adds. A block's threads stand ACROSS over the wide matrix's lines and
// ALONG over the depth, with neighbours on its contiguous side. Each has ROUNDS x LINES vectors on their way at a time.

#define ALONG (THREADS / ACROSS)
#define DEEP (ALONG_DEPTH ? VECTOR : 1)
#define BROAD (ALONG_DEPTH ? 1 : VECTOR)
#define PLACE(line) (((line) * ACROSS + across) * BROAD)
// A thread takes runs of neighbouring depths, which are whole vectors of both matrices.
#define RUN MAX(DEEP, THIN_VECTOR)
#define DEPTH_OF(round) (((round) * DEEP / RUN * ALONG + along) * RUN + (round) * DEEP % RUN)
// The threads of a warp that have the same lines, whose sums meet in registers.
#define IN_WARP (!IS_CUDA ? 1 : ALONG_DEPTH ? MIN(ALONG, 32) : MAX(32 / ACROSS, 1))
STATIC_ASSERT(TILE == ACROSS * LINES * BROAD && THREADS % ACROSS == 0 && ALONG % IN_WARP == 0,
              "threads cover the tile");
STATIC_ASSERT(ROWS % ROWS_AT_ONCE == 0 && ROUNDS * DEEP % RUN == 0, "no piece is ragged");

KERNEL {
  SHARED real shares[ALONG / IN_WARP][ROWS_AT_ONCE * TILE];
  const int across = ALONG_DEPTH ? THREAD_ID / ALONG : THREAD_ID % ACROSS;
  const int along = ALONG_DEPTH ? THREAD_ID % ALONG : THREAD_ID / ACROSS;
  BEGIN_FEW_ROWS;
  index_t wide_at[LINES];
  EACH(l, LINES) wide_at[l] = WIDE_AT(PLACE(l), BROAD);

  real sums[ROWS][LINES][BROAD];
  EACH(r, ROWS)
    EACH(l, LINES)
      EACH(i, BROAD) sums[r][l][i] = 0;
  ROLLED_FOR(index_t first = split * split_depth; first < end; first += ROUNDS * ALONG * DEEP) {
    RAW_VECTOR(wide, VECTOR) fetched[ROUNDS][LINES];
    EACH(round, ROUNDS) {
      const index_t k = first + DEPTH_OF(round);
      EACH(l, LINES) FETCH_WIDE(wide_at[l] + k * wide_depth_step, k < end, fetched[round][l]);
    }
    ISSUE_LOADS();
    UNROLLED_FOR(int round = 0; round < ROUNDS; round += RUN / DEEP) {
      const index_t k = first + DEPTH_OF(round);
      EACH(r, ROWS) {
        real factors[RUN];
        UNROLLED_FOR(int i = 0; i < RUN; i += THIN_VECTOR)
          LOAD_OR_ZERO(thin, THIN_AT(r) + (k + i) * thin_depth_step, k < end, THIN_VECTOR, factors + i);
        EACH(i, RUN)
          EACH(l, LINES)
            EACH(j, BROAD) sums[r][l][j] += factors[i] * DECODE(wide, fetched[round + i / DEEP][l].lane[i % DEEP + j]);
      }
    }
  }

  EACH(batch, ROWS / ROWS_AT_ONCE) {
    if (batch > 0) BARRIER();
    EACH(r, ROWS_AT_ONCE)
      EACH(l, LINES)
        EACH(i, BROAD) {
          real sum = sums[batch * ROWS_AT_ONCE + r][l][i];
#if IS_CUDA
          UNROLLED_FOR(int apart = 1; apart < IN_WARP; apart *= 2)
            sum += __shfl_xor_sync(~0u, sum, ALONG_DEPTH ? apart : apart * ACROSS);
#endif
          if (along % IN_WARP == 0) shares[along / IN_WARP][r * TILE + PLACE(l) + i] = sum;
        }
    BARRIER();
    STORE_SHARES(shares, ALONG / IN_WARP, batch * ROWS_AT_ONCE, ROWS_AT_ONCE);
  }
}
