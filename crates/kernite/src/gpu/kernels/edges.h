// Loads near the edge of a tensor, where what does not exist is zero.

// `WITHIN` in one comparison, for a size that is not negative.
#if WIDE_INDEX
#define INSIDE(index, size) ((u64)(index) < (u64)(size))
#else
#define INSIDE(index, size) ((u32)(index) < (u32)(size))
#endif

#if IS_CUDA
// A lone half is loaded as a whole word, since merging it into a register of zeros would wait for it.
DEVICE u32 half_or_zero(const u16* from, bool exists) {
  u32 word = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
               : "+r"(word)
               : "l"(from), "r"((u32)exists));
  return word;
}

#define FETCH_OR_ZERO(p, at, exists, raw) \
  do { \
    EACH(q_, (int)sizeof((raw).b16) / 16) (raw).b16[q_] = make_uint4(0, 0, 0, 0); \
    if (sizeof((raw).lane) == 2) (raw).b4 = half_or_zero((const u16*)(p + (at)), exists); \
    else if (exists) LOAD_RAW(p, at, raw); \
  } while (0)
#else
#define FETCH_OR_ZERO(p, at, exists, raw) \
  do { \
    EACH(q_, (int)(sizeof((raw).lane) / sizeof(p##_t))) (raw).lane[q_] = 0; \
    if (exists) LOAD_RAW(p, at, raw); \
  } while (0)
#endif

#define LOAD_OR_ZERO(p, at, exists, lanes, values) \
  do { \
    RAW_VECTOR(p, lanes) maybe_; \
    FETCH_OR_ZERO(p, at, exists, maybe_); \
    EACH(lane_, lanes) (values)[lane_] = DECODE(p, maybe_.lane[lane_]); \
  } while (0)
