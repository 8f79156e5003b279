// The operands of an implicit product: out[row, column] = sum over depth of a[row, depth] * b[depth, column].
//
// A row and a depth are each four digits, and add up to an element's offset in `a`. They also add up to its position
// in the image, kept as bit fields with a guard bit each, so one test tells whether it lies in the padding.

#define IS_POWER_OF_TWO(n) (((n) & ((n) - 1)) == 0)
STATIC_ASSERT(IS_POWER_OF_TWO((A_ALONG_DEPTH ? 1 : TILE_M) * TILE_N * TILE_K * THREADS),
              "threads find their vectors by shifts");
STATIC_ASSERT(THREADS >= 2 * TILE_K, "a batch of sites lasts two steps at least");

#if WIDE_POSITION
typedef u64 position_t;
#else
typedef u32 position_t;
#endif

typedef struct ALIGNED(8) {
  index_t offset;
  position_t position;
} Site;

#define IS_INSIDE(position) (((~(position) | ((position) - (position_t)limits)) & (position_t)guards) == 0)

#define WEIGH(type, weight) \
  ((type)d0 * (type)weight##0 + (type)d1 * (type)weight##1 + (type)d2 * (type)weight##2 + (type)d3 * (type)weight##3)

#define SPLIT_DIGITS(number, size) \
  index_t d0 = number; \
  const index_t d3 = take_digit(&d0, size##3), d2 = take_digit(&d0, size##2), d1 = take_digit(&d0, size##1)

// A tile is copied in vectors, with neighbouring threads along its contiguous side. `X` is A or B.
#define A_EXTENT TILE_M
#define B_EXTENT TILE_N
#define VECTORS(X) (X##_EXTENT * TILE_K / X##_VECTOR)
#define COPIES(X) ((VECTORS(X) + THREADS - 1) / THREADS)
#define LINE(X) ((X##_ALONG_DEPTH ? TILE_K : X##_EXTENT) / X##_VECTOR)
#define ALONG(X, copy) (((int)((u32)THREAD_ID % LINE(X)) + (copy) * THREADS % LINE(X)) * X##_VECTOR)
#define ACROSS(X, copy) ((int)((u32)THREAD_ID / LINE(X)) + (copy) * THREADS / LINE(X))
#define INDEX_OF(X, copy) (X##_ALONG_DEPTH ? ACROSS(X, copy) : ALONG(X, copy))
#define DEPTH_OF(X, copy) (X##_ALONG_DEPTH ? ALONG(X, copy) : ACROSS(X, copy))
#define HAS_COPY(X, copy) (VECTORS(X) % THREADS == 0 || THREAD_ID + (copy) * THREADS < VECTORS(X))

// Finds this block's tile and its share of the depth.
#define FIND_TILE \
  index_t group = BLOCK_ID; \
  const index_t first_column = take_digit(&group, column_tiles) * TILE_N, \
                first_row = take_digit(&group, row_tiles) * TILE_M; \
  const index_t split = take_digit(&group, splits), first_depth = split * split_depth; \
  const index_t own_depth = MIN(split_depth, depth - first_depth), steps = (own_depth + TILE_K - 1) / TILE_K; \
  a += group * a_group; \
  b += group * b_group; \
  SETTLE(a); \
  SETTLE(b)

// After BEGIN_STEP, LOCATE_A and LOCATE_B each declare `offset` and `exists` for one of this thread's vectors.
#if IS_PLAIN
// The depth has one stride and there is no padding. Rows and columns past the end repeat the first, and are not stored.
#define BEGIN_CONTRACTION \
  FIND_TILE; \
  index_t a_offsets[COPIES(A)], b_offsets[COPIES(B)]; \
  EACH(copy, COPIES(A)) { \
    const index_t row_ = first_row + INDEX_OF(A, copy); \
    SPLIT_DIGITS(row_ < rows ? row_ : 0, row_size); \
    a_offsets[copy] = a_start + WEIGH(index_t, a_row) + (first_depth + DEPTH_OF(A, copy)) * a_step; \
  } \
  EACH(copy, COPIES(B)) { \
    const index_t column_ = first_column + INDEX_OF(B, copy); \
    b_offsets[copy] = (column_ < columns ? column_ * b_column : 0) + (first_depth + DEPTH_OF(B, copy)) * b_step; \
  }

#define BEGIN_STEP(step) const index_t step_depth = (step) * TILE_K
#define LOCATE_PLAINLY(X, p, copy) \
  const index_t offset = p##_offsets[copy] + step_depth * p##_step; \
  const int exists = DEPTH_OF(X, copy) < own_depth - step_depth
#define LOCATE_A(copy) LOCATE_PLAINLY(A, a, copy)
#define LOCATE_B(copy) LOCATE_PLAINLY(B, b, copy)

#else
#define BEGIN_CONTRACTION \
  SHARED Site row_sites[TILE_M], depth_sites[2 * THREADS]; \
  SHARED index_t b_offsets[2 * THREADS]; \
  FIND_TILE; \
  for (int i = THREAD_ID; i < TILE_M; i += THREADS) { \
    SPLIT_DIGITS(first_row + i, row_size); \
    row_sites[i].offset = a_start + WEIGH(index_t, a_row); \
    row_sites[i].position = first_row + i < rows ? (position_t)origin + WEIGH(position_t, position_row) : 0; \
  } \
  LIST_DEPTHS(0); \
  BARRIER()

// Sites along the depth are worked out a batch ahead, one by each thread.
#define STEPS_PER_BATCH (THREADS / TILE_K)
#define LIST_DEPTHS(batch) \
  do { \
    const index_t number_ = (batch) * THREADS + THREAD_ID; \
    const int at_ = ((batch) & 1) * THREADS + THREAD_ID; \
    SPLIT_DIGITS(first_depth + number_, depth_size); \
    depth_sites[at_].offset = WEIGH(index_t, a_depth); \
    depth_sites[at_].position = number_ < own_depth ? 1 + WEIGH(position_t, position_depth) : 0; \
    b_offsets[at_] = number_ < own_depth ? WEIGH(index_t, b_depth) : -1; \
  } while (0)

// A barrier must separate one step's use of this from the next one's.
#define BEGIN_STEP(step) \
  if ((u32)(step) % STEPS_PER_BATCH == 0) LIST_DEPTHS((step) / STEPS_PER_BATCH + 1); \
  const int first_site = (u32)(step) * TILE_K % (2 * THREADS)

#define LOCATE_A(copy) \
  const Site row_ = row_sites[INDEX_OF(A, copy)], depth_ = depth_sites[first_site + DEPTH_OF(A, copy)]; \
  const index_t offset = row_.offset + depth_.offset; \
  const position_t position_ = row_.position + depth_.position; \
  const int exists = IS_INSIDE(position_)

#define LOCATE_B(copy) \
  const index_t depth_ = b_offsets[first_site + DEPTH_OF(B, copy)], column_ = first_column + (int)INDEX_OF(B, copy); \
  const index_t offset = depth_ + column_ * b_column; \
  const int exists = depth_ >= 0 && column_ < columns
#endif
