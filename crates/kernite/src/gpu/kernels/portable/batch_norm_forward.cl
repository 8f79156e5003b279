// Batch norm in training, or with given statistics.

#define VALUE(u, l) DECODE(x, xs[u].lane[l])
#define SMALL(s) (small_kept + (s) * small_lane)
#define FETCH(p) FETCH_INPUT(p, p##_kept + p##_reduced, 0, fetched[u])

KERNEL {
  EACH_GROUP {
    BEGIN_GROUP;
    real pivots[STATES];
    EACH(s, STATES) pivots[s] = GATHERS || FINISHES ? LOAD(x, x_kept + s) : 0;
#if GATHERS
    EACH_BATCH {
      RAW_VECTOR(x, LANES) xs[BATCH];
      EACH(u, BATCH) {
        LOCATE_ITEM(u);
        LOAD_RAW(x, AT(x), xs[u]);
      }
      EACH(u, BATCH) KEEP(x, 0, u, xs[u]);
      GATHER_MOMENTS(VALUE);
    }
#endif
    EXCHANGE_STATES;

    real centres[STATES], inverses[STATES];
    EACH(s, STATES) {
#if HAS_STATES
      centres[s] = pivots[s] + states[s].mean;
      inverses[s] = rsqrt(states[s].squares * share + epsilon);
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
        BLEND(running_variance, SMALL(s), states[s].squares * unbiased_share);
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
        LOAD_AGAIN(x, 0, u, xs[u]);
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
}
