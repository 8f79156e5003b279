// The implicit product on mma.sync, fed by a ring of cp.async copies. A warp keeps WARP_M x WARP_N sums.
// Tiles lie in shared memory as they do in global memory, with each line's pieces permuted to spread them over the
// banks.

// f64 takes the shallowest product, whose small fragments leave registers for more sums.
constexpr int BYTES = sizeof(a_t), MMA_K = 32 / BYTES, QUARTERS = BYTES == 8 ? 2 : 4;
#define TILE_SIZE(X) (X##_EXTENT * TILE_K)
constexpr int STAGE_SIZE = TILE_SIZE(A) + TILE_SIZE(B);

template <bool ALONG_DEPTH, int EXTENT> struct Layout {
  static constexpr bool IS_ALONG_DEPTH = ALONG_DEPTH, HAS_MATRIX_LOADS = BYTES == 2 || (BYTES == 4 && ALONG_DEPTH);
  static constexpr u32 LENGTH = ALONG_DEPTH ? TILE_K : EXTENT, PIECE = (HAS_MATRIX_LOADS ? 16 : 32) / BYTES,
                       SPAN = MIN(LENGTH, 128 / BYTES);

  // An element's offset, from a lane's own line and place and from constants that share no bits with them. Kept
  // apart, the constants end up in the instructions.
  static DEVICE u32 at(u32 line, u32 place, u32 more_lines = 0, u32 more_places = 0) {
    auto twist = [](u32 line) { return line / (128 / BYTES / SPAN) % (SPAN / PIECE) * PIECE; };
    const u32 constant = more_places ^ twist(more_lines);
    return ((line * LENGTH + (place ^ twist(line))) ^ constant % SPAN) + more_lines * LENGTH + constant / SPAN * SPAN;
  }
};
typedef Layout<A_ALONG_DEPTH, TILE_M> A_Layout;
typedef Layout<B_ALONG_DEPTH, TILE_N> B_Layout;

#if REAL_IS_F64
typedef f64 Word;
#else
typedef u32 Word;
#endif

template <int VECTOR> DEVICE void copy_or_zero(a_t* to, const a_t* from, bool exists) {
  constexpr int SIZE = VECTOR * BYTES;
  if constexpr (SIZE == 2) *to = exists ? *from : 0;
  else if constexpr (SIZE == 16) start_copy(shared_address(to), from, exists ? 16 : 0);
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(SIZE),
                 "r"(exists ? SIZE : 0));
}

// 16 indices by MMA_K depths, as four quarters or in f64 two halves: one fragment of A, or two of B.
template <bool IS_B, class L>
DEVICE void load_quarters(Word* words, const a_t* tile, int warp_index, int index, int depth) {
  constexpr bool ALONG_DEPTH = L::IS_ALONG_DEPTH;
  const u32 lane = THREAD_ID % 32;
  auto index_of = [](u32 quarter) { return 8 * (IS_B && QUARTERS == 4 ? quarter / 2 : quarter % 2); };
  auto depth_of = [](u32 quarter) { return MMA_K / 2 * (IS_B && QUARTERS == 4 ? quarter % 2 : quarter / 2); };
  auto element = [&](u32 i, u32 k, u32 more_i, u32 more_k) {
    return tile + (ALONG_DEPTH ? L::at(i, k, more_i, more_k) : L::at(k, i, more_k, more_i));
  };
  if constexpr (L::HAS_MATRIX_LOADS) {
    const u32 i = warp_index + index_of(lane / 8) + (ALONG_DEPTH ? lane % 8 : 0),
              k = depth_of(lane / 8) + (ALONG_DEPTH ? 0 : lane % 8);
    const u32 line = shared_address(element(i, k, index, depth));
    u32 q[4];
    load_matrices<!ALONG_DEPTH>(q, line);
    EACH(i, 4) words[i] = q[i];
  } else {
    EACH(i, QUARTERS)
      words[i] = *(const Word*)element(warp_index + lane / 4, lane % 4, index + index_of(i), depth + depth_of(i));
  }
  // The tensor core cuts f32 to TF32. Half a step more, on average, removes the bias at a third of a rounding's cost.
  if constexpr (BYTES == 4)
    EACH(i, 4) words[i] = bits_of_float(float_from_bits(words[i]) * 1.000345f);
}

#if REAL_IS_F64
DEVICE void multiply_add(f64* c, const f64* a, const f64* b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned." MMA_FORM " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#else
  EACH(i, 2)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[2 * i]), "+d"(c[2 * i + 1])
        : "d"(a[i]), "d"(b[0]));
#endif
}
#endif

// Copies are located several at a time, since no read of shared memory can move past one.
#define COPY_OPERAND(X, p, tile) \
  UNROLLED_FOR(int first = 0; first < COPIES(X); first += 8) { \
    index_t offsets[8]; \
    bool exist[8]; \
    UNROLLED_FOR(int copy = first; copy < MIN(first + 8, COPIES(X)); ++copy) \
      if (HAS_COPY(X, copy)) { \
        LOCATE_##X(copy); \
        offsets[copy - first] = offset, exist[copy - first] = exists; \
      } \
    UNROLLED_FOR(int copy = first; copy < MIN(first + 8, COPIES(X)); ++copy) \
      if (HAS_COPY(X, copy)) \
        copy_or_zero<X##_VECTOR>(tile + X##_Layout::at(ACROSS(X, 0), ALONG(X, 0), copy * THREADS / LINE(X), \
                                                       copy * THREADS % LINE(X) * X##_VECTOR), \
                                 p + offsets[copy - first], exist[copy - first]); \
  }

STATIC_ASSERT(THREADS * WARP_M * WARP_N == 32 * TILE_M * TILE_N, "warps cover the tile");
STATIC_ASSERT(WARP_M % 16 == 0 && WARP_N % 16 == 0, "fragments are loaded 16 indices at a time");
STATIC_ASSERT(TILE_K % (2 * MMA_K) == 0 && STAGES >= 3, "one slice is loaded during another's product");

KERNEL {
  extern __shared__ ALIGNED(128) a_t ring[];
  constexpr int SLICES = TILE_K / MMA_K;
  BEGIN_CONTRACTION;
  const int warp = THREAD_ID / 32, warp_row = warp / (TILE_N / WARP_N) * WARP_M,
            warp_column = warp % (TILE_N / WARP_N) * WARP_N;

  // Steps past the end copy zeros, which keeps branches out of the main loop.
  ROLLED_FOR(int step = 0; step < STAGES - 1; ++step) {
    BEGIN_STEP(step);
    COPY_OPERAND(A, a, ring + step * STAGE_SIZE)
    COPY_OPERAND(B, b, ring + step * STAGE_SIZE + TILE_SIZE(A))
    commit_copies();
    if (step == STAGES - 2) await_copies<STAGES - 2>();
    BARRIER();
  }

  real sums[WARP_M / 16][WARP_N / 2] = {};
  Word left[2][WARP_M / 16][QUARTERS], right[2][WARP_N / 16][QUARTERS];
  int stage = 0, free_stage = (STAGES - 1) * STAGE_SIZE;
  auto load_slice = [&](int slice) {
    EACH(n, WARP_N / 16)
      load_quarters<true, B_Layout>(right[slice % 2][n], ring + stage + TILE_SIZE(A), warp_column, 16 * n,
                                    slice * MMA_K);
    EACH(m, WARP_M / 16)
      load_quarters<false, A_Layout>(left[slice % 2][m], ring + stage, warp_row, 16 * m, slice * MMA_K);
  };
  load_slice(0);
  ROLLED_FOR(index_t step = 0; step < steps; ++step) {
    BEGIN_STEP(step + STAGES - 1);
    EACH(slice, SLICES) {
      if (slice == SLICES - 1) {
        commit_copies();
        await_copies<STAGES - 2>();
        BARRIER();
        free_stage = stage;
        stage = stage == (STAGES - 1) * STAGE_SIZE ? 0 : stage + STAGE_SIZE;
      }
      load_slice((slice + 1) % SLICES);
      if (slice == 0) COPY_OPERAND(A, a, ring + free_stage)
      if (slice == SLICES / 2 - 1) COPY_OPERAND(B, b, ring + free_stage + TILE_SIZE(A))
      EACH(m, WARP_M / 16)
        EACH(n, WARP_N / 8)
          multiply_add(sums[m] + 4 * n, left[slice % 2][m], right[slice % 2][n / 2] + n % 2 * QUARTERS / 2);
    }
  }
  await_copies<0>();

  const Output output = OUTPUT_OF(group, split);
  EACH(m, WARP_M / 16) {
    const index_t row = first_row + warp_row + 16 * m + THREAD_ID % 32 / 4;
    const Row own[2] = {row_numbered(&output, row), row_numbered(&output, row + 8)};
    store_fragments<WARP_N>(output, own, first_column + warp_column, columns, sums[m]);
  }
}
