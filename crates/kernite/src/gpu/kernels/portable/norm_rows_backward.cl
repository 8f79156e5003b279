// The gradients of a norm whose rows fit the registers of a team. If it LEARNS, each block takes many rows, and leaves
// its share of the gradients of the bias and the scale in `partials`, which is [2][BLOCKS][parameter_count].

#define NORMAL(u, l) ((DECODE(x, xs[u].lane[l]) - centres[STATE_OF(l)]) * gains[STATE_OF(l)])
#define UPSTREAM(u, l) DECODE(dy, dys[u].lane[l])
// The parameters that a vector meets.
#define MET (LANES / STATES)

KERNEL {
  SHARED real meeting[MAX(2 * STATES, LEARNS ? MET : 0) * THREADS];
#if LEARNS
  real learnt[2][HELD][MET] = {{{0}}};
#endif
  for (index_t first = BLOCK_ID * TEAMS; first < kept_count; first += BLOCKS * TEAMS) {
    const index_t row = first + OWN_TEAM;
    const bool is_live = row < kept_count;
    LOCATE_kept(is_live ? row : 0);
    RAW_VECTOR(x, LANES) xs[HELD], dys[HELD];
    EACH_HELD(u) {
      LOCATE_ITEM(u);
      LOAD_RAW(x, AT(x), xs[u]);
      LOAD_RAW(dy, AT(dy), dys[u]);
    }
    real centres[STATES], gains[STATES], sums[2 * STATES] = {0};
    EACH(s, STATES) centres[s] = IS_CENTERED ? mean[CELL(s)] : 0, gains[s] = inverse[CELL(s)];
    EACH_HELD(u) {
      LOCATE_ITEM(u);
      LOAD_SCALES;
      EACH(l, LANES) {
        sums[STATE_OF(l)] += SCALED(UPSTREAM(u, l), l) * NORMAL(u, l);
        sums[STATES + STATE_OF(l)] += SCALED(UPSTREAM(u, l), l);
#if LEARNS
        learnt[0][u][l % MET] += UPSTREAM(u, l);
        learnt[1][u][l % MET] += UPSTREAM(u, l) * NORMAL(u, l);
#endif
      }
    }
    sum_in_team(sums, (IS_CENTERED ? 2 : 1) * STATES, meeting);
    EACH_HELD(u) {
      LOCATE_ITEM(u);
      LOAD_SCALES;
      real results[LANES];
      EACH(l, LANES) {
        const real tilt = sums[STATE_OF(l)] * share, level = IS_CENTERED ? sums[STATES + STATE_OF(l)] * share : 0;
        results[l] = gains[STATE_OF(l)] * (SCALED(UPSTREAM(u, l), l) - level - tilt * NORMAL(u, l));
      }
      BLEND_VECTOR(out, AT(out), LANES, results);
    }
  }

#if LEARNS
  EACH(table, 2)
    EACH(u, HELD) {
      BARRIER();
      EACH(l, MET) meeting[l * THREADS + THREAD_ID] = learnt[table][u][l];
      BARRIER();
      if (OWN_TEAM == 0 && u * TEAM + MEMBER < reduced_count) {
        real totals[MET] = {0};
        ROLLED_FOR(int team = 0; team < TEAMS; ++team)
          EACH(l, MET) totals[l] += meeting[l * THREADS + team * TEAM_STEP + THREAD_ID];
        LOCATE_ITEM(u);
        STORE_VECTOR(partials, (table * BLOCKS + BLOCK_ID) * parameter_count + parameters_reduced, MET, totals);
      }
    }
#endif
}
