// A norm whose rows fit the registers of a team, so that memory is crossed once.

KERNEL {
  SHARED real meeting[3 * STATES * THREADS];
  const index_t row = BLOCK_ID * TEAMS + OWN_TEAM;
  const bool is_live = row < kept_count;
  LOCATE_kept(is_live ? row : 0);
  DECLARE_TERMS(HELD);
  EACH_HELD(u) {
    LOCATE_ITEM(u);
    LOAD_TERMS(u);
  }
  real values[HELD][LANES], centres[STATES] = {0};
  EACH_HELD(u) {
    EACH(l, LANES) centres[STATE_OF(l)] += values[u][l] = SUMMED(u, l);
#if HAS_SUM
    LOCATE_ITEM(u);
    STORE_VECTOR(sum, AT(sum), LANES, values[u]);
#endif
  }
  if (IS_CENTERED) sum_in_team(centres, STATES, meeting);
  EACH(s, STATES) centres[s] = IS_CENTERED ? centres[s] * share : 0;

  // The squares of the distances from that centre, and the distances, which give what rounding took from the mean.
  real sums[2 * STATES] = {0};
  EACH_HELD(u) {
    EACH(l, LANES) {
      values[u][l] -= centres[STATE_OF(l)];
      sums[STATE_OF(l)] += values[u][l] * values[u][l];
      sums[STATES + STATE_OF(l)] += values[u][l];
    }
  }
  sum_in_team(sums, (IS_CENTERED ? 2 : 1) * STATES, meeting + STATES * THREADS);
  real misses[STATES], gains[STATES];
  EACH(s, STATES) {
    misses[s] = IS_CENTERED ? sums[STATES + s] * share : 0;
    const real variance = sums[s] * share - misses[s] * misses[s];
    gains[s] = rsqrt((variance < 0 ? 0 : variance) + epsilon);
#if SAVES
    if (is_live && MEMBER == 0) {
      mean[CELL(s)] = centres[s] + misses[s];
      inverse[CELL(s)] = gains[s];
    }
#endif
  }

  const Constants constants = CONSTANTS;
  EACH_HELD(u) {
    LOCATE_ITEM(u);
    EACH(l, LANES) values[u][l] = (values[u][l] - misses[STATE_OF(l)]) * gains[STATE_OF(l)];
    STORE_RESULTS(values[u]);
  }
}
