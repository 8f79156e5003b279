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
DEVICE real under(Chance of, real exponent) { return ldexp(of.mantissa, (int)CLAMP(of.exponent - exponent, -2000, 8)); }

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
#define PATH(direction, step, state) (2 * ((((direction) * batch + example) * kept + (step) % kept) * states + (state)))
#define CHANCE_AT(at) chance(paths[at], paths[(at) + 1])

// Replaces `value` with `meet(a, b)` over the block, in a fixed order.
#define OVER_BLOCK(value, meet) \
  { \
    exchange[THREAD_ID] = value; \
    for (int half_of = THREADS / 2; half_of > 0; half_of /= 2) { \
      BARRIER(); \
      if (THREAD_ID < half_of) exchange[THREAD_ID] = meet(exchange[THREAD_ID], exchange[THREAD_ID + half_of]); \
    } \
    BARRIER(); \
    value = exchange[0]; \
    BARRIER(); \
  }
#define PLUS(a, b) ((a) + (b))
