// Batch norm in training, or with given statistics.

// Nothing cancels when the data are far from zero: `mean` is measured from the channel's first element, its pivot, and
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

#define SMALL(s) (small_kept + (s) * small_lane)
#define FETCH(p) FETCH_INPUT(p, p##_kept + p##_reduced, 0, fetched[u])

KERNEL {
  BEGIN_FOLD;
  real pivots[STATES];
  EACH(s, STATES) pivots[s] = GATHERS || FINISHES ? LOAD(x, x_kept + s) : 0;
#if GATHERS
  // Each batch is summed about its own first element.
  EACH_BATCH {
    RAW_VECTOR(x, LANES) xs[BATCH];
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_RAW(x, AT(x), xs[u]);
    }
    real count = 0, sums[STATES], squares[STATES];
    EACH(s, STATES) sums[s] = squares[s] = 0;
    EACH(u, BATCH)
      if (EXISTS(u)) {
        count += LANES / STATES;
        EACH(l, LANES) {
          const real distance = DECODE(x, xs[u].lane[l]) - DECODE(x, xs[0].lane[STATE_OF(l)]);
          sums[STATE_OF(l)] += distance;
          squares[STATE_OF(l)] += distance * distance;
        }
      }
    const real before = states[0].count, share = share_of(1, count), weight = share_of(count, before + count);
    EACH(s, STATES) {
      const real offset = sums[s] * share, gap = DECODE(x, xs[0].lane[s]) - pivots[s] - states[s].mean + offset;
      states[s].count = before + count;
      states[s].mean += gap * weight;
      states[s].squares += squares[s] - sums[s] * offset + gap * (gap * weight * before);
    }
  }
#endif
  EXCHANGE_STATES;

  real centres[STATES], inverses[STATES];
  EACH(s, STATES) {
#if HAS_STATES
    centres[s] = pivots[s] + states[s].mean;
    inverses[s] = rsqrt(states[s].squares / terms + epsilon);
#else
    centres[s] = mean[SMALL(s)];
    inverses[s] = rsqrt(spread[SMALL(s)] + epsilon);
#endif
  }
#if FINISHES
  if (is_leader)
    EACH(s, STATES) {
#if !GATHERS
      // The applying launch may overwrite the pivot before some of its blocks begin.
      ((GLOBAL State*)totals)[kept].mean = centres[s];
#endif
#if SAVES
      mean[SMALL(s)] = centres[s];
      spread[SMALL(s)] = inverses[s];
#endif
#if TRACKS
      BLEND(running_mean, SMALL(s), centres[s]);
      BLEND(running_variance, SMALL(s), terms > 1 ? states[s].squares / (terms - 1) : 0);
#endif
    }
#endif

#if APPLIES
  const Constants constants = CONSTANTS;
  real gains[STATES], biases[STATES];
  EACH(s, STATES) {
    gains[s] = inverses[s] * scale[SMALL(s)];
    biases[s] = bias[SMALL(s)];
  }
  EACH_BATCH_BACKWARDS {
    RAW_VECTOR(x, LANES) xs[BATCH];
    Fetched fetched[BATCH];
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_RAW(x, AT(x), xs[u]);
      EACH_INPUT(FETCH);
    }
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      real results[LANES];
      EACH(l, LANES) {
        const int s = STATE_OF(l);
        const real normal = fma(DECODE(x, xs[u].lane[l]) - centres[s], gains[s], biases[s]);
        results[l] = evaluate(&constants, &fetched[u], l, normal);
      }
      if (EXISTS(u)) BLEND_VECTOR(out, AT(out), LANES, results);
    }
  }
#endif
}
