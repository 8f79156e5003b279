// The gradients of a norm whose rows fit the registers of a team. If it LEARNS, each block takes many rows, and leaves
// its share of the gradients of the bias and the scale in `partials`, which is [2][BLOCKS][parameter_count].

#define NORMAL(u, l) ((DECODE(x, xs[u].lane[l]) - centre) * gain)
#define UPSTREAM(u, l) DECODE(dy, dys[u].lane[l])

KERNEL {
  SHARED real meeting[MAX(2, LEARNS ? LANES : 0) * THREADS];
#if LEARNS
  real learnt[2][HELD][LANES] = {{{0}}};
#endif
  for (index_t first = BLOCK_ID * TEAMS; first < kept_count; first += BLOCKS * TEAMS) {
    const index_t row = first + THREAD_ID / TEAM;
    const bool is_live = row < kept_count;
    LOCATE_kept(is_live ? row : 0);
    RAW_VECTOR(x, LANES) xs[HELD], dys[HELD];
    EACH_HELD(u) {
      LOCATE_ITEM(u);
      LOAD_RAW(x, AT(x), xs[u]);
      LOAD_RAW(dy, AT(dy), dys[u]);
    }
    const real centre = IS_CENTERED ? mean[statistics_kept] : 0, gain = inverse[statistics_kept];
    real sums[2] = {0, 0};
    EACH_HELD(u) {
      LOCATE_ITEM(u);
      LOAD_SCALES;
      EACH(l, LANES) {
        sums[0] += SCALED(UPSTREAM(u, l), l) * NORMAL(u, l);
        sums[1] += SCALED(UPSTREAM(u, l), l);
#if LEARNS
        learnt[0][u][l] += UPSTREAM(u, l);
        learnt[1][u][l] += UPSTREAM(u, l) * NORMAL(u, l);
#endif
      }
    }
    sum_in_team(sums, IS_CENTERED ? 2 : 1, meeting);
    const real tilt = sums[0] * share, level = IS_CENTERED ? sums[1] * share : 0;
    EACH_HELD(u) {
      LOCATE_ITEM(u);
      LOAD_SCALES;
      real results[LANES];
      EACH(l, LANES) results[l] = gain * (SCALED(UPSTREAM(u, l), l) - level - tilt * NORMAL(u, l));
      BLEND_VECTOR(out, AT(out), LANES, results);
    }
  }

#if LEARNS
  EACH(table, 2)
    EACH(u, HELD) {
      BARRIER();
      EACH(l, LANES) meeting[l * THREADS + THREAD_ID] = learnt[table][u][l];
      BARRIER();
      if (THREAD_ID < TEAM && u * TEAM + MEMBER < reduced_count) {
        real totals[LANES] = {0};
        ROLLED_FOR(int team = 0; team < TEAMS; ++team)
          EACH(l, LANES) totals[l] += meeting[l * THREADS + team * TEAM + MEMBER];
        LOCATE_ITEM(u);
        STORE_VECTOR(partials, (table * BLOCKS + BLOCK_ID) * parameter_count + parameters_reduced, LANES, totals);
      }
    }
#endif
}
