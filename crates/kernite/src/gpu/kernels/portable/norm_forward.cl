// Any norm. It may also be two steps around `norm_groups`: one that leaves each channel's moments in `cells`, which
// is [3][cell_count], and one that applies the statistics that `sharers` neighbouring channels have in common.

#define CELL(s) (statistics_kept + (s) * statistics_lane)

KERNEL {
  BEGIN_FOLD;
  real pivots[STATES];
  EACH(s, STATES) {
    pivots[s] = IS_CENTERED && (GATHERS || FINISHES) ? LOAD(x, x_kept + s) : 0;
#if HAS_RESIDUAL
    if (IS_CENTERED && (GATHERS || FINISHES)) pivots[s] += LOAD(residual, residual_kept + s);
#endif
  }
#if GATHERS
  EACH_BATCH {
    DECLARE_TERMS(BATCH);
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_TERMS(u);
    }
#if IS_CENTERED
    GATHER_MOMENTS(SUMMED);
#else
    real squares[STATES] = {0};
    EACH(u, BATCH)
      if (EXISTS(u))
        EACH(l, LANES) squares[STATE_OF(l)] += SUMMED(u, l) * SUMMED(u, l);
    EACH(s, STATES) states[s].squares += squares[s];
#endif
  }
#endif
  EXCHANGE_STATES;

#if FILLS_CELLS
  if (FINISHES && is_leader)
    EACH(s, STATES) {
      cells[CELL(s)] = pivots[s];
      cells[cell_count + CELL(s)] = states[s].mean;
      cells[2 * cell_count + CELL(s)] = states[s].squares;
    }
#else
  real centres[STATES], gains[STATES];
  EACH(s, STATES) {
#if HAS_STATES
    centres[s] = pivots[s] + states[s].mean;
    gains[s] = rsqrt(states[s].squares * share + epsilon);
#else
    centres[s] = mean[quotient(CELL(s), sharers)];
    gains[s] = inverse[quotient(CELL(s), sharers)];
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
      mean[CELL(s)] = centres[s];
      inverse[CELL(s)] = gains[s];
#endif
    }
#endif
#endif

#if APPLIES
  const Constants constants = CONSTANTS;
  EACH_BATCH_BACKWARDS {
    DECLARE_TERMS(BATCH);
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_TERMS(u);
    }
    EACH(u, BATCH)
      if (EXISTS(u)) {
        LOCATE_ITEM(u);
        real values[LANES];
        EACH(l, LANES) values[l] = SUMMED(u, l);
#if HAS_SUM
        STORE_VECTOR(sum, AT(sum), LANES, values);
#endif
        EACH(l, LANES) values[l] = (values[l] - centres[STATE_OF(l)]) * gains[STATE_OF(l)];
        STORE_RESULTS(values);
      }
  }
#endif
}
