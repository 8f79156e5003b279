// Batches of 2-D images, which a filter is too: where their pixels are, and how results are stored in `out`.

// Each slice of a volume counts as an image.
#define ORIGIN(p, group, image, channel) \
  (p##_start + (group) * p##_g + (image) / p##_slices * p##_n + (image) % p##_slices * p##_d + (channel) * p##_c)

// Tiles are numbered by image, row and column. With dilation, neighbouring tiles interleave.
// Declares `image`, and the `top` and `left` of the tile in the tensor that has no padding.
#define LOCATE_TILE(number) \
  index_t image = (number), left = take_digit(&image, tiles_w), top = take_digit(&image, tiles_h); \
  const index_t phase_h = take_digit(&top, dilation_h), phase_w = take_digit(&left, dilation_w); \
  top = top * tile_step_h + phase_h; \
  left = left * tile_step_w + phase_w

#if HAS_BIAS
#define BIAS_AT(group, channel) +LOAD(bias, ((group) * out_channels + (channel)) * bias_step)
#else
#define BIAS_AT(group, channel)
#endif
#if HAS_RESIDUAL
#define RESIDUAL_AT(group, image, channel, row, column) \
  +residual_scale* LOAD(residual, ORIGIN(residual, group, image, channel) + (row) * residual_h + (column) * residual_w)
#else
#define RESIDUAL_AT(group, image, channel, row, column)
#endif

// Blends, finishes and stores OUT_CHANNELS neighbouring channels or OUT_COLUMNS neighbouring columns, if they exist.
#define STORE_RESULTS(group, image, channel, row, column, values) \
  do { \
    if ((row) < out_rows && (column) < out_columns) { \
      GLOBAL out_t* out_row_ = out + (ORIGIN(out, group, image, channel) + (row) * out_h); \
      GLOBAL out_t* out = out_row_; \
      const index_t at_ = (column) * out_w; \
      BLENDED_VECTOR(out, at_, OUT_CHANNELS * OUT_COLUMNS, values); \
      EACH(r_, OUT_CHANNELS * OUT_COLUMNS) \
        (values)[r_] = ACTIVATE((values)[r_] BIAS_AT(group, (channel) + r_ % OUT_CHANNELS) RESIDUAL_AT( \
            group, image, (channel) + r_ % OUT_CHANNELS, row, (column) + r_ % OUT_COLUMNS)); \
      STORE_VECTOR(out, at_, OUT_CHANNELS * OUT_COLUMNS, values); \
    } \
  } while (0)
