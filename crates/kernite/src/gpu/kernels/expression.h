// A pointwise expression. The host writes its STEPS, and lists its tensors in EACH_INPUT and its other arguments in
// EACH_CONSTANT. A kernel fetches the inputs of a vector of results, as early as it likes, and then evaluates each
// lane.
//
// An input `p` has `p_lanes` values for such a vector, which is 1 if it repeats. It `p_is_whole` if one load gets them.

#define DECLARE_CONSTANT(name) real name;
#define DECLARE_FETCHED(p) RAW_VECTOR(p, p##_lanes) p;
#define AFTER_COMMA(name) , name

// A struct of C cannot be empty.
typedef struct {
  char unused;
  EACH_CONSTANT(DECLARE_CONSTANT)
} Constants;

typedef struct {
  char unused;
  EACH_INPUT(DECLARE_FETCHED)
} Fetched;

#define CONSTANTS {0 EACH_CONSTANT(AFTER_COMMA)}

#define FETCH_INPUT(p, at, step, fetched) \
  if (p##_is_whole) { \
    LOAD_RAW(p, at, (fetched).p); \
  } else { \
    EACH(lane_, p##_lanes) (fetched).p.lane[lane_] = p[(at) + lane_ * (step)]; \
  }

#define STORED(p) fetched->p.lane[lane % p##_lanes]

#define real_Add(a, b) ((a) + (b))
#define real_Subtract(a, b) ((a) - (b))
#define real_Multiply(a, b) ((a) * (b))
#define real_Divide(a, b) ((a) / (b))
#define real_Remainder fmod
#define real_Power pow
#define real_Atan2 atan2
#define real_Minimum(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define real_Maximum(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define real_MinimumNumber(a, b) ((a) < (b) || (b) != (b) ? (a) : (b))
#define real_MaximumNumber(a, b) ((a) > (b) || (b) != (b) ? (a) : (b))
#define real_Less(a, b) ((a) < (b))
#define real_LessOrEqual(a, b) ((a) <= (b))
#define real_Equal(a, b) ((a) == (b))
#define real_NotEqual(a, b) ((a) != (b))

#define integer_Add(a, b) (i64)((u64)(a) + (u64)(b))
#define integer_Subtract(a, b) (i64)((u64)(a) - (u64)(b))
#define integer_Multiply(a, b) (i64)((u64)(a) * (u64)(b))
#define integer_Divide(a, b) ((b) == 0 ? 0 : (b) == -1 ? integer_Subtract(0, a) : (a) / (b))
#define integer_Remainder(a, b) ((b) == 0 || (b) == -1 ? 0 : (a) % (b))
#define integer_Minimum MIN
#define integer_Maximum MAX
#define integer_Less real_Less
#define integer_LessOrEqual real_LessOrEqual
#define integer_Equal real_Equal
#define integer_NotEqual real_NotEqual
#define integer_And(a, b) ((a) & (b))
#define integer_Or(a, b) ((a) | (b))
#define integer_Xor(a, b) ((a) ^ (b))
#define integer_ShiftLeft(a, b) (WITHIN(b, 64) ? (i64)((u64)(a) << ((b) & 63)) : 0)
#define integer_ShiftRight(a, b) ((a) >> (WITHIN(b, 64) ? (b) & 63 : 63))

DEVICE i64 integer_Power(i64 base, i64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  i64 power = 1;
  for (u64 rest = exponent; rest > 0; rest /= 2, base = integer_Multiply(base, base))
    if (rest % 2) power = integer_Multiply(power, base);
  return power;
}

// `result` is that of the operation whose epilogue this is.
DEVICE VALUE_TYPE evaluate(const Constants* constants, const Fetched* fetched, int lane, real result) { STEPS }
