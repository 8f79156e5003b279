// The softmax of a step, less each class's share of the paths, with a team for each step of each example. One thread
// adds up the labels of a class in their order, so there are no atomics.

// Both directions count the step's own chance.
#define SHARE(state, own) \
  (under(times(CHANCE_AT(PATH(0, time, state)), CHANCE_AT(PATH(1, length - 1 - time, 2 * count - (state)))), \
         (own).exponent + total.exponent) / \
   ((own).mantissa * total.mantissa))

KERNEL {
  SHARED real exchange[THREADS];
  LOCATE_ROW;
  const index_t length = sizes[2 * example], count = sizes[2 * example + 1];
  const Chance total = chance(totals[2 * example], totals[2 * example + 1]);
  const bool is_nan = total.mantissa != total.mantissa;
  const bool is_constant = time >= length || is_nan || total.exponent < (real)NEVER / 2;

  real blanks = 0;
  if (!is_constant) {
    const Chance own = of_logarithm(LOG_SOFTMAX(time, blank));
    for (index_t index = MEMBER; index <= count; index += TEAM) blanks += SHARE(2 * index, own);
  }
  OVER_TEAM(blanks, PLUS, exchange);

  for (index_t kind = MEMBER; kind < classes && !is_spare; kind += TEAM) {
    real value = is_nan && time < length ? NAN : 0;
    if (!is_constant) {
      const Chance own = of_logarithm(LOG_SOFTMAX(time, kind));
      real share = kind == blank ? blanks : 0;
      for (index_t index = firsts[example * classes + kind]; index >= 0; index = links[example * longest + index]) {
        share += SHARE(2 * index + 1, own);
      }
      // A class with no chance has no share, and its exponent would cancel that of the paths.
      value = own.exponent < (real)NEVER / 2 ? 0 : under(own, 0) - share;
    }
    BLEND(gradient, time * gradient_time + example * gradient_example + kind * gradient_class, value);
  }
}
