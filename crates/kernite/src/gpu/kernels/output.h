// Where a convolution's sums go, and what happens to them on the way. Rows are numbered by four digits.

typedef struct {
  GLOBAL out_t* out;
  real alpha, beta, activation_coefficient;
  index_t rows, columns, column_stride, stride[4];
  Divisor size[3];
#if HAS_BIAS
  GLOBAL const bias_t* bias;
  index_t bias_stride;
#endif
#if HAS_RESIDUAL
  GLOBAL const residual_t* residual;
  real residual_scale;
  index_t residual_column, residual_stride[4];
#endif
} Output;

// `out` is negative for a row that does not exist.
typedef struct {
  index_t out, residual;
} Row;

#if HAS_BIAS
#define BIAS_OF(group) , bias + (group) * columns *bias_stride, bias_stride
#else
#define BIAS_OF(group)
#endif
#if HAS_RESIDUAL
#define RESIDUAL_OF(group) \
  , residual + (group) * residual_group, residual_scale, residual_column, { \
    residual_row0, residual_row1, residual_row2, residual_row3 \
  }
#else
#define RESIDUAL_OF(group)
#endif
#define OUTPUT_OF(group, split) \
  {out + (group) * out_group + (split) * out_split, \
   out_alpha, \
   out_beta, \
   activation_coefficient, \
   rows, \
   columns, \
   out_column, \
   {out_row0, out_row1, out_row2, out_row3}, \
   {row_size1, row_size2, row_size3} BIAS_OF(group) RESIDUAL_OF(group)}

DEVICE Row row_at(const Output* o, index_t d0, index_t d1, index_t d2, index_t d3, int exists) {
  Row row = {exists ? d0 * o->stride[0] + d1 * o->stride[1] + d2 * o->stride[2] + d3 * o->stride[3] : -1, 0};
#if HAS_RESIDUAL
  row.residual =
      d0 * o->residual_stride[0] + d1 * o->residual_stride[1] + d2 * o->residual_stride[2] + d3 * o->residual_stride[3];
#endif
  return row;
}

DEVICE Row row_numbered(const Output* o, index_t number) {
  const int exists = number < o->rows;
  const index_t d3 = take_digit(&number, o->size[2]), d2 = take_digit(&number, o->size[1]),
                d1 = take_digit(&number, o->size[0]);
  return row_at(o, number, d1, d2, d3, exists);
}

// The blend's share of the old value.
DEVICE real old_share(const Output* o, Row row, index_t column) {
  return o->beta * DECODE(out, o->out[row.out + column * o->column_stride]);
}

// Everything that follows the blend.
DEVICE real fused(const Output* o, Row row, index_t column, real value) {
#if HAS_BIAS
  value += DECODE(bias, o->bias[column * o->bias_stride]);
#endif
#if HAS_RESIDUAL
  value += o->residual_scale * DECODE(residual, o->residual[row.residual + column * o->residual_column]);
#endif
  return activate(value, o->activation_coefficient);
}

// Stores OUT_VECTOR sums that are neighbours in memory, if they exist.
DEVICE void store_sums(const Output* o, Row row, index_t column, real* sums) {
  if (row.out < 0 || column >= o->columns) return;
  GLOBAL out_t* out = o->out;
  const real out_alpha = o->alpha, out_beta = o->beta;
  const index_t at = row.out + column * o->column_stride;
  BLENDED_VECTOR(out, at, OUT_VECTOR, sums);
  EACH(i, OUT_VECTOR) {
    const Row own = {row.out, row.residual + (OUT_ALONG_ROWS ? i : 0)};
    sums[i] = fused(o, own, column + (OUT_ALONG_ROWS ? 0 : i), sums[i]);
  }
  STORE_VECTOR(out, at, OUT_VECTOR, sums);
}
