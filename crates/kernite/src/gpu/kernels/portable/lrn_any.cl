// LRN with any window. A thread takes one element. Going backward, a first launch WRITES_PULLS for the second.

#define EACH_CHANNEL(i, down, up) for (index_t i = MAX(c - (down), 0); i < MIN(c + (up) + 1, channels); ++i)

KERNEL {
  index_t rest = GLOBAL_ID;
  if (rest >= count) return;
  const index_t inner = take_digit(&rest, inner_pixels), c = take_digit(&rest, runs);
  LOCATE_pixel(rest * inner_pixels.value + inner);
  real sum = 0;
  EACH_CHANNEL(i, below, above) {
    const real value = LOAD(x, x_pixel + i * x_c);
    sum += value * value;
  }
  const real base = k + weight * sum, own = LOAD(x, x_pixel + c * x_c);
#if BACKWARD
  const real direct = LOAD(dy, dy_pixel + c * dy_c) * damping(base, beta);
#if WRITES_PULLS
  pulls[GLOBAL_ID] = direct * own / base;
#else
  real pull = 0;
  EACH_CHANNEL(i, above, below) pull += pulls[GLOBAL_ID + (i - c) * inner_pixels.value];
  BLEND(out, out_pixel + c * out_c, direct - 2 * beta * weight * own * pull);
#endif
#else
  BLEND(out, out_pixel + c * out_c, own * damping(base, beta));
#endif
}
