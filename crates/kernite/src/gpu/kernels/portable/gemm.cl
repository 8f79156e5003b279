// The implicit product on plain multiply-adds. Each thread keeps OWN_M x OWN_N sums, in blocks of 4 x 4, and fetches
// the next tile into registers while it works through this one.

#define THREADS_M (TILE_M / OWN_M)
#define THREADS_N (TILE_N / OWN_N)
// A warp's lanes form a patch, longer on the side that the output is contiguous along.
#define LANES_N MIN(THREADS_N, OUT_ALONG_ROWS ? 4 : 8)
#define LANES_M (32 / LANES_N)
#define A_PITCH (TILE_M + 4)
#define B_PITCH (TILE_N + 4)

typedef struct ALIGNED(16) {
  real lane[4];
} Quad;
#define QUADS(reals) ((IN_SHARED Quad*)(reals))

#define FETCH_OPERAND(X, p, held) \
  EACH(copy, COPIES(X)) \
    if (HAS_COPY(X, copy)) { \
      LOCATE_##X(copy); \
      EACH(i, X##_VECTOR) held[copy].lane[i] = 0; \
      if (exists) LOAD_RAW(p, offset, held[copy]); \
    }

#define PLACE(X, copy) (DEPTH_OF(X, copy) * X##_PITCH + INDEX_OF(X, copy))
#define STASH_OPERAND(X, p, held, tile) \
  EACH(copy, COPIES(X)) \
    if (HAS_COPY(X, copy)) { \
      IN_SHARED real* to = (tile) + (PLACE(X, copy) - PLACE(X, 0)); \
      if (X##_VECTOR == 4 && !X##_ALONG_DEPTH) { \
        Quad quad; \
        EACH(i, X##_VECTOR) quad.lane[i] = DECODE(p, held[copy].lane[i]); \
        *QUADS(to) = quad; \
      } else { \
        EACH(i, X##_VECTOR) to[i * (X##_ALONG_DEPTH ? X##_PITCH : 1)] = DECODE(p, held[copy].lane[i]); \
      } \
    }

#define FETCH() \
  { \
    FETCH_OPERAND(A, a, a_held); \
    FETCH_OPERAND(B, b, b_held); \
  }
#define STASH(buffer) \
  { \
    STASH_OPERAND(A, a, a_held, a_tiles[buffer] + a_place); \
    STASH_OPERAND(B, b, b_held, b_tiles[buffer] + b_place); \
  }

// One depth's factors are read while the depth before it is multiplied.
#define READ(buffer, k) \
  { \
    EACH(m, OWN_M / 4) left[(k) % 2][m] = QUADS(a_tiles[buffer])[(k) * (A_PITCH / 4) + m * THREADS_M + quad_m]; \
    EACH(n, OWN_N / 4) right[(k) % 2][n] = QUADS(b_tiles[buffer])[(k) * (B_PITCH / 4) + n * THREADS_N + quad_n]; \
  }
// In a zigzag, so that each product keeps a factor of the one before, which saves reading that register again.
#define MULTIPLY(k) \
  EACH(q, OWN_N / 4) \
    EACH(i, OWN_M) \
      EACH(j, 4) { \
        const int m = q % 2 ? OWN_M - 1 - i : i, n = 4 * q + (i % 2 ? 3 - j : j); \
        sums[m][n] += left[(k) % 2][m / 4].lane[m % 4] * right[(k) % 2][n / 4].lane[n % 4]; \
      }

STATIC_ASSERT(THREADS == THREADS_M * THREADS_N && THREADS % 32 == 0, "whole warps cover the tile");
STATIC_ASSERT(OWN_M % 4 == 0 && OWN_N % 4 == 0 && OUT_VECTOR <= 4, "sums are kept in blocks of 4 x 4");

KERNEL {
  // Declared as reals, or Oclgrind would take an index into them for one into a quad's lanes.
  SHARED ALIGNED(16) real a_tiles[2][TILE_K * A_PITCH], b_tiles[2][TILE_K * B_PITCH];
  BEGIN_CONTRACTION;
  const int lane = THREAD_ID % 32, warp = THREAD_ID / 32;
  int quad_m = warp / (THREADS_N / LANES_N) * LANES_M + lane / LANES_N;
  int quad_n = warp % (THREADS_N / LANES_N) * LANES_N + lane % LANES_N;

  int a_place = PLACE(A, 0), b_place = PLACE(B, 0);
  SETTLE_NUMBER(a_place);
  SETTLE_NUMBER(b_place);
  // A thread that fetches more than this has no registers to spare.
#if TILE_K * (TILE_M + TILE_N) <= 16 * THREADS
  SETTLE_NUMBER(quad_m);
  SETTLE_NUMBER(quad_n);
#endif

  real sums[OWN_M][OWN_N] = {{0}};
  RAW_VECTOR(a, A_VECTOR) a_held[COPIES(A)];
  RAW_VECTOR(b, B_VECTOR) b_held[COPIES(B)];
  Quad left[2][OWN_M / 4], right[2][OWN_N / 4];
  EACH(step, 2) {
    BEGIN_STEP(step);
    FETCH();
    if (step == 0) STASH(0);
  }
  BARRIER();
  READ(0, 0);
  for (index_t step = 0; step < steps; ++step) {
    const int buffer = step & 1;
    BEGIN_STEP(step + 2);
    DEPTH_FOR(int k = 0; k < TILE_K - 1; ++k) {
      READ(buffer, k + 1);
      MULTIPLY(k);
    }
    STASH(buffer ^ 1);
    // Before the barrier, or the compiler would put these loads off until just before their use.
    FETCH();
    BARRIER();
    READ(buffer ^ 1, 0);
    MULTIPLY(TILE_K - 1);
  }

  const Output output = OUTPUT_OF(group, split);
  UNROLLED_FOR(int m = 0; m < OWN_M; m += OUT_ALONG_ROWS ? OUT_VECTOR : 1) {
    const Row row = row_numbered(&output, first_row + (m / 4 * THREADS_M + quad_m) * 4 + m % 4);
    UNROLLED_FOR(int n = 0; n < OWN_N; n += OUT_ALONG_ROWS ? 1 : OUT_VECTOR) {
      real values[OUT_VECTOR];
      EACH(i, OUT_VECTOR) values[i] = OUT_ALONG_ROWS ? sums[m + i][n] : sums[m][n + i];
      store_sums(&output, row, first_column + (n / 4 * THREADS_N + quad_n) * 4 + n % 4, values);
    }
  }
}
