// Adds `partials`, which is [2][slabs][parameter_count], up to the gradients of a norm's bias and scale, in a fixed
// order. A block takes COLUMNS parameters of both.

KERNEL {
  SHARED real meeting[2][THREADS];
  const index_t parameter = BLOCK_ID * COLUMNS + THREAD_ID % COLUMNS;
  const bool is_live = parameter < parameter_count;
  real sums[2] = {0, 0};
  for (index_t slab = THREAD_ID / COLUMNS; is_live && slab < slabs; slab += THREADS / COLUMNS)
    EACH(table, 2) sums[table] += partials[(table * slabs + slab) * parameter_count + parameter];
  EACH(table, 2) meeting[table][THREAD_ID] = sums[table];
  BARRIER();
  if (!is_live || THREAD_ID >= COLUMNS) return;
  for (int other = THREAD_ID + COLUMNS; other < THREADS; other += COLUMNS)
    EACH(table, 2) sums[table] += meeting[table][other];
#if HAS_DBIAS
  BLEND(dbias, parameter, sums[0]);
#endif
#if HAS_DSCALE
  BLEND(dscale, parameter, sums[1]);
#endif
}
