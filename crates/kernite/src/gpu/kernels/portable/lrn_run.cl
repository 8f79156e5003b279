// LRN with a small window. A thread takes RUN channels of one pixel, and holds their neighbours in registers too.

#define BELOW ((WINDOW - 1) / 2)
#define ABOVE (WINDOW / 2)
#define WHOLE_VECTORS(channels) (((channels) + LANES - 1) / LANES * LANES)
// The channels on each side of the run that are read from x, and from dy.
#define X_MARGIN WHOLE_VECTORS(BACKWARD ? WINDOW - 1 : ABOVE)
#define DY_MARGIN WHOLE_VECTORS(ABOVE)

// Channels that do not exist are zeros.
#define LOAD_RUN(p, margin, values) \
  real values[RUN + 2 * (margin)]; \
  EACH(v, (RUN + 2 * (margin)) / LANES) { \
    const index_t c = first + v * LANES - (margin); \
    LOAD_OR_ZERO(p, p##_pixel + c * p##_c, INSIDE(c, channels), LANES, values + v * LANES); \
  }

DEVICE real base_at(const real* centre, real k, real weight) {
  real sum = 0;
  EACH(t, WINDOW) sum += centre[t - BELOW] * centre[t - BELOW];
  return k + weight * sum;
}

KERNEL {
  index_t rest = GLOBAL_ID;
  if (rest >= count) return;
  const index_t inner = take_digit(&rest, inner_pixels), first = take_digit(&rest, runs) * RUN;
  LOCATE_pixel(rest * inner_pixels.value + inner);
  LOAD_RUN(x, X_MARGIN, xs);
  real results[RUN];
#if BACKWARD
  LOAD_RUN(dy, DY_MARGIN, dys);
  // A channel is in the windows from ABOVE below it to BELOW above it.
  real direct[RUN + WINDOW - 1], pulls[RUN + WINDOW - 1];
  EACH(j, RUN + WINDOW - 1) {
    const real base = base_at(xs + X_MARGIN - ABOVE + j, k, weight);
    direct[j] = dys[DY_MARGIN - ABOVE + j] * damping(base, beta);
    pulls[j] = INSIDE(first - ABOVE + j, channels) ? direct[j] * xs[X_MARGIN - ABOVE + j] * reciprocal(base) : 0;
  }
  EACH(i, RUN) {
    real pull = 0;
    EACH(t, WINDOW) pull += pulls[i + t];
    results[i] = direct[i + ABOVE] - 2 * beta * weight * xs[X_MARGIN + i] * pull;
  }
#else
  EACH(i, RUN) results[i] = xs[X_MARGIN + i] * damping(base_at(xs + X_MARGIN + i, k, weight), beta);
#endif
  EACH(v, RUN / LANES) {
    const index_t c = first + v * LANES;
    if (c < channels) BLEND_VECTOR(out, out_pixel + c * out_c, LANES, results + v * LANES);
  }
}
