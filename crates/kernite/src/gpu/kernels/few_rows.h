// The product of a few rows and a wide matrix, which is read once, as it lies. With SWAPPED the few are the output's
// columns. A block takes ROWS rows, TILE of the wide matrix's lines, and one split of the depth.

#define BEGIN_FEW_ROWS \
  index_t group = BLOCK_ID; \
  const index_t first_row = take_digit(&group, thin_tiles) * ROWS, first_line = take_digit(&group, wide_tiles) * TILE; \
  const index_t split = take_digit(&group, splits), end = MIN((split + 1) * split_depth, depth)

// Past an edge the last line is read again, and its sums are not stored.
#define THIN_AT(row) (group * thin_batch + MIN(first_row + (row), thin_size - 1) * thin_step)
#define WIDE_AT(line, count) (group * wide_batch + MIN(first_line + (line), wide_size - (count)) * wide_step)

// Keeps the compiler from moving loads down among the products, where each would wait for the one before it.
#if IS_CUDA
#define ISSUE_LOADS() __syncwarp()
#else
#define ISSUE_LOADS()
#endif

// Whole vectors pass the first-level cache by, which keeps the thin matrix there.
#if __CUDA_ARCH__ >= 800
#define WIDE_LOAD "ld.global.L1::no_allocate.L2::128B"
#define FETCH_WIDE(at, exists, raw) \
  do { \
    uint4& words_ = (raw).b16[0]; \
    words_ = make_uint4(0, 0, 0, 0); \
    if (sizeof((raw).lane) < 8) FETCH_OR_ZERO(wide, at, exists, raw); \
    else if (sizeof((raw).lane) == 8) \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p " WIDE_LOAD ".v2.b32 {%0, %1}, [%2]; }" \
                   : "+r"(words_.x), "+r"(words_.y) \
                   : "l"(wide + (at)), "r"((u32)(exists))); \
    else \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " WIDE_LOAD ".v4.b32 {%0, %1, %2, %3}, [%4]; }" \
                   : "+r"(words_.x), "+r"(words_.y), "+r"(words_.z), "+r"(words_.w) \
                   : "l"(wide + (at)), "r"((u32)(exists))); \
  } while (0)
#else
#define FETCH_WIDE(at, exists, raw) FETCH_OR_ZERO(wide, at, exists, raw)
#endif

// Adds up `shares[share][row * TILE + line]` in order, and stores them as the tile's rows from `first`.
#define STORE_SHARES(shares, share_count, first, row_count) \
  do { \
    const Output output = OUTPUT_OF(group, split); \
    for (int item = THREAD_ID; item < (row_count) * TILE; item += THREADS) { \
      real total[1] = {0}; \
      for (int share = 0; share < (share_count); ++share) total[0] += shares[share][item]; \
      const index_t row = first_row + (first) + item / TILE, line = first_line + item % TILE; \
      store_sums(&output, row_numbered(&output, SWAPPED ? line : row), SWAPPED ? row : line, total); \
    } \
  } while (0)
