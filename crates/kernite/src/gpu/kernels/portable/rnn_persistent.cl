// All the steps of one example and direction in one block, which never waits for another.
//
// A thread has one unit and one of the PARTS of the depth, which is SPAN long. Of its weights, the first HELD of each
// gate stay in registers, and the rest come through the cache. `matrix` is [direction, gate, depth, unit].

#define PARTS (THREADS / UNITS)
// Forward, one vector meets every gate's weights. Backward, each gate has a vector, and there is one sum.
#define VECTORS (IS_BACKWARD ? GATES : 1)
#define SUMS (IS_BACKWARD ? 1 : GATES)

// Vectors are 0 past the last unit, so any weight will do there.
#define WEIGHT(g, k) \
  LOAD(matrix, \
       ((direction * GATES + (g)) * hidden + MIN(part * SPAN + (k), hidden - 1)) * hidden + MIN(unit, hidden - 1))
#define FACTOR(g, k) vectors[(IS_BACKWARD ? (g) * PARTS + part : part) * SPAN + (k)]

STATIC_ASSERT(THREADS % UNITS == 0 && UNITS >= hidden && PARTS * SPAN >= hidden, "the threads cover the matrix");
STATIC_ASSERT(SPAN % 4 == 0 && HELD % 4 == 0 && HELD <= SPAN, "factors come in fours");

KERNEL {
  SHARED ALIGNED(16) real vectors[VECTORS * PARTS * SPAN];
  SHARED real partials[SUMS * THREADS];
  const index_t direction = BLOCK_ID / batch, example = BLOCK_ID % batch, length = LENGTH_OF(example);
  const int unit = THREAD_ID % UNITS, part = THREAD_ID / UNITS;
  const bool owns_unit = THREAD_ID < hidden;

  real held[GATES][HELD];
  EACH(g, GATES)
    EACH(k, HELD) held[g][k] = WEIGHT(g, k);
  real h = owns_unit ? GET(state, example, 0) : 0, c = owns_unit && CELL == LSTM ? GET(carried, example, 0) : 0;
  for (int at = THREAD_ID; at < VECTORS * PARTS * SPAN; at += THREADS)
    vectors[at] = !IS_BACKWARD && at < hidden ? h : 0;
#if !IS_BACKWARD
  Biases biases;
  if (owns_unit) {
    LOAD_BIASES(biases);
  }
#endif
  BARRIER();

  // Backward, a turn multiplies the gradients of the step after its own, and the last has no step.
  for (index_t turn = 0; turn < length + IS_BACKWARD; ++turn) {
    const bool has_step = owns_unit && turn < length;
    const index_t time = TIME_OF(IS_BACKWARD ? length - 1 - turn : turn), row = has_step ? ROW_AT(time) : 0;
    // These loads are in flight during the product.
#if IS_BACKWARD
    Saved saved;
    if (has_step) LOAD_SAVED(row, saved);
    const real dy = has_step ? GET(out, row, 0) : 0;
#else
    real gate[GATES];
    EACH(g, GATES) gate[g] = has_step ? GET(gates, row, g) : 0;
#endif

    real sum[GATES] = {0};
    EACH(k, HELD)
      EACH(g, GATES) sum[g] += held[g][k] * FACTOR(g, k);
    ROLLED_FOR(int first = HELD; first < SPAN; first += 4)
      EACH(k, 4)
        EACH(g, GATES) sum[g] += WEIGHT(g, first + k) * FACTOR(g, first + k);
    EACH(g, GATES)
      if (g >= SUMS) sum[0] += sum[g];
    EACH(g, SUMS) partials[g * THREADS + THREAD_ID] = sum[g];
    BARRIER();

    if (owns_unit) {
      EACH(other, PARTS - 1)
        EACH(g, SUMS) sum[g] += partials[g * THREADS + (other + 1) * UNITS + unit];
#if IS_BACKWARD
      h += sum[0];
      if (has_step) {
        real of_input[GATES], of_state[GATES];
        h = backward_cell(&saved, h + DROPPED(time, dy), &c, of_input, of_state);
        EACH(g, GATES) vectors[g * PARTS * SPAN + unit] = of_state[g];
        SAVE_GRADIENTS(row, of_input[g], of_state[g]);
      }
#else
      const real before = h;
      real kept;
      vectors[unit] = h = forward_cell(gate, sum, &biases, before, &c, &kept);
      SAVE_CELL(row, gate, kept);
      PUT_OUT(row, time, h, before);
#endif
    }
    BARRIER();
  }

  if (!owns_unit) return;
  SET(state, example, 0, h);
  if (CELL == LSTM) SET(carried, example, 0, c);
  for (index_t time = length; time < steps && !IS_PACKED; ++time) {
#if IS_BACKWARD
    SAVE_GRADIENTS(ROW_AT(time), (real)0, (real)0);
#else
    PUT_OUT(ROW_AT(time), time, (real)0, (real)0);
#endif
  }
}
