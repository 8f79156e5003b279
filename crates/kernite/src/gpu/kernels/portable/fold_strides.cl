// Moves the stride phases of an image, or of a filter, into channels, or back again.
//
// folded[n, position, (phase, channel)] = plain[n, channel, position * stride + phase - pad], and 0 where there is
// none. The folded tensor is gapless and channels-last, with FOLDED_CHANNELS in each pixel.

#define PLAIN_AT(n, channel, d, h, w) \
  ((n) * plain_outer + (channel) * plain_channel + (d) * plain_d + (h) * plain_h + (w) * plain_w)
#define IS_WITHIN(position, size) ((position) >= 0 && (position) < (size))

KERNEL {
  index_t n = GLOBAL_ID;
  if (n >= items) return;
#if UNFOLDS
  // A thread takes all the channels of one plain pixel.
  const index_t w = take_digit(&n, size_w), h = take_digit(&n, size_h), d = take_digit(&n, size_d);
  const index_t at_d = d + pad_d, at_h = h + pad_h, at_w = w + pad_w;
  const int phase = (at_d % STRIDE_D * STRIDE_H + at_h % STRIDE_H) * STRIDE_W + at_w % STRIDE_W;
  const index_t pixel =
      ((n * folded_d.value + at_d / STRIDE_D) * folded_h.value + at_h / STRIDE_H) * folded_w.value + at_w / STRIDE_W;
  const int exists =
      at_d / STRIDE_D < folded_d.value && at_h / STRIDE_H < folded_h.value && at_w / STRIDE_W < folded_w.value;
  real values[CHANNELS];
  EACH(c, CHANNELS) values[c] = exists ? LOAD(folded, pixel * FOLDED_CHANNELS + phase * CHANNELS + c) : 0;
  EACH(c, CHANNELS) BLEND(plain, plain_start + PLAIN_AT(n, c, d, h, w), values[c]);
#else
  // A thread makes one folded pixel.
  const index_t pixel = n;
  const index_t w = take_digit(&n, folded_w) * STRIDE_W - pad_w, h = take_digit(&n, folded_h) * STRIDE_H - pad_h,
                d = take_digit(&n, folded_d) * STRIDE_D - pad_d;
  const index_t corner = plain_start + PLAIN_AT(n, 0, d, h, w);
  RAW_VECTOR(folded, VECTOR) vectors[FOLDED_CHANNELS / VECTOR];
  EACH(i, FOLDED_CHANNELS) {
    const int phase = i / CHANNELS, pw = phase % STRIDE_W, ph = phase / STRIDE_W % STRIDE_H,
              pd = phase / (STRIDE_W * STRIDE_H);
    const int exists = pd < STRIDE_D && IS_WITHIN(d + pd, size_d.value) && IS_WITHIN(h + ph, size_h.value) &&
                       IS_WITHIN(w + pw, size_w.value);
    vectors[i / VECTOR].lane[i % VECTOR] = exists ? plain[corner + PLAIN_AT(0, i % CHANNELS, pd, ph, pw)] : 0;
  }
  EACH(i, FOLDED_CHANNELS / VECTOR) STORE_RAW(folded, pixel * FOLDED_CHANNELS + i * VECTOR, vectors[i]);
#endif
}
