// One of attention's results: the output, or the gradient of q, k or v. Each is a sum of the rows of a SOURCE, weighted
// by something made from the scores. A block owns rows of the RESULT, so no sum is shared between blocks.

// A thread has PIECES runs of RUN neighbours in each of its rows of the result.
#define RUN MIN(4, (RESULT_WIDTH + ACROSS - 1) / ACROSS)
#define PIECES ((RESULT_WIDTH + ACROSS * RUN - 1) / (ACROSS * RUN))
#define COLUMN(c) (((c) / RUN * ACROSS + across) * RUN + (c) % RUN)
#define PADDED_WIDTH ((PIECES * ACROSS * RUN + LANES - 1) / LANES * LANES)
// The rows of the source that are staged at a time.
#define BATCH MIN(OTHER, (PADDED_WIDTH <= 64 ? 32 : PADDED_WIDTH <= 128 ? 16 : 8))
// These expand the tensor's name before it is pasted.
#define HELD_SOURCE(p) HELD(p, held, BATCH, PADDED_WIDTH)
#define FETCH_SOURCE(p, first) FETCH(p, held, BATCH, PADDED_WIDTH, other + (first), other + OTHER, 0)
#define STAGE_SOURCE(p) STAGE(p, held, BATCH, PADDED_WIDTH, 0, PADDED_WIDTH, 1)
#if OWNS_KEYS
#define STORE_RESULT(p, row, column, value) STORE(p, KEY_AT(p, e, own_head, row) + (column) * PASTE(p, _column), value)
#else
#define STORE_RESULT(p, row, column, value) \
  STORE(p, QUERY_AT(p, e, own_head, row) + (column) * PASTE(p, _column), value)
#endif

// Joins what the threads of each row hold, in order, and gives it to them all.
#define ACROSS_ROWS(values, join) \
  BARRIER(); \
  EACH(r_, SIDE) staged[across * OWN_PITCH + down * SIDE + r_] = values[r_]; \
  BARRIER(); \
  EACH(r_, SIDE) values[r_] = staged[down * SIDE + r_]; \
  STEPS(a_, ACROSS - 1) \
  EACH(r_, SIDE) values[r_] = join(values[r_], staged[(a_ + 1) * OWN_PITCH + down * SIDE + r_])
#define PLUS(a, b) ((a) + (b))
STATIC_ASSERT(ACROSS <= DEPTH && OTHER % BATCH == 0, "the stage holds a number for each thread, and whole batches");

KERNEL {
  SHARED real staged[MAX(STAGED_PRODUCT, BATCH * PADDED_WIDTH)] ALIGNED(16);
  SHARED real weights[OTHER * OWN_PITCH] ALIGNED(16);
  const int across = THREAD_ID % ACROSS, down = THREAD_ID / ACROSS;
  index_t rest = BLOCK_ID;
  // Under a causal mask the last queries and the first keys have the most work, and they start first.
  const int tile = (int)take_digit(&rest, tiles), own = (OWNS_KEYS ? tile : (int)tiles.value - 1 - tile) * OWN;
  const index_t own_head = take_digit(&rest, own_heads);
  const Example e = EXAMPLE(rest);
  const Range range = OWNS_KEYS ? queries_seeing(e, own, own + OWN) : keys_seen(e, own, own + OWN);
  const int start = range.first / OTHER * OTHER;
  const int visits = range.first < range.end ? (range.end - start + OTHER - 1) / OTHER : 0;

  real sums[SIDE][PIECES * RUN], greatest[SIDE], totals[SIDE];
  EACH(r, SIDE) {
    greatest[r] = -(real)INFINITY, totals[r] = 0;
    EACH(c, PIECES * RUN) sums[r][c] = 0;
  }
  // One loop over the query heads that share the block's head, and over their tiles.
  index_t h = own_head * sharing;
  int visit = 0;
  ROLLED_FOR(i64 left = (i64)visits * sharing; left > 0; --left) {
    const int other = start + visit * OTHER;
    const Draws draws = DRAWS(e, h);
    real scores[SIDE][SIDE];
#if IS_FORWARD
    TILE_SCORES(scores);
    real raised[SIDE];
    EACH(r, SIDE) {
      raised[r] = greatest[r];
      EACH(c, SIDE) raised[r] = fmax(raised[r], scores[r][c]);
    }
    ACROSS_ROWS(raised, fmax);
    EACH(r, SIDE) {
      const real shift = shift_for(raised[r]), fading = fast_exp(greatest[r] - shift);
      greatest[r] = raised[r], totals[r] *= fading;
      EACH(c, PIECES * RUN) sums[r][c] *= fading;
      EACH(c, SIDE) totals[r] += scores[r][c] = fast_exp(scores[r][c] - shift);
    }
#elif OF_SCORES
    TILE_SCORE_GRADIENTS(scores, draws);
#else
    TILE_PROBABILITIES(scores);
#endif
    HELD_SOURCE(SOURCE);
    FETCH_SOURCE(SOURCE, 0)
    EACH_SCORE(r, c) {
      const real weight = OF_SCORES ? scores[r][c] : dropped(draws, QUERY(r, c), KEY(r, c), scores[r][c]);
      weights[(across * SIDE + c) * OWN_PITCH + down * SIDE + r] = weight;
    }
    ROLLED_FOR(int first = 0; first < OTHER; first += BATCH) {
      BARRIER();
      STAGE_SOURCE(SOURCE)
      FETCH_SOURCE(SOURCE, first + BATCH)
      BARRIER();
      STEPS(row, BATCH)
      EACH(r, SIDE)
        EACH(c, PIECES * RUN)
          sums[r][c] += weights[(first + row) * OWN_PITCH + down * SIDE + r] * staged[row * PADDED_WIDTH + COLUMN(c)];
    }
    visit = visit + 1 < visits ? visit + 1 : 0;
    h += visit == 0;
  }

#if IS_FORWARD
  ACROSS_ROWS(totals, PLUS);
#endif
  EACH(r, SIDE) {
    const int row = OWN_ROW(r);
    const bool counts = row < (OWNS_KEYS ? e.keys.count : e.queries.count) && (!IS_FORWARD || totals[r] != 0);
    const real factor = IS_FORWARD ? 1 / totals[r] : OF_SCORES ? scale : 1;
    EACH(c, PIECES * RUN)
      if (row < (OWNS_KEYS ? WRITTEN_KEYS(e) : WRITTEN_QUERIES(e)) && COLUMN(c) < RESULT_WIDTH)
        STORE_RESULT(RESULT, row, COLUMN(c), counts ? sums[r][c] * factor : 0);
#if IS_FORWARD && HAS_STATISTICS
    if (across == 0 && row < WRITTEN_STATISTICS(e))
      statistics[STATISTIC_AT(e, own_head, row)] = shift_for(greatest[r]) + log(totals[r]);
#endif
  }
}
