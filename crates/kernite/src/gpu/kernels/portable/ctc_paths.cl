// The chance of the paths that reach each state at each step, that step included. A block takes one example, from its
// start or from its end. The one from the start also gives the loss, and what ctc_gradient.cl needs:
//
// - `totals`, the chance of all paths. Its mantissa is NaN if a length or a label is impossible;
// - `sizes`, the steps and the labels that count;
// - `firsts`, the first label of each class, and `links`, the next of each label's class, or else -1.

#define LABEL(index) labels[(IS_CONCATENATED ? 0 : example * labels_example) + (before + (index)) * labels_step]
#define LABEL_COUNT(of) ((i64)label_lengths[(of) * label_lengths_step])
#define CLASS_OF(state) ((state) % 2 ? (index_t)LABEL(direction ? count - 1 - (state) / 2 : (state) / 2) : blank)
// Before the first step, a path is in the first state.
#define EARLIER(step, state) \
  ((state) < 0 || (step) == 0 ? chance(1, (state) == 0 ? 0 : (real)NEVER) \
                              : CHANCE_AT(PATH(direction, (step) - 1, state)))
#define TIME_OF(step) (direction ? length - 1 - (step) : (step))

#define AHEAD 4
#define FETCH_STEPS(first) \
  EACH(i, AHEAD) { \
    const index_t time = TIME_OF(MIN((first) + i, length - 1)); \
    coming[i][0] = LOGIT(time, kind), coming[i][1] = NORMALISER(time, 0), coming[i][2] = NORMALISER(time, 1); \
  }

KERNEL {
  const index_t direction = BLOCK_ID / batch, example = BLOCK_ID % batch;
  const i64 given_length = lengths[example * lengths_step], given_count = LABEL_COUNT(example);
  bool is_possible = given_length >= 0 && given_length <= steps && given_count >= 0 && given_count <= longest;
  u64 end = given_count;
  for (index_t earlier = 0; earlier < example && IS_CONCATENATED; ++earlier) {
    is_possible &= (u64)LABEL_COUNT(earlier) <= (u64)longest;
    end += LABEL_COUNT(earlier);
  }
  is_possible = is_possible && end <= (u64)all_labels;
  const index_t before = is_possible ? (index_t)(end - given_count) : 0;
  for (index_t index = is_possible ? (index_t)given_count : 0; index-- > 0;) {
    is_possible &= ((u64)LABEL(index) < (u64)classes) & (LABEL(index) != blank);
  }
  const index_t length = is_possible ? (index_t)given_length : 0, count = is_possible ? (index_t)given_count : 0;

#if HAS_THREAD_FOR_EACH_STATE
  // The states pass through shared memory, behind two that no path reaches. Logits are fetched AHEAD steps early.
  SHARED Chance passed[2][THREADS + 2];
  const int state = THREAD_ID;
  const bool is_live = state <= 2 * count && length > 0;
  const index_t kind = is_live ? CLASS_OF(state) : 0;
  const int far = is_live && state > 1 && kind != CLASS_OF(state - 2) ? state : 0;
  Chance own = chance(1, state == 0 ? 0 : (real)NEVER);
  passed[0][state + 2] = own;
  for (int i = state; i < 4; i += THREADS) passed[i / 2][i % 2] = chance(1, (real)NEVER);
  real coming[AHEAD][3];
  if (is_live) FETCH_STEPS(0);
  for (index_t first = 0; first < length; first += AHEAD) {
    Chance emitted[AHEAD];
    if (is_live) {
      EACH(i, AHEAD) emitted[i] = of_logarithm(coming[i][0] - coming[i][1] - coming[i][2]);
      FETCH_STEPS(first + AHEAD);
    }
    EACH(i, AHEAD) {
      BARRIER();
      if (is_live && first + i < length) {
        own = times(sum_of(own, passed[i % 2][state + 1], passed[i % 2][far]), emitted[i]);
        passed[1 - i % 2][state + 2] = own;
        const real pair[2] = {own.mantissa, own.exponent};
        STORE_VECTOR(paths, PATH(direction, first + i, state), 2, pair);
      }
    }
  }
  BARRIER();
#else
  for (index_t step = 0; step < length; ++step) {
    const index_t time = TIME_OF(step);
    for (index_t state = THREAD_ID; state <= 2 * count; state += THREADS) {
      const index_t kind = CLASS_OF(state), far = state > 1 && kind != CLASS_OF(state - 2) ? state - 2 : -1;
      const Chance reached = sum_of(EARLIER(step, state), EARLIER(step, state - 1), EARLIER(step, far));
      const Chance result = times(reached, of_logarithm(LOG_SOFTMAX(time, kind)));
      paths[PATH(direction, step, state)] = result.mantissa;
      paths[PATH(direction, step, state) + 1] = result.exponent;
    }
    BARRIER();
  }
#endif

  if (THREAD_ID == 0 && direction == 0) {
    Chance total = sum_of(EARLIER(length, 2 * count), EARLIER(length, 2 * count - 1), chance(0, (real)NEVER));
    if (!is_possible) total.mantissa = NAN;
    const bool is_unspelled = total.exponent < (real)NEVER / 2 && total.mantissa == total.mantissa;
    BLEND(loss, example * loss_step,
          is_unspelled ? unspelled : 0 - (log(total.mantissa) + total.exponent * (real)LN_2));
#if HAS_GRADIENT
    totals[2 * example] = total.mantissa;
    totals[2 * example + 1] = total.exponent;
    sizes[2 * example] = (i32)(is_possible ? length : steps);
    sizes[2 * example + 1] = (i32)count;
#endif
  }

#if HAS_GRADIENT
  for (index_t kind = THREAD_ID; kind < classes && direction == 0; kind += THREADS)
    firsts[example * classes + kind] = -1;
  BARRIER();
  for (index_t index = THREAD_ID; index < count && direction == 0; index += THREADS) {
    index_t earlier = index - 1, later = index + 1;
    while (earlier >= 0 && LABEL(earlier) != LABEL(index)) --earlier;
    while (later < count && LABEL(later) != LABEL(index)) ++later;
    if (earlier < 0) firsts[example * classes + (index_t)LABEL(index)] = (i32)index;
    links[example * longest + index] = later < count ? (i32)later : -1;
  }
#endif
}
