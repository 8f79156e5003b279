// What attention's kernels share: where an example's rows are, which scores count, and dropout's draws. The macros
// name the arguments that `engines/attention/operands.rs` adds, so they work only within a kernel.

// An example's queries or keys. `first` is 0 unless they are ragged.
typedef struct {
  index_t first;
  int count;
} Span;

// Query `i` keeps the keys from `i + low` to `i + high`.
typedef struct {
  index_t number;
  Span queries, keys;
  int low, high;
} Example;

// Twice the longest length, so a bound this far out hides all or nothing.
#define FAR (1 << 25)

// Tables are not trusted: whatever they hold is cut to the operand.
DEVICE Span span_of(i64 first, i64 end, i64 rows, i64 length) {
  first = CLAMP(first, 0, rows), end = CLAMP(end, first, rows);
  const Span span = {(index_t)first, (int)CLAMP(length, 0, end - first)};
  return span;
}

DEVICE int whole_bound(real bound) { return bound < FAR ? (bound > -FAR ? (int)bound : -FAR) : FAR; }

DEVICE Example example_of(index_t number, Span queries, Span keys, int before, int after) {
  const int diagonal = BOTTOM_RIGHT ? keys.count - queries.count : 0;
  const Example example = {number, queries, keys, diagonal - before, diagonal + after};
  return example;
}

// The host names one of each kind as `query_LENGTH` and `query_SPAN`, and the same for `key`.
#define ENTRY(table, at) ((i64)table[(at) * table##_step])
#define FULL_LENGTH(side, b) FAR
#define LISTED_LENGTH(side, b) ENTRY(side##_lengths, b)
#define CUMULATIVE_LENGTH(side, b) ((i64)((u64)ENTRY(side##_lengths, (b) + 1) - (u64)ENTRY(side##_lengths, b)))
#define DENSE_SPAN(side, b) span_of(0, side##_longest, side##_longest, side##_LENGTH(side, b))
#define RAGGED_SPAN(side, b) \
  span_of(ENTRY(side##_offsets, b) / side##_per_row, ENTRY(side##_offsets, (b) + 1) / side##_per_row, side##_rows, \
          MIN(side##_LENGTH(side, b), (i64)side##_longest))

#if WINDOW
#define BOUNDS whole_bound(before), whole_bound(after)
#else
#define BOUNDS FAR, (CAUSAL ? 0 : FAR)
#endif
#define EXAMPLE(b) example_of(b, query_SPAN(query, b), key_SPAN(key, b), BOUNDS)

// The rows of an output that are written. Those past the example's own get zeros.
#define WRITTEN_QUERIES(e) (query_RAGGED ? (e).queries.count : (int)query_longest)
#define WRITTEN_KEYS(e) (key_RAGGED ? (e).keys.count : (int)key_longest)
#define WRITTEN_STATISTICS(e) (RAGGED_STATISTICS ? (e).queries.count : (int)query_longest)

DEVICE bool is_kept(Example e, int i, int j) {
  return i < e.queries.count && j < e.keys.count && (!WINDOW || j >= i + e.low) &&
         (!(WINDOW || CAUSAL) || j <= i + e.high);
}

// From `first` up to `end`, which may be less.
typedef struct {
  int first, end;
} Range;

// The keys that some query from `first` up to `end` keeps.
DEVICE Range keys_seen(Example e, int first, int end) {
  end = MIN(end, e.queries.count);
  const Range keys = {MAX(first + e.low, 0), first < end ? MIN(end + e.high, e.keys.count) : 0};
  return keys;
}

// The queries that keep some key from `first` up to `end`.
DEVICE Range queries_seeing(Example e, int first, int end) {
  end = MIN(end, e.keys.count);
  const Range queries = {MAX(first - e.high, 0), first < end ? MIN(end - e.low, e.queries.count) : 0};
  return queries;
}

// Where a row of operand `p` starts. `head` is one of the operand's own, and the row must be one of the example's.
#define QUERY_AT(p, e, head, i) ((e).number * p##_batch + (head) * p##_head + ((e).queries.first + (i)) * p##_row)
#define KEY_AT(p, e, head, j) ((e).number * p##_batch + (head) * p##_head + ((e).keys.first + (j)) * p##_row)
#define PAGED_AT(p, e, head, j) \
  (page_within(p##_pages[(e).number * p##_pages_batch + quotient(j, p##_page_rows) * p##_pages_step], p##_pool) * \
       p##_batch + \
   (head) * p##_head + ((j) - quotient(j, p##_page_rows) * p##_page_rows.value) * p##_row)
DEVICE index_t page_within(i64 page, index_t pool) { return (index_t)CLAMP(page, 0, (i64)pool - 1); }

// The same for the key and the value that query head `h` reads, paged or not.
#define K_AT(e, h, j) k_ADDRESS(k, e, quotient(h, key_sharing), j)
#define V_AT(e, h, j) v_ADDRESS(v, e, quotient(h, value_sharing), j)
#define STATISTIC_AT(e, h, i) \
  ((e).number * statistics_batch + (h) * statistics_head + \
   ((RAGGED_STATISTICS ? (e).queries.first : 0) + (i)) * statistics_row)
// Of `bias` or `dbias`.
#define SCORE_AT(p, b, h, i, j) ((b) * p##_batch + (h) * p##_head + (i) * p##_row + (j) * p##_column)
// Of `deltas` and `shifts`, which the backward pass makes first.
#define SUMMARY_AT(e, h, i) (((e).number * heads.value + (h)) * summary_pitch + (i))

#if HAS_BIAS
#define BIAS(e, h, i, j) LOAD(bias, SCORE_AT(bias, (e).number, h, i, j))
#else
#define BIAS(e, h, i, j) 0
#endif
// The score of a product of a query and a key.
#define SCORE(e, h, i, j, product) (is_kept(e, i, j) ? (product) * scale + BIAS(e, h, i, j) : -(real)INFINITY)

// What to take from scores whose greatest is given. With nothing kept it is 0, so that no NaN arises.
DEVICE real shift_for(real greatest) { return greatest == -(real)INFINITY ? 0 : greatest; }

// Dropout, as in `op/attention/dropout.rs`.
typedef struct {
  u32 rows, columns, limit;
  real kept_scale;
} Draws;

DEVICE u32 scramble_word(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

DEVICE Draws draws_of(i64 seed, i64 offset, u64 head, real keep) {
  const u64 key = draw_key((u64)seed, (u64)offset);
  const u32 limit = (u32)CLAMP((f32)keep * 16777216.0f, 0.0f, 16777216.0f);
  const Draws draws = {(u32)draw(key, 2 * head), (u32)draw(key, 2 * head + 1), limit, keep > 0 ? 1 / keep : 0};
  return draws;
}

DEVICE u32 row_bits(Draws draws, int i) { return scramble_word(draws.rows + (u32)i); }
DEVICE u32 column_bits(Draws draws, int j) { return scramble_word(draws.columns + (u32)j); }
DEVICE bool survives(Draws draws, u32 row, u32 column) { return scramble_word(row ^ column) >> 8 < draws.limit; }

DEVICE real dropped(Draws draws, int i, int j, real value) {
  if (!DROPOUT) return value;
  return survives(draws, row_bits(draws, i), column_bits(draws, j)) ? value * draws.kept_scale : 0;
}

#if DROPOUT
#define DRAWS(e, h) draws_of(seed[0], offset[0], (u64)(e).number* heads.value + (h), keep)
#else
#define DRAWS(e, h) draws_of(0, 0, 0, 1)
#endif
