// Any reduction. The host names the TERM that each element gives, how two terms MEET, and the RESULT of their total.

#define ITSELF(v) (v)
#define MAGNITUDE(v) fabs(v)
#define SQUARE(v) ((v) * (v))
#define NEGATIVE(v) (-(v))
#define ONE_FOR_ZERO(v) ((v) == 0 ? 1 : (v))
#define MEAN(v) ((v) / terms)
#define ROOT(v) sqrt(v)

#define SUM(a, b) ((a) + (b))
#define SUM_OF_NOTHING 0
#define PRODUCT(a, b) ((a) * (b))
#define PRODUCT_OF_NOTHING 1
#define GREATEST(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define GREATEST_OF_NOTHING (-INFINITY)

#if FINDS_POSITION
typedef struct {
  real value;
  index_t position;
} State;

DEVICE State nothing() {
  const State state = {-INFINITY, (index_t)(WIDE_INDEX ? 0x7fffffffffffffff : 0x7fffffff)};
  return state;
}

DEVICE State combine(State a, State b) {
  const bool is_tie = a.value == b.value || (a.value != a.value && b.value != b.value);
  return (is_tie ? a.position < b.position : a.value > b.value || a.value != a.value) ? a : b;
}
#else
typedef struct {
  real value;
} State;

DEVICE State nothing() {
  const State state = {PASTE(MEET, _OF_NOTHING)};
  return state;
}

DEVICE State combine(State a, State b) {
  a.value = MEET(a.value, b.value);
  return a;
}
#endif

KERNEL {
  BEGIN_FOLD;
#if GATHERS
  EACH_BATCH {
    RAW_VECTOR(x, LANES) xs[BATCH], multipliers[BATCH];
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_RAW(x, AT(x), xs[u]);
#if HAS_FACTORS
      LOAD_RAW(factors, AT(factors), multipliers[u]);
#endif
    }
    // A batch is folded by itself first, which keeps the rounding of a long sum small.
    State parts[STATES];
    EACH(s, STATES) parts[s] = nothing();
    EACH(u, BATCH)
      if (EXISTS(u))
        EACH(l, LANES) {
          State term;
          term.value = TERM(DECODE(x, xs[u].lane[l]));
#if HAS_FACTORS
          term.value *= DECODE(factors, multipliers[u].lane[l]);
#endif
#if FINDS_POSITION
          LOCATE_ITEM(u);
          term.position = position_reduced + l * position_lane;
#endif
          parts[STATE_OF(l)] = combine(parts[STATE_OF(l)], term);
        }
    EACH(s, STATES) states[s] = combine(states[s], parts[s]);
  }
#endif
  EXCHANGE_STATES;
  if (FINISHES && is_leader)
    EACH(s, STATES) {
#if FINDS_POSITION
      y[y_kept + s * y_lane] = states[s].position;
#else
      BLEND(y, y_kept + s * y_lane, RESULT(states[s].value));
#endif
    }
}
