// The tables of a resizing. Along each axis, every result has the first of `taps` neighbouring pixels in `firsts`, and
// their weights. For the gradient, each pixel also has the range of the results that it goes into, in `users`.

#define OF_AXIS(name) (axis == 0 ? name##_d : axis == 1 ? name##_h : name##_w)

typedef struct {
  index_t size, taps, lowest;
  real stretch;
#if REAL_IS_F64
  real scale, offset;
#else
  // In units of 2^-32, with 32 more bits of the scale in `fine`: an f32 would lose the fraction of a large coordinate.
  i64 scale, offset;
  u32 fine;
#endif
} Sampling;

// The pixel at or before a result's coordinate, and the `fraction` past it.
DEVICE index_t locate(const Sampling* by, index_t result, real* fraction) {
#if REAL_IS_F64
  real at = result * by->scale + by->offset;
  if (EXCLUDES_OUTSIDE) at = CLAMP(at, -by->stretch / 2, by->size - 1 + by->stretch / 2);
  *fraction = at - floor(at);
  return (index_t)floor(at);
#else
  const i64 margin = (i64)(by->stretch * 0x1p31f);
  i64 at = result * by->scale + mul_hi((u32)result, by->fine) + by->offset;
  if (EXCLUDES_OUTSIDE) at = CLAMP(at, -margin, ((i64)(by->size - 1) << 32) + margin);
  *fraction = (u32)at * 0x1p-32f;
  return (index_t)(at >> 32);
#endif
}

DEVICE index_t first_pixel(const Sampling* by, index_t whole) {
  return CLAMP(whole + by->lowest, 0, by->size - by->taps);
}

// How many of the leading `results` start at `pixel` or before it, or after it if the coordinates fall.
DEVICE index_t leading(const Sampling* by, index_t results, index_t pixel) {
  index_t low = 0, high = results;
  while (low < high) {
    real fraction;
    const index_t middle = (low + high) / 2;
    if ((first_pixel(by, locate(by, middle, &fraction)) <= pixel) == (by->scale >= 0)) low = middle + 1;
    else high = middle;
  }
  return low;
}

DEVICE real weight_at(real distance, real a) {
  if (!IS_CUBIC) return fmax(1 - distance, (real)0);
  const real rest = fmax(2 - distance, (real)0);
  return distance < 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1 : a * (distance - 1) * rest * rest;
}

KERNEL {
  const int axis = GLOBAL_ID >= entries_w ? 2 : GLOBAL_ID >= entries_h ? 1 : 0;
  const index_t entry = GLOBAL_ID, own = entry - OF_AXIS(entries), reach = OF_AXIS(reach);
  Sampling by;
  by.size = OF_AXIS(pixels);
  by.taps = OF_AXIS(taps);
  by.lowest = MIN(1 - reach, 0);
  by.stretch = OF_AXIS(stretch);
  by.scale = OF_AXIS(scale);
  by.offset = OF_AXIS(offset);
#if !REAL_IS_F64
  by.fine = (u32)OF_AXIS(fine);
#endif

  if (own < OF_AXIS(results)) {
    real fraction, total = 0;
    const index_t whole = locate(&by, own, &fraction), first = first_pixel(&by, whole);
    GLOBAL real* row = weights + OF_AXIS(weights) + own * by.taps;
    firsts[entry] = (i32)first;
    for (index_t tap = 0; tap < by.taps; ++tap) row[tap] = 0;
    for (index_t tap = by.lowest; tap <= reach; ++tap) {
      if (EXCLUDES_OUTSIDE && reach > 0 && !WITHIN(whole + tap, by.size)) continue;
      const real weight = reach == 0 ? 1 : weight_at(fabs(tap - fraction) / by.stretch, coefficient);
      row[CLAMP(whole + tap, 0, by.size - 1) - first] += weight;
      total += weight;
    }
    // A division need not be exact, even by 1.
    if (total != 1)
      for (index_t tap = 0; tap < by.taps; ++tap) row[tap] /= total;
  }
#if IS_BACKWARD
  if (own < by.size) {
    const index_t a = leading(&by, OF_AXIS(results), own - by.taps), b = leading(&by, OF_AXIS(results), own);
    users[2 * entry] = (i32)MIN(a, b);
    users[2 * entry + 1] = (i32)MAX(a, b);
  }
#endif
}
