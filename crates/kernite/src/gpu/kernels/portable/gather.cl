// Copies the rows of a table that a run of indices names. A thread takes one vector.

KERNEL {
  index_t row = GLOBAL_ID;
  if (row >= count) return;
  LOCATE_at(take_digit(&row, row_vectors));
#if HAS_START
  const i64 position = (i64)((u64)start[0] + (u64)row);
#else
  const i64 position = row;
#endif
  const i64 source = WITHIN(position, index_count) ? indices[position * index_step] : -1;
  real values[LANES];
  EACH(l, LANES) values[l] = 0;
  if (WITHIN(source, table_rows)) LOAD_VECTOR(table, source * table_step + table_at, LANES, values);
  BLEND_VECTOR(out, row * out_step + out_at, LANES, values);
}
