// Where a product's sums go, through the blend and then the epilogue. Rows are numbered by four digits.

// `step` is the stride between the lanes of a vector.
#define DECLARE_LAYOUT(p) \
  struct { \
    GLOBAL const p##_t* start; \
    index_t step, column_stride, stride[4], group_stride; \
  } p;
#define DECLARE_OFFSET(p) index_t p;

typedef struct {
  GLOBAL out_t* out;
  real alpha, beta;
  index_t rows, columns, group, column_stride, stride[4];
  Divisor size[3];
  Constants constants;
  EACH_INPUT(DECLARE_LAYOUT)
} Output;

// The offset of a row in each tensor. `out` is negative for a row that does not exist, and the others are then 0.
typedef struct {
  index_t out;
  EACH_INPUT(DECLARE_OFFSET)
} Row;

// clang-format off
#define LAYOUT(p) , {p, p##_step, p##_column, {p##_row0, p##_row1, p##_row2, p##_row3}, p##_group}
#define OUTPUT_OF(group, split) \
  {out + (group) * out_group + (split) * out_split, out_alpha, out_beta, rows, columns, group, out_column, \
   {out_row0, out_row1, out_row2, out_row3}, {row_size1, row_size2, row_size3}, CONSTANTS EACH_INPUT(LAYOUT)}
// clang-format on

#define ROW_OFFSET(stride) (d0 * (stride)[0] + d1 * (stride)[1] + d2 * (stride)[2] + d3 * (stride)[3])
#define INPUT_OFFSET(p) , exists&& p##_has_rows ? ROW_OFFSET(o->p.stride) : 0

DEVICE Row row_at(const Output* o, index_t d0, index_t d1, index_t d2, index_t d3, int exists) {
  const Row row = {exists ? ROW_OFFSET(o->stride) : -1 EACH_INPUT(INPUT_OFFSET)};
  return row;
}

DEVICE Row row_numbered(const Output* o, index_t number) {
  const int exists = number < o->rows;
  const index_t d3 = take_digit(&number, o->size[2]), d2 = take_digit(&number, o->size[1]),
                d1 = take_digit(&number, o->size[0]);
  return row_at(o, number, d1, d2, d3, exists);
}

// The stride between columns is known where they are the lanes of a whole vector.
#define INPUT_AT(o, p, row, column) \
  ((o)->p.start + ((o)->group * (o)->p.group_stride + (row).p + \
                   (column) * (!OUT_ALONG_ROWS && p##_is_whole && p##_lanes > 1 ? 1 : (o)->p.column_stride)))
#define FETCH_AT_ROW(p) \
  { \
    GLOBAL const p##_t* p = INPUT_AT(o, p, row, column); \
    FETCH_INPUT(p, 0, o->p.step, *fetched) \
  }

// Stores OUT_VECTOR sums that are neighbours in memory, if they exist.
DEVICE void store_sums(const Output* o, Row row, index_t column, real* sums) {
  if (row.out < 0 || column >= o->columns) return;
  Fetched inputs, *fetched = &inputs;
  EACH_INPUT(FETCH_AT_ROW);
  GLOBAL out_t* out = o->out;
  const real out_alpha = o->alpha, out_beta = o->beta;
  const index_t at = row.out + column * o->column_stride;
  BLENDED_VECTOR(out, at, OUT_VECTOR, sums);
  EACH(i, OUT_VECTOR) sums[i] = evaluate(&o->constants, fetched, i, sums[i]);
  STORE_VECTOR(out, at, OUT_VECTOR, sums);
}
