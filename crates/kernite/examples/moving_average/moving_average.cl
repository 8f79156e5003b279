// A block takes one chunk and a thread one run of it. The window's sum slides along the run, and starts from what the
// earlier runs added to the sum just before the chunk.

#define AT(i) ((i) >= 0 && (i) < n ? LOAD(x, i) : 0)
#define CHANGE(i) (AT((i) + radius) - AT((i) - radius - 1))

KERNEL {
  SHARED real shares[THREADS], changes[THREADS];
  const index_t chunk = BLOCK_ID * THREADS * run, start = chunk + THREAD_ID * run, end = MIN(start + run, n);
  real share = 0, change = 0;
  for (index_t i = MAX(chunk - radius - 1, 0) + THREAD_ID; i < MIN(chunk + radius, n); i += THREADS) share += AT(i);
  for (index_t i = start; i < end; ++i) change += CHANGE(i);
  shares[THREAD_ID] = share;
  changes[THREAD_ID] = change;
  BARRIER();

  real sum = 0;
  for (int t = 0; t < THREADS; ++t) sum += shares[t] + (t < THREAD_ID ? changes[t] : 0);
  for (index_t i = start; i < end; ++i) {
    sum += CHANGE(i);
    STORE(y, i, sum / (MIN(i + radius, n - 1) - MAX(i - radius, 0) + 1));
  }
}
