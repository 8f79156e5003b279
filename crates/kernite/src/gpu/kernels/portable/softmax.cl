// Softmax forward and backward, and cross-entropy, which is the forward pass with labels.

// Forward, the total is of `exp(x - peak)`. Backward, it is a plain sum.
typedef struct {
  real peak, total;
} State;

// A finite peak keeps a run of minus infinities from giving NaN.
DEVICE State nothing() {
#if REAL_IS_F64
  const State state = {-1.7976931348623157e308, 0};
#else
  const State state = {-3.40282347e38f, 0};
#endif
  return state;
}

DEVICE State combine(State a, State b) {
  const real peak = fmax(a.peak, b.peak);
  const State both = {peak, BACKWARD ? a.total + b.total : a.total * exp(a.peak - peak) + b.total * exp(b.peak - peak)};
  return both;
}

#define X(u, l) DECODE(x, xs[u].lane[l])
#if BACKWARD
#define DY(u, l) DECODE(dy, dys[u].lane[l])
#define LOAD_BATCH \
  RAW_VECTOR(x, LANES) xs[BATCH], dys[BATCH]; \
  EACH(u, BATCH) { \
    LOCATE_ITEM(u); \
    LOAD_RAW(x, AT(x), xs[u]); \
    LOAD_RAW(dy, AT(dy), dys[u]); \
  }
#else
#define LOAD_BATCH \
  RAW_VECTOR(x, LANES) xs[BATCH]; \
  EACH(u, BATCH) { \
    LOCATE_ITEM(u); \
    LOAD_RAW(x, AT(x), xs[u]); \
  }
#endif

KERNEL {
  BEGIN_FOLD;
#if GATHERS
  EACH_BATCH {
    LOAD_BATCH;
#if BACKWARD
    EACH(u, BATCH)
      if (EXISTS(u))
        EACH(l, LANES) states[STATE_OF(l)].total += LOG ? DY(u, l) : DY(u, l) * X(u, l);
#else
    real peaks[STATES];
    EACH(s, STATES) peaks[s] = states[s].peak;
    EACH(u, BATCH)
      EACH(l, LANES) peaks[STATE_OF(l)] = fmax(peaks[STATE_OF(l)], X(u, l));
    EACH(s, STATES) {
      states[s].total *= exp(states[s].peak - peaks[s]);
      states[s].peak = peaks[s];
    }
    EACH(u, BATCH)
      if (EXISTS(u))
        EACH(l, LANES) states[STATE_OF(l)].total += exp(X(u, l) - peaks[STATE_OF(l)]);
#endif
  }
#endif
  EXCHANGE_STATES;
#if APPLIES
  real norms[STATES];
  EACH(s, STATES) norms[s] = BACKWARD ? states[s].total : LOG ? log(states[s].total) : 1 / states[s].total;
#if HAS_LABELS
  i64 wanted[STATES];
  EACH(s, STATES) wanted[s] = labels[labels_kept + s * labels_lane];
#endif
  EACH_BATCH_BACKWARDS {
    LOAD_BATCH;
    EACH(u, BATCH)
      if (EXISTS(u)) {
        LOCATE_ITEM(u);
        real results[LANES];
        EACH(l, LANES) {
          const int s = STATE_OF(l);
#if BACKWARD
          results[l] = LOG ? DY(u, l) - exp(X(u, l)) * norms[s] : X(u, l) * (DY(u, l) - norms[s]);
#else
          const real below = X(u, l) - states[s].peak;
          results[l] = LOG ? below - norms[s] : exp(below) * norms[s];
#endif
#if HAS_LABELS
          const bool is_known = WITHIN(wanted[s], classes);
          const bool is_wanted = position_reduced + l * position_lane == (is_known ? wanted[s] : 0);
          if (is_wanted) BLEND(loss, loss_kept + s * loss_lane, is_known ? log(states[s].total) - below : 0);
          results[l] = is_known ? results[l] - is_wanted : 0;
#endif
        }
        BLEND_VECTOR(out, AT(out), LANES, results);
      }
  }
#endif
}
