// Joins the parts that `attention_split.cl` leaves, in order. A thread takes one element of the output.

KERNEL {
  if (GLOBAL_ID >= count) return;
  index_t rest = GLOBAL_ID / VALUE_WIDTH;
  GLOBAL const real* row = parts + rest * splits * (VALUE_WIDTH + 2);
  const int column = (int)(GLOBAL_ID % VALUE_WIDTH), i = (int)take_digit(&rest, queries);
  const index_t h = take_digit(&rest, heads);
  const Example e = EXAMPLE(rest);
  real greatest = -(real)INFINITY, sum = 0, total = 0;
  for (index_t split = 0; split < splits; ++split)
    greatest = fmax(greatest, row[split * (VALUE_WIDTH + 2) + VALUE_WIDTH]);
  for (index_t split = 0; split < splits; ++split, row += VALUE_WIDTH + 2) {
    const real fading = fast_exp(row[VALUE_WIDTH] - shift_for(greatest));
    sum += fading * row[column], total += fading * row[VALUE_WIDTH + 1];
  }
  if (i < WRITTEN_QUERIES(e)) STORE(out, QUERY_AT(out, e, h, i) + column * out_column, total == 0 ? 0 : sum / total);
#if HAS_STATISTICS
  if (column == 0 && i < WRITTEN_STATISTICS(e)) statistics[STATISTIC_AT(e, h, i)] = shift_for(greatest) + log(total);
#endif
}
