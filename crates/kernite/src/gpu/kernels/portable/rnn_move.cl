// Copies sequences or states between a tensor and rows. With MASKS, `padding` takes the place of what lies past an
// example's length, and without a source that of everything. Impossible lengths give NaN.

#define OFFSET(p) (time * p##_time + example * p##_example + direction * p##_direction + feature * p##_feature)

KERNEL {
  index_t time = GLOBAL_ID;
  if (time >= count) return;
  const index_t feature = take_digit(&time, vectors) * LANES, direction = take_digit(&time, directions);
  const index_t example = take_digit(&time, examples);
  real values[LANES];
  EACH(l, LANES) values[l] = padding;
#if HAS_SOURCE
  if (!MASKS || time < table[1 + example]) LOAD_VECTOR(from, OFFSET(from), LANES, values);
#endif
  EACH(l, LANES) values[l] = table[0] ? (real)NAN : values[l];
  BLEND_VECTOR(to, OFFSET(to), LANES, values);
}
