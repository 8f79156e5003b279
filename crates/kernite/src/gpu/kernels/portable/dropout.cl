// Dropout, by the same draws as the host's `draw_key` and `draw`. A second launch ADVANCES the count of draws.

#define GOLDEN_STEP 0x9e3779b97f4a7c15UL

DEVICE u64 scramble(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9UL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebUL;
  return bits ^ bits >> 31;
}

KERNEL {
#if ADVANCES
  state[1] = (i64)((u64)state[1] + 1);
#else
  if (GLOBAL_ID >= count) return;
  LOCATE_at(GLOBAL_ID);
  real values[LANES];
  LOAD_VECTOR(x, x_at, LANES, values);
  const u64 key = scramble(scramble((u64)state[0] + GOLDEN_STEP) + (u64)state[1] * GOLDEN_STEP);
  RAW_VECTOR(mask, LANES) kept;
  EACH(l, LANES) {
    kept.lane[l] = scramble(key + (u64)(position_at + l * position_lane) * GOLDEN_STEP) >> 32 >= threshold;
    values[l] = kept.lane[l] ? values[l] * kept_scale : 0;
  }
  BLEND_VECTOR(y, y_at, LANES, values);
  STORE_RAW(mask, mask_at, kept);
#endif
}
