// One function of up to two inputs, element by element. Each thread moves BATCH vectors.

// An input that repeats along the innermost loop has one lane.
#define LANE(p, raw, l) (p##_alpha * DECODE(p, (raw).lane[(l) % p##_lanes]))

#define FILL(a, b) value
#define COPY(a, b) (a)
#define SQRT(a, b) sqrt(a)
#define COMPLEMENT(a, b) (1 - (a))
#if REAL_IS_INTEGER
#define ADD(a, b) (real)((u64)(a) + (u64)(b))
#define SUBTRACT(a, b) (real)((u64)(a) - (u64)(b))
#define MULTIPLY(a, b) (real)((u64)(a) * (u64)(b))
#else
#define ADD(a, b) ((a) + (b))
#define SUBTRACT(a, b) ((a) - (b))
#define MULTIPLY(a, b) ((a) * (b))
#endif
#define DIVIDE(a, b) ((a) / (b))
#define MINIMUM(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define MAXIMUM(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define MINIMUMNUMBER(a, b) ((a) < (b) || (b) != (b) ? (a) : (b))
#define MAXIMUMNUMBER(a, b) ((a) > (b) || (b) != (b) ? (a) : (b))
#define ACTIVATED(a, b) ACTIVATE(a)
#define GRADIENT(a, b) through_slope(a, SLOPE(b))
#define GRADIENT_FROM_OUTPUT(a, b) through_slope(a, SLOPE_FROM_OUTPUT(b))

KERNEL {
  const index_t first = BLOCK_ID * (THREADS * BATCH) + THREAD_ID;
  if (first >= count) return;
  index_t targets[BATCH];
#if INPUTS > 0
  RAW_VECTOR(a, a_lanes) as[BATCH];
#endif
#if INPUTS > 1
  RAW_VECTOR(b, b_lanes) bs[BATCH];
#endif
  EACH(u, BATCH) {
    LOCATE_at(first + u * THREADS < count ? first + u * THREADS : first);
    targets[u] = out_at;
#if INPUTS > 0
    LOAD_RAW(a, a_at, as[u]);
#endif
#if INPUTS > 1
    LOAD_RAW(b, b_at, bs[u]);
#endif
  }
  EACH(u, BATCH) {
    real results[LANES];
    EACH(l, LANES) results[l] = FUNCTION(LANE(a, as[u], l), LANE(b, bs[u], l));
    if (first + u * THREADS < count) BLEND_VECTOR(out, targets[u], LANES, results);
  }
}
