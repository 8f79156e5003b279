// Winograd's transforms of one tile in registers. The host compiles in each matrix, so that its zeros cost nothing.

// `to = NAME_MATRIX_H from transpose(NAME_MATRIX_W)`, from NAME_FROM_H x NAME_FROM_W values to NAME_TO_H x NAME_TO_W.
#define TRANSFORM(NAME, from, to) \
  do { \
    const real down_[NAME##_TO_H][NAME##_FROM_H] = NAME##_MATRIX_H, \
               along_[NAME##_TO_W][NAME##_FROM_W] = NAME##_MATRIX_W; \
    real between_[NAME##_FROM_H][NAME##_TO_W]; \
    EACH(i_, NAME##_FROM_H) \
      EACH(j_, NAME##_TO_W) { \
        between_[i_][j_] = -0.0f; \
        EACH(k_, NAME##_FROM_W) \
          if (along_[j_][k_] != 0) between_[i_][j_] += along_[j_][k_] * from[i_][k_]; \
      } \
    EACH(i_, NAME##_TO_H) \
      EACH(j_, NAME##_TO_W) { \
        to[i_][j_] = -0.0f; \
        EACH(k_, NAME##_FROM_H) \
          if (down_[i_][k_] != 0) to[i_][j_] += down_[i_][k_] * between_[k_][j_]; \
      } \
  } while (0)

// Declares `points`, the transform NAME of the tile of `p` whose first pixel is at `row` and `column`.
#define ANALYSE(NAME, p, group, channel, exists, row, column, points) \
  real points[NAME##_TO_H][NAME##_TO_W]; \
  { \
    real pixels_[NAME##_FROM_H][NAME##_FROM_W]; \
    const index_t origin_ = ORIGIN(p, group, image, channel); \
    EACH(y_, NAME##_FROM_H) \
      EACH(x_, NAME##_FROM_W) { \
        const index_t h_ = (row) + y_ * dilation_h.value, w_ = (column) + x_ * dilation_w.value; \
        const bool is_inside_ = (exists) & (image < p##_images) & INSIDE(h_, p##_rows) & INSIDE(w_, p##_columns); \
        pixels_[y_][x_] = is_inside_ ? LOAD(p, origin_ + h_ * p##_h + w_ * p##_w) : 0; \
      } \
    TRANSFORM(NAME, pixels_, points); \
  }

// Takes `points` back by the transform BACK, and stores the tile.
#define SYNTHESISE(points, group, image, channel, row, column) \
  do { \
    real pixels_[BACK_TO_H][BACK_TO_W]; \
    Fetched fetched_[BACK_TO_H][BACK_TO_W / OUT_COLUMNS]; \
    TRANSFORM(BACK, points, pixels_); \
    EACH(y_, BACK_TO_H) \
      EACH(x_, BACK_TO_W / OUT_COLUMNS) \
        FETCH_INPUTS(group, image, channel, (row) + y_ * out_spacing_h, (column) + x_ * OUT_COLUMNS * out_spacing_w, \
                     fetched_[y_][x_]); \
    EACH(y_, BACK_TO_H) \
      EACH(x_, BACK_TO_W / OUT_COLUMNS) \
        STORE_RESULTS(group, image, channel, (row) + y_ * out_spacing_h, (column) + x_ * OUT_COLUMNS * out_spacing_w, \
                      pixels_[y_] + x_ * OUT_COLUMNS, fetched_[y_][x_]); \
  } while (0)
