// The frame of a kernel in which each TEAM of threads holds a row, as HELD vectors in each thread. Neighbouring threads
// read neighbouring memory. So if the rows lie side by side, a vector has one element of each of STATES rows, and the
// teams are interleaved.

#define TEAMS (THREADS / TEAM)
#define MEMBER_STEP (IS_SIDE_BY_SIDE ? TEAMS : 1)
#define TEAM_STEP (IS_SIDE_BY_SIDE ? 1 : TEAM)
#define MEMBER (THREAD_ID / MEMBER_STEP % TEAM)
#define OWN_TEAM (THREAD_ID / TEAM_STEP % TEAMS)
#define STATES (IS_SIDE_BY_SIDE ? LANES : 1)
#define STATE_OF(l) ((l) % STATES)
#define CELL(s) (statistics_kept + (s) * statistics_lane)
#define AT(p) (p##_kept + p##_reduced)
#define LOCATE_ITEM(u) LOCATE_reduced((u) * TEAM + MEMBER)
#define EACH_HELD(u) \
  EACH(u, HELD) \
    if (is_live && (u) * TEAM + MEMBER < reduced_count)

STATIC_ASSERT(THREADS % TEAM == 0 && (TEAM & (TEAM - 1)) == 0, "teams fill a block, and halve down to one thread");

// Replaces each of `count` values with its team's sum. The whole block calls it, with `count * THREADS` reals to meet
// in. Those must stay as they are while the sums are in use, since PoCL may load a sum again after a later barrier.
DEVICE void sum_in_team(real* values, int count, IN_SHARED real* meeting) {
#if IS_CUDA && !IS_SIDE_BY_SIDE
  UNROLLED_FOR(int apart = MIN(TEAM, 32) / 2; apart > 0; apart /= 2)
    EACH(i, count) values[i] += __shfl_xor_sync(~0u, values[i], apart);
#if TEAM > 32
  BARRIER();
  if (THREAD_ID % 32 == 0)
    EACH(i, count) meeting[i * THREADS + THREAD_ID / 32] = values[i];
  BARRIER();
  EACH(i, count) {
    values[i] = 0;
    EACH(warp, TEAM / 32) values[i] += meeting[i * THREADS + THREAD_ID / TEAM * (TEAM / 32) + warp];
  }
#endif
#else
  BARRIER();
  EACH(i, count) meeting[i * THREADS + THREAD_ID] = values[i];
  BARRIER();
  for (int apart = TEAM / 2; apart > 0; apart /= 2) {
    if (MEMBER < apart)
      EACH(i, count) meeting[i * THREADS + THREAD_ID] += meeting[i * THREADS + THREAD_ID + apart * MEMBER_STEP];
    BARRIER();
  }
  EACH(i, count) values[i] = meeting[i * THREADS + OWN_TEAM * TEAM_STEP];
#endif
}
