// Any pass of any convolution, with one thread for each result and no reuse. It takes what tiles cannot.

#define OFFSET(p, outer, channel, d, h, w) \
  ((outer) * p##_outer + group * p##_group + (channel) * p##_channel + (d) * p##_d + (h) * p##_h + (w) * p##_w)
#define FLIPPED(axis, tap) (flip ? window_##axis - 1 - (tap) : (tap))
#define MEETS(axis, position, tap) ((position) * stride_##axis + (tap) * dilation_##axis - pad_##axis)
#define IS_IN_X(d, h, w) (d >= 0 && d < input_d && h >= 0 && h < input_h && w >= 0 && w < input_w)

KERNEL {
  index_t number = GLOBAL_ID;
  if (number >= results) return;
  const index_t column = take_digit(&number, column_count), group = take_digit(&number, group_count);
  const index_t row_number = number;
  const index_t rw = take_digit(&number, row_size3), rh = take_digit(&number, row_size2),
                rd = take_digit(&number, row_size1);

  real sum[1] = {0};
#if IS_BACKWARD_FILTER
  for (index_t n = 0; n < batch; ++n)
    for (index_t od = 0; od < output_d; ++od) {
      real plane = 0;
      for (index_t oh = 0; oh < output_h; ++oh)
        for (index_t ow = 0; ow < output_w; ++ow) {
          const index_t d = MEETS(d, od, FLIPPED(d, rd)), h = MEETS(h, oh, FLIPPED(h, rh)),
                        w = MEETS(w, ow, FLIPPED(w, rw));
          if (IS_IN_X(d, h, w))
            plane += LOAD(a, OFFSET(x, n, number, d, h, w)) * LOAD(b, OFFSET(y, n, column, od, oh, ow));
        }
      sum[0] += plane;
    }
#else
  for (index_t td = 0; td < window_d; ++td)
    for (index_t th = 0; th < window_h; ++th)
      for (index_t tw = 0; tw < window_w; ++tw) {
#if IS_BACKWARD_DATA
        const index_t d = rd - MEETS(d, 0, td), h = rh - MEETS(h, 0, th), w = rw - MEETS(w, 0, tw);
        if (d < 0 || h < 0 || w < 0 || d % stride_d || h % stride_h || w % stride_w) continue;
        const index_t od = d / stride_d, oh = h / stride_h, ow = w / stride_w;
        if (od >= output_d || oh >= output_h || ow >= output_w) continue;
        for (index_t k = 0; k < filters; ++k)
          sum[0] += LOAD(a, OFFSET(y, number, k, od, oh, ow)) *
                    LOAD(b, OFFSET(f, k, column, FLIPPED(d, td), FLIPPED(h, th), FLIPPED(w, tw)));
#else
        const index_t d = MEETS(d, rd, td), h = MEETS(h, rh, th), w = MEETS(w, rw, tw);
        if (!IS_IN_X(d, h, w)) continue;
        for (index_t c = 0; c < channels; ++c)
          sum[0] += LOAD(a, OFFSET(x, number, c, d, h, w)) *
                    LOAD(b, OFFSET(f, column, c, FLIPPED(d, td), FLIPPED(h, th), FLIPPED(w, tw)));
#endif
      }
#endif
  const Output output = OUTPUT_OF(group, 0);
  store_sums(&output, row_numbered(&output, row_number), column, sum);
}
