// What the kernels of the CTC loss share.

// A mantissa, and an exponent of 2. That of no chance at all is NEVER.
typedef struct {
  real mantissa, exponent;
} Chance;

DEVICE Chance chance(real mantissa, real exponent) {
  const Chance made = {mantissa, exponent};
  return made;
}

// The mantissa that it has under another exponent.
DEVICE real under(Chance of, real exponent) {
#if REAL_IS_F64
  return ldexp(of.mantissa, (int)CLAMP(of.exponent - exponent, -2000, 8));
#else
  return of.mantissa * float_from_bits((u32)((int)fmin(fmax(of.exponent - exponent, -127.0f), 8.0f) + 127) << 23);
#endif
}

DEVICE Chance sum_of(Chance a, Chance b, Chance c) {
  const real exponent = fmax(fmax(a.exponent, b.exponent), c.exponent);
  return chance(under(a, exponent) + under(b, exponent) + under(c, exponent), exponent);
}

DEVICE Chance times(Chance a, Chance b) {
  int carry;
  const real mantissa = frexp(a.mantissa * b.mantissa, &carry);
  return chance(mantissa, fmax(a.exponent + b.exponent + carry, (real)NEVER));
}

// A NaN stays in the mantissa.
DEVICE Chance of_logarithm(real logarithm) {
  const real power = fmax(logarithm * (real)LOG2_E, (real)NEVER), whole = rint(power);
  return chance(logarithm == logarithm ? exp2(power - whole) : logarithm, whole);
}

#define LOGIT(time, kind) LOAD(logits, (time) * logits_time + example * logits_example + (kind) * logits_class)
#define NORMALISER(time, which) normalisers[2 * ((time) * batch + example) + (which)]
#define LOG_SOFTMAX(time, kind) (LOGIT(time, kind) - NORMALISER(time, 0) - NORMALISER(time, 1))

// A row for each direction, example and kept step. Going back, the states and the steps are numbered from the end.
#define PATH(direction, step, state) \
  (2 * ((((direction) * batch + example) * kept + (HAS_GRADIENT ? (step) : (step) % 2)) * states + (state)))
#define CHANCE_AT(at) chance(paths[at], paths[(at) + 1])

// A TEAM of neighbouring threads takes one step of one example. Spare teams take the last again.
#define MEMBER (THREAD_ID % TEAM)
#define LOCATE_ROW \
  const bool is_spare = GLOBAL_ID / TEAM >= steps * batch; \
  const index_t row = is_spare ? steps * batch - 1 : GLOBAL_ID / TEAM, time = row / batch, example = row % batch

// Replaces `value` with `meet(a, b)` over the team, in a fixed order. Each use needs THREADS reals of its own to
// `exchange` in, since PoCL may load the result again after a later barrier.
#if IS_CUDA && TEAM <= 32
#define OVER_TEAM(value, meet, exchange) \
  UNROLLED_FOR(int apart = TEAM / 2; apart > 0; apart /= 2) value = meet(value, __shfl_xor_sync(~0u, value, apart))
#else
#define OVER_TEAM(value, meet, exchange) \
  { \
    exchange[THREAD_ID] = value; \
    for (int half_of = TEAM / 2; half_of > 0; half_of /= 2) { \
      BARRIER(); \
      if (MEMBER < half_of) exchange[THREAD_ID] = meet(exchange[THREAD_ID], exchange[THREAD_ID + half_of]); \
    } \
    BARRIER(); \
    value = exchange[THREAD_ID - MEMBER]; \
    BARRIER(); \
  }
#endif
#define PLUS(a, b) ((a) + (b))
