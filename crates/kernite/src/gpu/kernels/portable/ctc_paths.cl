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

KERNEL {
  const index_t direction = BLOCK_ID / batch, example = BLOCK_ID % batch;
  const i64 given_length = lengths[example * lengths_step], given_count = LABEL_COUNT(example);
  bool is_possible = given_length >= 0 && given_length <= steps && given_count >= 0 && given_count <= longest;
  i64 end = given_count;
  for (index_t earlier = 0; earlier < example && IS_CONCATENATED && is_possible; ++earlier) {
    is_possible = LABEL_COUNT(earlier) >= 0 && LABEL_COUNT(earlier) <= longest;
    if (is_possible) end += LABEL_COUNT(earlier);
  }
  is_possible = is_possible && end <= all_labels;
  const index_t before = is_possible ? (index_t)(end - given_count) : 0;
  for (index_t index = 0; index < given_count && is_possible; ++index) {
    is_possible = LABEL(index) >= 0 && LABEL(index) < classes && LABEL(index) != blank;
  }
  const index_t length = is_possible ? (index_t)given_length : 0, count = is_possible ? (index_t)given_count : 0;

  for (index_t step = 0; step < length; ++step) {
    const index_t time = direction ? length - 1 - step : step;
    for (index_t state = THREAD_ID; state <= 2 * count; state += THREADS) {
      const index_t kind = CLASS_OF(state), far = state > 1 && kind != CLASS_OF(state - 2) ? state - 2 : -1;
      const Chance reached = sum_of(EARLIER(step, state), EARLIER(step, state - 1), EARLIER(step, far));
      const Chance result = times(reached, of_logarithm(LOG_SOFTMAX(time, kind)));
      paths[PATH(direction, step, state)] = result.mantissa;
      paths[PATH(direction, step, state) + 1] = result.exponent;
    }
    BARRIER();
  }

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
