// Adds the partial sums of a product whose depth was split, in a fixed order, and stores the result.
// PARTS threads share each vector of the output.

#define ITEMS (THREADS / PARTS)

STATIC_ASSERT(THREADS % PARTS == 0, "each item has all its parts");

KERNEL {
  SHARED real shares[OUT_VECTOR][THREADS];
  const int part = THREAD_ID / ITEMS;
  const index_t item = BLOCK_ID * ITEMS + THREAD_ID % ITEMS;
  const int exists = item * OUT_VECTOR < split_size;

  real sums[OUT_VECTOR] = {0};
  for (index_t split = part; exists && split < splits; split += 4 * PARTS) {
    real values[4][OUT_VECTOR] = {{0}};
    EACH(i, 4)
      if (split + i * PARTS < splits)
        LOAD_VECTOR(partials, (split + i * PARTS) * split_size + item * OUT_VECTOR, OUT_VECTOR, values[i]);
    EACH(i, OUT_VECTOR) sums[i] += (values[0][i] + values[1][i]) + (values[2][i] + values[3][i]);
  }
#if PARTS > 1
  EACH(i, OUT_VECTOR) shares[i][THREAD_ID] = sums[i];
  BARRIER();
  if (part == 0)
    for (int other = 1; other < PARTS; ++other)
      EACH(i, OUT_VECTOR) sums[i] += shares[i][other * ITEMS + THREAD_ID];
#endif
  if (part == 0 && exists) {
    index_t group = item * OUT_VECTOR;
    const index_t inner = take_digit(&group, inner_size), outer = take_digit(&group, outer_size);
    const Output output = OUTPUT_OF(group, 0);
    store_sums(&output, row_numbered(&output, OUT_ALONG_ROWS ? inner : outer), OUT_ALONG_ROWS ? outer : inner, sums);
  }
}
