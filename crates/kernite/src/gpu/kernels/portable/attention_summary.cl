// What the backward pass needs of each query: `deltas`, the product of the output and its gradient, and `shifts`, which
// turn scores into probabilities. A row with nothing kept, or past the example's end, gets 0 and infinity.
// A TEAM of threads takes a row. The kernel also clears the `marks` by which a later one orders its sums.

KERNEL {
  SHARED real shares[THREADS];
  const index_t item = GLOBAL_ID / TEAM;
  const int member = THREAD_ID % TEAM;
  index_t rest = MIN(item, items - 1);
  const int i = (int)take_digit(&rest, pitch);
  const index_t h = take_digit(&rest, heads);
  const Example e = EXAMPLE(rest);
  const bool exists = i < e.queries.count;
  const real statistic = exists ? LOAD(statistics, STATISTIC_AT(e, h, i)) : -(real)INFINITY;
  const bool counts = statistic != -(real)INFINITY;
  real sum = 0;
  for (int column = member * LANES; exists && column < VALUE_WIDTH; column += TEAM * LANES) {
    real outputs[LANES], gradients[LANES];
    LOAD_VECTOR(out, QUERY_AT(out, e, h, i) + column * out_column, LANES, outputs);
    LOAD_VECTOR(dout, QUERY_AT(dout, e, h, i) + column * dout_column, LANES, gradients);
    EACH(l, LANES) sum += outputs[l] * gradients[l];
  }
  shares[THREAD_ID] = sum;
  BARRIER();
  if (GLOBAL_ID < mark_count) marks[GLOBAL_ID] = 0;
  if (member == 0 && item < items) {
    for (int other = 1; other < TEAM; ++other) sum += shares[THREAD_ID + other];
    deltas[item] = counts ? sum : 0;
    shifts[item] = counts ? statistic : (real)INFINITY;
  }
}
