// Fills `table` with whether the lengths are impossible, then each length, then if IS_PACKED each time's first row.
// Impossible lengths all become 0. With DROPS it also draws dropout's key. One block does it all.

#if HAS_LENGTHS
#define GIVEN(example) ((i64)lengths[(example) * lengths_step])
#else
#define GIVEN(example) ((i64)steps)
#endif

KERNEL {
  SHARED i64 totals[THREADS];
  // A total of -1 stands for an impossible length.
  i64 total = 0;
  for (index_t example = THREAD_ID; example < batch && total >= 0; example += THREADS) {
    const i64 length = GIVEN(example), most = IS_PACKED && example > 0 ? MIN(GIVEN(example - 1), steps) : steps;
    total = length < 0 || length > most ? -1 : total + length;
  }
  totals[THREAD_ID] = total;
  BARRIER();
  total = 0;
  for (int thread = 0; thread < THREADS && total >= 0; ++thread)
    total = totals[thread] < 0 ? -1 : total + totals[thread];
  const bool is_possible = IS_PACKED ? total == rows : total >= 0;

  if (THREAD_ID == 0) table[0] = !is_possible;
  for (index_t example = THREAD_ID; example < batch; example += THREADS) {
    table[1 + example] = is_possible ? (i32)GIVEN(example) : 0;
  }
#if IS_PACKED
  for (index_t time = THREAD_ID; time < steps; time += THREADS) {
    index_t start = 0;
    for (index_t example = 0; example < batch && is_possible; ++example) start += (index_t)MIN(GIVEN(example), time);
    table[1 + batch + time] = (i32)start;
  }
#endif
#if DROPS
  if (THREAD_ID == 0) {
    const u64 drawn = draw_key((u64)state[0], (u64)state[1]);
    state[1] = (i64)((u64)state[1] + 1);
    key[0] = (i32)(u32)drawn;
    key[1] = (i32)(u32)(drawn >> 32);
  }
#endif
}
