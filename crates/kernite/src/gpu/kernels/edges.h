// Loads near the edge of a tensor, where what does not exist is zero.

// `WITHIN` in one comparison, for a size that is not negative.
#if WIDE_INDEX
#define INSIDE(index, size) ((u64)(index) < (u64)(size))
#else
#define INSIDE(index, size) ((u32)(index) < (u32)(size))
#endif

// A lone half is loaded as a whole word, since merging it into a register of zeros would wait for it.
#define FETCH_OR_ZERO(p, at, exists, raw) do { \
    EACH(q_, (int)sizeof((raw).b16) / 16) (raw).b16[q_].x = (raw).b16[q_].y = (raw).b16[q_].z = (raw).b16[q_].w = 0; \
    if (IS_CUDA && sizeof((raw).lane) == 2) (raw).b4 = half_or_zero((GLOBAL const u16*)(p + (at)), exists); \
    else if (exists) LOAD_RAW(p, at, raw); \
  } while (0)

DEVICE u32 half_or_zero(GLOBAL const u16* from, bool exists) {
  u32 word = 0;
#if IS_CUDA
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }" : "+r"(word) : "l"(from), "r"((u32)exists));
#endif
  return word;
}

#define LOAD_OR_ZERO(p, at, exists, lanes, values) do { \
    RAW_VECTOR(p, lanes) maybe_; \
    FETCH_OR_ZERO(p, at, exists, maybe_); \
    EACH(lane_, lanes) (values)[lane_] = DECODE(p, maybe_.lane[lane_]); \
  } while (0)
