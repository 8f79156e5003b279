// Sums over windows that visit only the terms which exist, whatever the stride, dilation and padding. A term is an
// element of `b`, times one of `a` if HAS_A. A thread keeps OWN columns of a row, and PARTS threads share its terms.

#define ITEMS (THREADS / PARTS)
STATIC_ASSERT(THREADS % PARTS == 0 && OWN % B_VECTOR == 0 && OWN % OUT_VECTOR == 0, "no piece is ragged");

// Along one axis, a result has `count` terms. The first pairs this tap with this position of the source.
typedef struct {
  index_t count, tap, source;
} Terms;

#if IS_TRANSPOSED
// The solutions of source * stride + tap * dilation = position, where `common` has been divided out of both steps, and
// inverse * dilation is 1 modulo the stride. Each next one is a stride of taps on, and a dilation of the source back.
DEVICE Terms terms_at(index_t position, index_t taps, index_t size, Divisor stride, Divisor dilation, Divisor common,
                      index_t inverse) {
  const Divisor one = {1, 1, 0};
  const Terms none = {0, 0, 0};
  if (!IS_DILATED) dilation = common = one;
  if (take_digit(&position, common) != 0) return none;
  index_t tap = position - quotient(position, stride) * stride.value;
  if (IS_DILATED && inverse > 1) tap = (i64)tap * inverse % stride.value;
  if (tap >= taps || position < tap * dilation.value) return none;
  const index_t source = quotient(position - tap * dilation.value, stride);
  const index_t skipped = source < size ? 0 : quotient(source - size, dilation) + 1;
  const index_t last = MIN(quotient(taps - 1 - tap, stride), quotient(source, dilation));
  const Terms terms = {last + 1 - skipped, tap + skipped * stride.value, source - skipped * dilation.value};
  return skipped > last ? none : terms;
}
#define TERMS_AT(axis, position) \
  terms_at(position, taps_##axis, size_##axis, stride_##axis, dilation_##axis, common_##axis, inverse_##axis)
#else
// The taps for which position + tap * dilation is in the source.
DEVICE Terms terms_at(index_t position, index_t taps, index_t size, Divisor dilation) {
  const Terms none = {0, 0, 0};
  const index_t skipped = position < 0 ? quotient(-1 - position, dilation) + 1 : 0;
  const index_t end = position < size ? MIN(taps, quotient(size - 1 - position, dilation) + 1) : 0;
  const Terms terms = {end - skipped, skipped, position + skipped * dilation.value};
  return skipped < end ? terms : none;
}
#define TERMS_AT(axis, position) terms_at(position, taps_##axis, size_##axis, dilation_##axis)
#endif

// Takes the result's position along an axis off `outer`. Only the last RANK axes have more than one result or term.
#define BEGIN_AXIS(axis, from_last, results) \
  const index_t result_##axis = RANK > (from_last) ? take_digit(&outer, results) : 0; \
  const Terms axis = RANK > (from_last) ? TERMS_AT(axis, start_##axis + result_##axis * pace_##axis) : single
#define FIRST(p, axis) (axis.source * p##_source_##axis + axis.tap * p##_tap_##axis)
#define START(p) (group * p##_group + outer * p##_outer + FIRST(p, d) + FIRST(p, h) + FIRST(p, w))
#define OFFSET(p) ((slow + fast) * p##_depth + i * p##_step_d + j * p##_step_h + k * p##_step_w)
#define LOOP(number, index, count) \
  for (index_t index = SHARED_LOOP == (number) ? part : 0; index < (count); \
       index += SHARED_LOOP == (number) ? PARTS : 1)

KERNEL {
  const int part = PARTS > 1 ? THREAD_ID / ITEMS : 0;
  const index_t item = BLOCK_ID * ITEMS + THREAD_ID % ITEMS;
  index_t rest = MIN(item, items - 1);
  const index_t inner_row = ROWS_ARE_INNER ? take_digit(&rest, row_count) : 0;
  const index_t column = take_digit(&rest, column_tiles) * OWN, group = take_digit(&rest, groups);
  index_t outer = ROWS_ARE_INNER ? inner_row : rest;
  const Terms single = {1, 0, 0};
  BEGIN_AXIS(w, 0, row_size3);
  BEGIN_AXIS(h, 1, row_size2);
  BEGIN_AXIS(d, 2, row_size1);

  // Past the last column, the last vector is read again.
  index_t b_at[OWN / B_VECTOR];
  EACH(v, OWN / B_VECTOR) b_at[v] = b_start + START(b) + MIN(column + v * B_VECTOR, columns - B_VECTOR) * b_column;
  real sums[OWN];
  EACH(c, OWN) sums[c] = 0;
  LOOP(0, slow, slow_depth) {
    // Summing in two levels keeps the rounding error of a long sum down.
    real plane[OWN];
    EACH(c, OWN) plane[c] = 0;
    LOOP(1, i, d.count) LOOP(2, j, h.count) LOOP(3, k, w.count) LOOP(4, fast, fast_depth) {
#if HAS_A
      const real factor = LOAD(a, START(a) + OFFSET(a));
#else
      const real factor = 1;
#endif
      EACH(v, OWN / B_VECTOR) {
        real values[B_VECTOR];
        LOAD_VECTOR(b, b_at[v] + OFFSET(b), B_VECTOR, values);
        EACH(c, B_VECTOR) plane[v * B_VECTOR + c] += factor * values[c];
      }
    }
    EACH(c, OWN) sums[c] += plane[c];
  }

#if PARTS > 1
  SHARED real shares[OWN][THREADS];
  EACH(c, OWN) shares[c][THREAD_ID] = sums[c];
  BARRIER();
  if (part == 0)
    for (int other = 1; other < PARTS; ++other)
      EACH(c, OWN) sums[c] += shares[c][other * ITEMS + THREAD_ID];
#endif
  const Output output = OUTPUT_OF(group, 0);
  const Row row = row_at(&output, outer, result_d, result_h, result_w, part == 0 && item < items);
  UNROLLED_FOR(int c = 0; c < OWN; c += OUT_VECTOR) store_sums(&output, row, column + c, sums + c);
}
