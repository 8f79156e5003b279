// Dropout, by the draws of `draws.h`. A second launch ADVANCES the count of draws.

KERNEL {
#if ADVANCES
  state[1] = (i64)((u64)state[1] + 1);
#else
  if (GLOBAL_ID >= count) return;
  LOCATE_at(GLOBAL_ID);
  real values[LANES];
  LOAD_VECTOR(x, x_at, LANES, values);
  const u64 key = draw_key((u64)state[0], (u64)state[1]);
  RAW_VECTOR(mask, LANES) kept;
  EACH(l, LANES) {
    kept.lane[l] = draw(key, (u64)(position_at + l * position_lane)) >= threshold;
    values[l] = kept.lane[l] ? values[l] * kept_scale : 0;
  }
  BLEND_VECTOR(y, y_at, LANES, values);
  STORE_RAW(mask, mask_at, kept);
#endif
}
