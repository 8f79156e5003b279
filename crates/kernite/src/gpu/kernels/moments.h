// The mean and the variance, as the state of a fold.

// Nothing cancels when the data are far from zero: `mean` is measured from the first element, its pivot, and
// `squares` is the sum of the squared distances from the mean.
typedef struct {
  real count, mean, squares;
} State;

DEVICE State nothing() {
  const State state = {0, 0, 0};
  return state;
}

DEVICE real share_of(real part, real whole) { return fast_divide(part, fmax(whole, (real)1)); }

DEVICE State combine(State a, State b) {
  const real count = a.count + b.count, gap = b.mean - a.mean, shift = gap * share_of(b.count, count);
  const State both = {count, a.mean + shift, a.squares + b.squares + gap * (shift * a.count)};
  return both;
}

// Takes a batch, which is summed about its own first element, into `states`. The kernel has `pivots`.
#define GATHER_MOMENTS(VALUE) \
  real count = 0, sums[STATES], squares[STATES]; \
  EACH(s, STATES) sums[s] = squares[s] = 0; \
  EACH(u, BATCH) \
    if (EXISTS(u)) { \
      count += LANES / STATES; \
      EACH(l, LANES) { \
        const real distance = VALUE(u, l) - VALUE(0, STATE_OF(l)); \
        sums[STATE_OF(l)] += distance; \
        squares[STATE_OF(l)] += distance * distance; \
      } \
    } \
  const real before = states[0].count, share = share_of(1, count), weight = share_of(count, before + count); \
  EACH(s, STATES) { \
    const real offset = sums[s] * share, gap = VALUE(0, s) - pivots[s] - states[s].mean + offset; \
    states[s].count = before + count; \
    states[s].mean += gap * weight; \
    states[s].squares += squares[s] - sums[s] * offset + gap * (gap * weight * before); \
  }
