// An expression, element by element. Each thread moves BATCH vectors.

#define FETCH(p) FETCH_INPUT(p, p##_at, 0, fetched[u])

KERNEL {
  const index_t first = BLOCK_ID * (THREADS * BATCH) + THREAD_ID;
  if (first >= count) return;
  const Constants constants = CONSTANTS;
  index_t targets[BATCH];
  Fetched fetched[BATCH];
  EACH(u, BATCH) {
    LOCATE_at(first + u * THREADS < count ? first + u * THREADS : first);
    targets[u] = out_at;
    EACH_INPUT(FETCH);
  }
  EACH(u, BATCH) {
    VALUE_TYPE results[LANES];
    EACH(l, LANES) results[l] = evaluate(&constants, &fetched[u], l, 0);
    if (first + u * THREADS >= count) continue;
#ifdef OUT_LEAST
    // Integers do not pass through a real, which may be too narrow for them.
    RAW_VECTOR(out, LANES) integers;
    EACH(l, LANES) integers.lane[l] = CLAMP(results[l], OUT_LEAST, OUT_MOST);
    STORE_RAW(out, targets[u], integers);
#else
    BLEND_VECTOR(out, targets[u], LANES, results);
#endif
  }
}
