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
  if (!p##_has_pixels || exists_) { \
    const index_t at_ = p##_has_pixels ? ORIGIN(p, group_, image_, channel_) + row_ * p##_h + column_ * p##_w \
                                       : group_ * p##_g + channel_ * p##_c; \
    FETCH_INPUT(p, at_, OUT_CHANNELS > 1 ? p##_c : p##_w, inputs_) \
  }

// What the epilogue reads for one STORE_RESULTS. No load moves above a store, so a tile is best fetched all at once.
#define FETCH_INPUTS(group, image, channel, row, column, fetched) \
  do { \
    const index_t group_ = (group), image_ = (image), channel_ = (channel), row_ = (row), column_ = (column); \
    const bool exists_ = INSIDE(row_, out_rows) & (column_ < out_columns); \
    Fetched inputs_ = {0}; \
    EACH_INPUT(FETCH_AT_PIXEL); \
    fetched = inputs_; \
  } while (0)

// Blends, evaluates and stores OUT_CHANNELS neighbouring channels or OUT_COLUMNS neighbouring columns, if they exist.
#define STORE_RESULTS(group, image, channel, row, column, values, fetched) \
  do { \
    if ((row) < out_rows && (column) < out_columns) { \
      const Constants constants_ = CONSTANTS; \
      GLOBAL out_t* out_row_ = out + (ORIGIN(out, group, image, channel) + (row) * out_h); \
      GLOBAL out_t* out = out_row_; \
      const index_t at_ = (column) * out_w; \
      BLENDED_VECTOR(out, at_, OUT_CHANNELS * OUT_COLUMNS, values); \
      EACH(r_, OUT_CHANNELS * OUT_COLUMNS) (values)[r_] = evaluate(&constants_, &(fetched), r_, (values)[r_]); \
      STORE_VECTOR(out, at_, OUT_CHANNELS * OUT_COLUMNS, values); \
    } \
  } while (0)
