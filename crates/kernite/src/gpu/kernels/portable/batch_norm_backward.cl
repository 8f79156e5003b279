// The gradients of batch norm, through the batch's statistics or with FROZEN ones.

#define SMALL(s) (small_kept + (s) * small_lane)
#define CENTRED(u, l) (DECODE(x, xs[u].lane[l]) - centres[STATE_OF(l)])

// The gradient ahead of the activation, whose slope comes from the output or from the forward pass done again.
#if HAS_OUTPUT
#define EACH_TENSOR(f, u) \
  f(x, 0, u, xs[u]); \
  f(dy, 1, u, dys[u]); \
  f(y, 2, u, ys[u])
#define SLOPE_AT(u, l) SLOPE_FROM_OUTPUT(DECODE(y, ys[u].lane[l]))
#else
#define EACH_TENSOR(f, u) \
  f(x, 0, u, xs[u]); \
  f(dy, 1, u, dys[u])
#define SLOPE_AT(u, l) SLOPE(fma(CENTRED(u, l), gains[STATE_OF(l)], biases[STATE_OF(l)]))
#endif
#define GRADIENT(u, l) through_slope(DECODE(dy, dys[u].lane[l]), SLOPE_AT(u, l))

#define LOAD_FIRST(p, which, u, raw) LOAD_RAW(p, AT(p), raw)
#define LOAD_BATCH(load) \
  RAW_VECTOR(x, LANES) xs[BATCH], dys[BATCH], ys[BATCH]; \
  EACH(u, BATCH) { \
    LOCATE_ITEM(u); \
    EACH_TENSOR(load, u); \
  }

KERNEL {
  EACH_GROUP {
    BEGIN_GROUP;
    real centres[STATES], inverses[STATES], gains[STATES], biases[STATES];
    EACH(s, STATES) {
      centres[s] = mean[SMALL(s)];
      inverses[s] = FROZEN ? rsqrt(spread[SMALL(s)] + epsilon) : spread[SMALL(s)];
      gains[s] = inverses[s] * scale[SMALL(s)];
#if HAS_BIAS
      biases[s] = bias[SMALL(s)];
#else
      biases[s] = 0;
#endif
    }
#if GATHERS
    EACH_BATCH {
      LOAD_BATCH(LOAD_FIRST);
      EACH(u, BATCH) {
        EACH_TENSOR(KEEP, u);
      }
      EACH(u, BATCH)
        EACH(l, LANES) {
          const real gradient = GRADIENT(u, l);
          if (EXISTS(u)) {
            states[STATE_OF(l)].plain += gradient;
            states[STATE_OF(l)].weighted += gradient * CENTRED(u, l);
          }
        }
    }
#endif
    EXCHANGE_STATES;
    if (FINISHES && is_leader)
      EACH(s, STATES) {
        BLEND(dscale, SMALL(s), states[s].weighted * inverses[s]);
        BLEND(dbias, SMALL(s), states[s].plain);
      }

#if APPLIES
    real levels[STATES], tilts[STATES];
    EACH(s, STATES) {
      levels[s] = states[s].plain * share;
      tilts[s] = states[s].weighted * share * inverses[s] * inverses[s];
    }
    EACH_BATCH_BACKWARDS {
      LOAD_BATCH(LOAD_AGAIN);
      EACH(u, BATCH) {
        LOCATE_ITEM(u);
        real gradients[LANES], results[LANES];
        EACH(l, LANES) {
          const int s = STATE_OF(l);
          gradients[l] = GRADIENT(u, l);
          results[l] = gains[s] * (FROZEN ? gradients[l] : gradients[l] - levels[s] - tilts[s] * CENTRED(u, l));
        }
#if HAS_RESIDUAL
        if (EXISTS(u)) BLEND_VECTOR(residual, AT(residual), LANES, gradients);
#endif
        if (EXISTS(u)) BLEND_VECTOR(out, AT(out), LANES, results);
      }
    }
#endif
  }
}
