// A norm whose rows fit the registers of a team, so that memory is crossed once.

KERNEL {
  SHARED real meeting[3 * THREADS];
  const index_t row = BLOCK_ID * TEAMS + THREAD_ID / TEAM;
  const bool is_live = row < kept_count;
  LOCATE_kept(is_live ? row : 0);
  DECLARE_TERMS(HELD);
  EACH_HELD(u) {
    LOCATE_ITEM(u);
    LOAD_TERMS(u);
  }
  real values[HELD][LANES], centre = 0;
  EACH_HELD(u) {
    EACH(l, LANES) centre += values[u][l] = SUMMED(u, l);
#if HAS_SUM
    LOCATE_ITEM(u);
    STORE_VECTOR(sum, AT(sum), LANES, values[u]);
#endif
  }
  if (IS_CENTERED) sum_in_team(&centre, 1, meeting);
  centre = IS_CENTERED ? centre * share : 0;

  // The squares of the distances from that centre, and the distances, which give what rounding took from the mean.
  real sums[2] = {0, 0};
  EACH_HELD(u) {
    EACH(l, LANES) {
      values[u][l] -= centre;
      sums[0] += values[u][l] * values[u][l];
      sums[1] += values[u][l];
    }
  }
  sum_in_team(sums, IS_CENTERED ? 2 : 1, meeting + THREADS);
  const real miss = IS_CENTERED ? sums[1] * share : 0, variance = sums[0] * share - miss * miss;
  const real gain = rsqrt((variance < 0 ? 0 : variance) + epsilon);
#if SAVES
  if (is_live && MEMBER == 0) {
    mean[statistics_kept] = centre + miss;
    inverse[statistics_kept] = gain;
  }
#endif

  const Constants constants = CONSTANTS;
  EACH_HELD(u) {
    LOCATE_ITEM(u);
    EACH(l, LANES) values[u][l] = (values[u][l] - miss) * gain;
    STORE_RESULTS(values[u]);
  }
}
