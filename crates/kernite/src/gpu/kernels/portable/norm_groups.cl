// Joins what each of a group's `sharers` channels has in `cells`: moments going forward, and going backward the sums of
// the gradient. A team takes a group.

#define EACH_CHANNEL(c) for (index_t c = MEMBER; is_live && c < sharers; c += TEAM)

KERNEL {
  SHARED real meeting[2 * THREADS];
  const index_t own = BLOCK_ID * TEAMS + OWN_TEAM, first = own * sharers;
  const bool is_live = first < cell_count;
  real sums[2] = {0, 0};
#if IS_BACKWARD
  EACH_CHANNEL(c) {
#if HAS_SCALE
    const real weight = LOAD(scale, own % groups * sharers + c);
#else
    const real weight = 1;
#endif
    EACH(i, 2) sums[i] += weight * cells[i * cell_count + first + c];
  }
  sum_in_team(sums, 2, meeting);
  if (is_live && MEMBER == 0)
    EACH(i, 2) group_sums[2 * own + i] = sums[i] / sharers;
#else
  // Each channel's mean is measured from its own pivot, and the group's from that of its first channel.
#define DISTANCE(c) (cells[first + (c)] - cells[first] + cells[cell_count + first + (c)])
  EACH_CHANNEL(c) sums[0] += DISTANCE(c);
  sum_in_team(sums, 1, meeting);
  const real centre = sums[0] / sharers;
  EACH_CHANNEL(c)
    sums[1] += cells[2 * cell_count + first + c] + points * (DISTANCE(c) - centre) * (DISTANCE(c) - centre);
  sum_in_team(sums + 1, 1, meeting + THREADS);
  if (is_live && MEMBER == 0) {
    mean[own] = cells[first] + centre;
    inverse[own] = rsqrt(sums[1] * share + epsilon);
  }
#endif
}
