// The gradient of any norm's input. It may also be two steps around `norm_groups`: one that leaves each channel's
// sums in `cells`, which is [2][cell_count], and one that applies their mean over each group, in `group_sums`.

#define CELL(s) (statistics_kept + (s) * statistics_lane)
#define NORMAL(u, l) ((DECODE(x, xs[u].lane[l]) - centres[STATE_OF(l)]) * gains[STATE_OF(l)])
#define GRADIENT(u, l) SCALED(DECODE(dy, dys[u].lane[l]), l)

#define LOAD_BATCH \
  RAW_VECTOR(x, LANES) xs[BATCH], dys[BATCH]; \
  EACH(u, BATCH) { \
    LOCATE_ITEM(u); \
    LOAD_RAW(x, AT(x), xs[u]); \
    LOAD_RAW(dy, AT(dy), dys[u]); \
  }

KERNEL {
  BEGIN_FOLD;
#if GATHERS || APPLIES
  real centres[STATES], gains[STATES];
  EACH(s, STATES) {
    const index_t own = quotient(CELL(s), sharers);
    centres[s] = IS_CENTERED ? mean[own] : 0;
    gains[s] = inverse[own];
#if !HAS_STATES
    states[s].plain = group_sums[2 * own];
    states[s].weighted = group_sums[2 * own + 1];
#endif
  }
#endif
#if GATHERS
  EACH_BATCH {
    LOAD_BATCH;
    EACH(u, BATCH)
      if (EXISTS(u)) {
        LOCATE_ITEM(u);
        LOAD_SCALES;
        EACH(l, LANES) {
          states[STATE_OF(l)].plain += GRADIENT(u, l);
          states[STATE_OF(l)].weighted += GRADIENT(u, l) * NORMAL(u, l);
        }
      }
  }
#endif
  EXCHANGE_STATES;
#if FILLS_CELLS
  if (FINISHES && is_leader)
    EACH(s, STATES) {
      cells[CELL(s)] = states[s].plain;
      cells[cell_count + CELL(s)] = states[s].weighted;
    }
#endif

#if APPLIES
  real levels[STATES], tilts[STATES];
  EACH(s, STATES) {
    levels[s] = IS_CENTERED ? states[s].plain * share : 0;
    tilts[s] = states[s].weighted * share;
  }
  EACH_BATCH_BACKWARDS {
    LOAD_BATCH;
    EACH(u, BATCH)
      if (EXISTS(u)) {
        LOCATE_ITEM(u);
        LOAD_SCALES;
        real results[LANES];
        EACH(l, LANES) {
          const int s = STATE_OF(l);
          results[l] = gains[s] * (GRADIENT(u, l) - levels[s] - tilts[s] * NORMAL(u, l));
        }
        BLEND_VECTOR(out, AT(out), LANES, results);
      }
  }
#endif
}
