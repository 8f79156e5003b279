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

#define FETCH_AT_PIXEL(p) \
  FETCH_INPUT(p, \
              p##_has_pixels ? ORIGIN(p, group_, image_, channel_) + row_ * p##_h + column_ * p##_w \
                             : group_ * p##_g + channel_ * p##_c, \
              OUT_CHANNELS > 1 ? p##_c : p##_w, fetched_)

// Blends, evaluates and stores OUT_CHANNELS neighbouring channels or OUT_COLUMNS neighbouring columns, if they exist.
#define STORE_RESULTS(group, image, channel, row, column, values) \
  do { \
    if ((row) < out_rows && (column) < out_columns) { \
      const index_t group_ = (group), image_ = (image), channel_ = (channel), row_ = (row), column_ = (column); \
      const Constants constants_ = CONSTANTS; \
      Fetched fetched_; \
      EACH_INPUT(FETCH_AT_PIXEL); \
      GLOBAL out_t* out_row_ = out + (ORIGIN(out, group, image, channel) + (row) * out_h); \
      GLOBAL out_t* out = out_row_; \
      const index_t at_ = (column) * out_w; \
      BLENDED_VECTOR(out, at_, OUT_CHANNELS * OUT_COLUMNS, values); \
      EACH(r_, OUT_CHANNELS * OUT_COLUMNS) (values)[r_] = evaluate(&constants_, &fetched_, r_, (values)[r_]); \
      STORE_VECTOR(out, at_, OUT_CHANNELS * OUT_COLUMNS, values); \
    } \
  } while (0)
