// Attention for a few queries, which streams the keys and values once. A block takes ROWS rows, which are queries of
// heads that share their keys and values, and one split of the keys that they see. A TEAM of threads takes a key, and
// has ROUNDS keys on their way at a time. Each team keeps a softmax of its own, and they meet at the end.

#define TEAMS (THREADS / TEAM)
#define STEP (TEAMS * ROUNDS)
#define PIECES_OF(width) (((width) + TEAM * LANES - 1) / (TEAM * LANES))
#define KEY_PIECES PIECES_OF(WIDTH)
#define VALUE_PIECES PIECES_OF(VALUE_WIDTH)
#define COLUMN(piece) (((piece) * TEAM + member) * LANES)
#define KEY(first, round) ((first) + (round) * TEAMS + team)
#define PADDED_WIDTH (VALUE_PIECES * TEAM * LANES)
STATIC_ASSERT(THREADS % TEAM == 0 && TEAM <= 32, "a team is within a warp");

// Past an edge the last key or piece is read again. It then has no weight, or meets zeros, or is not stored.
#define FETCH(p, AT, width, raw, from) \
  EACH(round, ROUNDS) { \
    const int j_ = MIN(KEY(from, round), end - 1); \
    const index_t at_ = AT(e, first_head, j_); \
    EACH(piece, PIECES_OF(width)) \
      LOAD_RAW(p, at_ + MIN(COLUMN(piece), (width) - LANES) * p##_column, raw[round][piece]); \
  }

KERNEL {
  SHARED real shares[MAX(TEAMS * PADDED_WIDTH, IS_CUDA ? 0 : ROUNDS * ROWS * THREADS)];
  SHARED real team_greatest[TEAMS], team_totals[TEAMS];
  const int member = THREAD_ID % TEAM, team = THREAD_ID / TEAM;
  index_t rest = BLOCK_ID;
  const index_t first_row = take_digit(&rest, tiles) * ROWS, first_head = take_digit(&rest, groups) * sharing.value;
  const index_t split = take_digit(&rest, splits);
  const Example e = EXAMPLE(rest);

  int queries[ROWS];
  index_t row_heads[ROWS];
  Draws draws[ROWS];
  real factors[ROWS][KEY_PIECES][LANES], sums[ROWS][VALUE_PIECES][LANES], greatest[ROWS], totals[ROWS];
  EACH(r, ROWS) {
    index_t row = first_row + r;
    row_heads[r] = first_head + take_digit(&row, sharing), queries[r] = (int)row;
    draws[r] = DRAWS(e, row_heads[r]);
    greatest[r] = -(real)INFINITY, totals[r] = 0;
    EACH(piece, KEY_PIECES) {
      EACH(l, LANES) factors[r][piece][l] = 0;
      if (row < e.queries.count && COLUMN(piece) < WIDTH)
        LOAD_VECTOR(q, QUERY_AT(q, e, row_heads[r], row) + COLUMN(piece) * q_column, LANES, factors[r][piece]);
    }
    EACH(piece, VALUE_PIECES)
      EACH(l, LANES) sums[r][piece][l] = 0;
  }

  // The splits divide the keys that there are in this run, not the most that there could be.
  const Range range = keys_seen(e, queries[0], queries[ROWS - 1] + 1);
  const int each = (int)quotient(MAX(range.end - range.first, 0) + splits.value - 1, splits);
  const int share = (each + STEP - 1) / STEP * STEP, start = range.first + (int)split * share;
  const int end = MIN(start + share, range.end);
  // Each step fetches for the next. Left to fetch its own, the compiler would move each load down to its use.
  RAW_VECTOR(k, LANES) keys[ROUNDS][KEY_PIECES];
  RAW_VECTOR(v, LANES) values[ROUNDS][VALUE_PIECES];
  if (start < end) {
    FETCH(k, K_AT, WIDTH, keys, start)
    FETCH(v, V_AT, VALUE_WIDTH, values, start)
  }
  ROLLED_FOR(int first = start; first < end; first += STEP) {
    real scores[ROUNDS][ROWS];
    EACH(round, ROUNDS)
      EACH(r, ROWS) {
        real sum = 0;
        EACH(piece, KEY_PIECES)
          EACH(l, LANES) sum += factors[r][piece][l] * DECODE(k, keys[round][piece].lane[l]);
#if IS_CUDA
        UNROLLED_FOR(int apart = 1; apart < TEAM; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
        scores[round][r] = sum;
#else
        shares[(round * ROWS + r) * THREADS + THREAD_ID] = sum;
#endif
      }
    FETCH(k, K_AT, WIDTH, keys, first + STEP)
#if !IS_CUDA
    BARRIER();
    EACH(round, ROUNDS)
      EACH(r, ROWS) {
        scores[round][r] = 0;
        for (int other = 0; other < TEAM; ++other)
          scores[round][r] += shares[(round * ROWS + r) * THREADS + team * TEAM + other];
      }
    BARRIER();
#endif
    EACH(r, ROWS) {
      real raised = greatest[r];
      EACH(round, ROUNDS) {
        const int j = KEY(first, round);
        scores[round][r] = j < end ? SCORE(e, row_heads[r], queries[r], j, scores[round][r]) : -(real)INFINITY;
        raised = fmax(raised, scores[round][r]);
      }
      const real shift = shift_for(raised), fading = fast_exp(greatest[r] - shift);
      greatest[r] = raised, totals[r] *= fading;
      EACH(piece, VALUE_PIECES)
        EACH(l, LANES) sums[r][piece][l] *= fading;
      EACH(round, ROUNDS) {
        const real exponential = fast_exp(scores[round][r] - shift);
        const real weight = dropped(draws[r], queries[r], KEY(first, round), exponential);
        totals[r] += exponential;
        EACH(piece, VALUE_PIECES)
          EACH(l, LANES) sums[r][piece][l] += weight * DECODE(v, values[round][piece].lane[l]);
      }
    }
    FETCH(v, V_AT, VALUE_WIDTH, values, first + STEP)
  }

  // A part is a row's sums, its greatest score and its sum of exponentials.
  EACH(r, ROWS) {
    BARRIER();
    if (member == 0) team_greatest[team] = greatest[r];
    BARRIER();
    real raised = greatest[r];
    for (int other = 0; other < TEAMS; ++other) raised = fmax(raised, team_greatest[other]);
    const real fading = fast_exp(greatest[r] - shift_for(raised));
    if (member == 0) team_totals[team] = totals[r] * fading;
    EACH(piece, VALUE_PIECES)
      EACH(l, LANES) shares[team * PADDED_WIDTH + COLUMN(piece) + l] = sums[r][piece][l] * fading;
    BARRIER();
    const index_t part = ((e.number * heads.value + row_heads[r]) * query_longest + queries[r]) * splits.value + split;
    for (int column = THREAD_ID; column < VALUE_WIDTH + 2 && queries[r] < query_longest; column += THREADS) {
      real total = 0;
      for (int other = 0; other < TEAMS; ++other)
        total += column < VALUE_WIDTH ? shares[other * PADDED_WIDTH + column] : team_totals[other];
      parts[part * (VALUE_WIDTH + 2) + column] = column == VALUE_WIDTH ? raised : total;
    }
  }
}
