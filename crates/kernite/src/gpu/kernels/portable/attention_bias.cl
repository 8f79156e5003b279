// The gradient of attention's bias. A block owns a tile of it, and visits in order every tile of scores that it was
// broadcast to. Along each axis either the blocks or the visits number 1.

KERNEL {
  SHARED real staged[MAX(STAGED_PRODUCT, OWN * OTHER)] ALIGNED(16);
  const int across = THREAD_ID % ACROSS, down = THREAD_ID / ACROSS;
  index_t example = BLOCK_ID;
  const int key_tile = (int)take_digit(&example, key_blocks), query_tile = (int)take_digit(&example, query_blocks);
  const index_t head = take_digit(&example, head_blocks);

  real sums[SIDE][SIDE];
  EACH_SCORE(r, c) sums[r][c] = 0;
  ROLLED_FOR(index_t visit = 0; visit < visits; ++visit) {
    index_t rest = visit;
    const int other = (key_tile + (int)take_digit(&rest, key_visits)) * OTHER;
    const int own = (query_tile + (int)take_digit(&rest, query_visits)) * OWN;
    const index_t h = head + take_digit(&rest, head_visits);
    const Example e = EXAMPLE(example + rest);
    const Draws draws = DRAWS(e, h);
    real scores[SIDE][SIDE];
    TILE_SCORE_GRADIENTS(scores, draws);
    EACH_SCORE(r, c) sums[r][c] += scores[r][c];
  }

  BARRIER();
  EACH_SCORE(r, c) staged[(down * SIDE + r) * OTHER + across * SIDE + c] = sums[r][c];
  BARRIER();
  const int rows = dbias_row ? OWN : 1, columns = dbias_column ? OTHER : 1;
  for (int item = THREAD_ID; item < rows * columns; item += THREADS) {
    const int row = item / columns, column = item % columns, i = query_tile * OWN + row, j = key_tile * OTHER + column;
    real total = 0;
    for (int r = row; r < OWN; r += rows)
      for (int c = column; c < OTHER; c += columns) total += staged[r * OTHER + c];
    if (i < query_longest && j < key_longest) STORE(dbias, SCORE_AT(dbias, example, head, i, j), total);
  }
}
