// The implicit product on mma.sync, fed by a ring of cp.async copies. A warp keeps WARP_M x WARP_N sums.
// Tiles lie in shared memory as they do in global memory, with each line's pieces permuted to spread them over the
// banks.

constexpr int BYTES = sizeof(a_t), MMA_K = 32 / BYTES, QUARTERS = BYTES == 8 ? 2 : 4;
#define TILE_BYTES(X) (X##_EXTENT * TILE_K * BYTES)
constexpr int STAGE_BYTES = TILE_BYTES(A) + TILE_BYTES(B);

template <bool ALONG_DEPTH, int EXTENT> struct Layout {
  static constexpr bool IS_ALONG_DEPTH = ALONG_DEPTH, HAS_MATRIX_LOADS = BYTES == 2 || (BYTES == 4 && ALONG_DEPTH);
  static constexpr u32 LENGTH = ALONG_DEPTH ? TILE_K : EXTENT, PIECE = (HAS_MATRIX_LOADS ? 16 : 32) / BYTES,
                       SPAN = MIN(LENGTH, 128 / BYTES);

  static DEVICE u32 twist(u32 line) { return line / (128 / BYTES / SPAN) % (SPAN / PIECE) * PIECE; }

  // An element's offset in bytes.
  static DEVICE u32 at(u32 line, u32 place) {
    u32 offset = (line * LENGTH + (place ^ twist(line))) * BYTES;
    asm("" : "+r"(offset));
    return offset;
  }

  // The address so much further on, by constants that share no bits with the line and the place of `address`. Kept
  // apart like this, they end up in the instructions.
  static DEVICE u32 moved(u32 address, u32 lines, u32 places) {
    const u32 twisted = places ^ twist(lines);
    return (address ^ twisted % SPAN * BYTES) + (lines * LENGTH + twisted / SPAN * SPAN) * BYTES;
  }
};
typedef Layout<A_ALONG_DEPTH, TILE_M> A_Layout;
typedef Layout<B_ALONG_DEPTH, TILE_N> B_Layout;

#if REAL_IS_F64
typedef f64 Word;
#else
typedef u32 Word;
#endif

template <int VECTOR> DEVICE void copy_or_zero(u32 to, const a_t* from, bool exists) {
  constexpr int SIZE = VECTOR * BYTES;
  if constexpr (SIZE == 2) asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"((u16)(exists ? *from : 0)));
  else if constexpr (SIZE == 16) start_copy(to, from, exists ? 16 : 0);
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(SIZE),
                 "r"(exists ? SIZE : 0));
}

DEVICE void load_word(u32& word, u32 from) { asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from)); }
DEVICE void load_word(double& word, u32 from) { asm volatile("ld.shared.f64 %0, [%1];" : "=d"(word) : "r"(from)); }

// A fragment is 16 indices by MMA_K depths, as four quarters or two halves: one of A's, or two of B's.
template <bool IS_B, class L> struct Fragments {
  static DEVICE u32 index_of(u32 quarter) { return 8 * (IS_B && QUARTERS == 4 ? quarter / 2 : quarter % 2); }
  static DEVICE u32 depth_of(u32 quarter) { return MMA_K / 2 * (IS_B && QUARTERS == 4 ? quarter % 2 : quarter / 2); }

  // This lane's offset in a tile, for a warp whose indices start at `first`.
  static DEVICE u32 own_offset(u32 first) {
    const u32 lane = THREAD_ID % 32;
    u32 i = first + lane / 4, k = lane % 4;
    if (L::HAS_MATRIX_LOADS) {
      i = first + index_of(lane / 8), k = depth_of(lane / 8);
      (L::IS_ALONG_DEPTH ? i : k) += lane % 8;
    }
    return L::IS_ALONG_DEPTH ? L::at(i, k) : L::at(k, i);
  }

  static DEVICE void load(Word* words, u32 own, int index, int depth) {
    auto moved = [&](u32 i, u32 k) { return L::IS_ALONG_DEPTH ? L::moved(own, i, k) : L::moved(own, k, i); };
    if constexpr (L::HAS_MATRIX_LOADS) load_matrices<!L::IS_ALONG_DEPTH>((u32*)words, moved(index, depth));
    else
      EACH(i, QUARTERS) load_word(words[i], moved(index + index_of(i), depth + depth_of(i)));
    if constexpr (BYTES == 4) unbias_tf32((u32*)words);
  }
};
typedef Fragments<false, A_Layout> A_Fragments;
typedef Fragments<true, B_Layout> B_Fragments;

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
#define COPY_OPERAND(X, p, own) \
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
        copy_or_zero<X##_VECTOR>( \
            X##_Layout::moved(own, copy * THREADS / LINE(X), copy * THREADS % LINE(X) * X##_VECTOR), \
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

  // Where this thread copies to and reads from, in the first stage.
  const u32 a_tile = shared_address(ring), b_tile = a_tile + TILE_BYTES(A);
  const u32 a_to = a_tile + A_Layout::at(ACROSS(A, 0), ALONG(A, 0)),
            a_from = a_tile + A_Fragments::own_offset(warp_row);
  const u32 b_to = b_tile + B_Layout::at(ACROSS(B, 0), ALONG(B, 0)),
            b_from = b_tile + B_Fragments::own_offset(warp_column);

  ROLLED_FOR(int step = 0; step < STAGES - 1; ++step) {
    BEGIN_STEP(step);
    if (step < steps) {
      COPY_OPERAND(A, a, a_to + step * STAGE_BYTES)
      COPY_OPERAND(B, b, b_to + step * STAGE_BYTES)
    }
    commit_copies();
    if (step == STAGES - 2) await_copies<STAGES - 2>();
    BARRIER();
  }

  real sums[WARP_M / 16][WARP_N / 2] = {};
  Word left[2][WARP_M / 16][QUARTERS], right[2][WARP_N / 16][QUARTERS];
  int stage = 0, free_stage = (STAGES - 1) * STAGE_BYTES;
  auto load_slice = [&](int slice) {
    EACH(n, WARP_N / 16) B_Fragments::load(right[slice % 2][n], b_from + stage, 16 * n, slice * MMA_K);
    EACH(m, WARP_M / 16) A_Fragments::load(left[slice % 2][m], a_from + stage, 16 * m, slice * MMA_K);
  };
  load_slice(0);
  ROLLED_FOR(index_t step = 0; step < steps; ++step) {
    BEGIN_STEP(step + STAGES - 1);
    const bool copies = step + STAGES - 1 < steps;
    EACH(slice, SLICES) {
      if (slice == SLICES - 1) {
        commit_copies();
        await_copies<STAGES - 2>();
        BARRIER();
        free_stage = stage;
        stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
      }
      load_slice((slice + 1) % SLICES);
      if (slice == 0 && copies) COPY_OPERAND(A, a, a_to + free_stage)
      if (slice == SLICES / 2 - 1 && copies) COPY_OPERAND(B, b, b_to + free_stage)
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
