// Tiles of scores on plain multiply-adds. A block has OWN rows of one side and takes OTHER rows of the other at a time.
// The side that it owns is the keys if OWNS_KEYS. Its threads stand DOWN by ACROSS, and each has SIDE x SIDE scores.

#define DOWN (THREADS / ACROSS)
#define OWN (DOWN * SIDE)
#define OTHER (ACROSS * SIDE)
// The columns of a product that are staged at a time, and pitches that spread a transposed store over the banks.
#define DEPTH 16
#define OWN_PITCH (OWN + 4)
#define OTHER_PITCH (OTHER + 4)
#define STAGED_PRODUCT (DEPTH * (OWN_PITCH + OTHER_PITCH))
STATIC_ASSERT(THREADS % ACROSS == 0 && DEPTH % LANES == 0, "no piece is ragged");

#define EACH_SCORE(r, c) \
  EACH(r, SIDE) \
    EACH(c, SIDE)
#define OWN_ROW(r) (own + down * SIDE + (r))
#define OTHER_ROW(c) (other + across * SIDE + (c))
#define QUERY(r, c) (OWNS_KEYS ? OTHER_ROW(c) : OWN_ROW(r))
#define KEY(r, c) (OWNS_KEYS ? OWN_ROW(r) : OTHER_ROW(c))

#define ROW_OF_q(row) QUERY_AT(q, e, h, row)
#define ROW_OF_dout(row) QUERY_AT(dout, e, h, row)
#define ROW_OF_k(row) K_AT(e, h, row)
#define ROW_OF_v(row) V_AT(e, h, row)
#define COUNT_OF_q e.queries.count
#define COUNT_OF_dout e.queries.count
#define COUNT_OF_k e.keys.count
#define COUNT_OF_v e.keys.count
#define WIDTH_OF_q WIDTH
#define WIDTH_OF_k WIDTH
#define WIDTH_OF_dout VALUE_WIDTH
#define WIDTH_OF_v VALUE_WIDTH

// Unrolling only lengthens the compilation for a processor.
#if UNROLLS
#define STEPS EACH
#else
#define STEPS(index, count) ROLLED_FOR(int index = 0; index < (count); ++index)
#endif

// A rectangle of `p` goes to `staged` by way of registers, where it can wait while the one before it is used. It has
// zeros from row `end`, and where the example has nothing.
#define TURNS(rows, columns) (((rows) * (columns) + THREADS * LANES - 1) / (THREADS * LANES))
#define HELD(p, name, rows, columns) RAW_VECTOR(p, LANES) name[TURNS(rows, columns)]
#define PLACE_OF(turn, rows, columns) \
  const int row_ = (u32)((turn) * THREADS + THREAD_ID) * LANES / (columns); \
  const int column_ = (u32)((turn) * THREADS + THREAD_ID) * LANES % (columns); \
  const bool exists_ = ((turn) + 1) * THREADS * LANES <= (rows) * (columns) || row_ < (rows)

#define FETCH(p, held, rows, columns, first_row, end, first_column) \
  STEPS(turn_, TURNS(rows, columns)) { \
    PLACE_OF(turn_, rows, columns); \
    EACH(z_, LANES) held[turn_].lane[z_] = 0; \
    if (exists_ && (first_row) + row_ < MIN(end, COUNT_OF_##p) && (first_column) + column_ < WIDTH_OF_##p) \
      LOAD_RAW(p, ROW_OF_##p((first_row) + row_) + ((first_column) + column_) * p##_column, held[turn_]); \
  }

#define STAGE(p, held, rows, columns, start, row_pitch, column_pitch) \
  STEPS(turn_, TURNS(rows, columns)) { \
    PLACE_OF(turn_, rows, columns); \
    EACH(z_, LANES) \
      if (exists_) \
        staged[(start) + row_ * (row_pitch) + (column_ + z_) * (column_pitch)] = DECODE(p, held[turn_].lane[z_]); \
  }

#define TILE_PRODUCTS(sums, owned, visited) \
  { \
    HELD(owned, owned_, OWN, DEPTH); \
    HELD(visited, visited_, OTHER, DEPTH); \
    FETCH(owned, owned_, OWN, DEPTH, own, FAR, 0) \
    FETCH(visited, visited_, OTHER, DEPTH, other, FAR, 0) \
    EACH_SCORE(r_, c_) sums[r_][c_] = 0; \
    ROLLED_FOR(int first_ = 0; first_ < WIDTH_OF_##owned; first_ += DEPTH) { \
      BARRIER(); \
      STAGE(owned, owned_, OWN, DEPTH, 0, 1, OWN_PITCH) \
      STAGE(visited, visited_, OTHER, DEPTH, DEPTH * OWN_PITCH, 1, OTHER_PITCH) \
      FETCH(owned, owned_, OWN, DEPTH, own, FAR, first_ + DEPTH) \
      FETCH(visited, visited_, OTHER, DEPTH, other, FAR, first_ + DEPTH) \
      BARRIER(); \
      STEPS(d_, DEPTH) \
      EACH_SCORE(r_, c_) \
      sums[r_][c_] += staged[d_ * OWN_PITCH + down * SIDE + r_] * \
                      staged[DEPTH * OWN_PITCH + d_ * OTHER_PITCH + across * SIDE + c_]; \
    } \
  }

// The products of the tile's rows of two tensors, one of each side.
#if OWNS_KEYS
#define PRODUCTS(sums, of_queries, of_keys) TILE_PRODUCTS(sums, of_keys, of_queries)
#else
#define PRODUCTS(sums, of_queries, of_keys) TILE_PRODUCTS(sums, of_queries, of_keys)
#endif

#define TILE_SCORES(scores) \
  PRODUCTS(scores, q, k) \
  EACH_SCORE(r_, c_) scores[r_][c_] = SCORE(e, h, QUERY(r_, c_), KEY(r_, c_), scores[r_][c_])

// A summary is padded to whole tiles, on which the queries start.
#define TILE_PROBABILITIES(scores) \
  TILE_SCORES(scores); \
  EACH_SCORE(r_, c_) scores[r_][c_] = fast_exp(scores[r_][c_] - shifts[SUMMARY_AT(e, h, QUERY(r_, c_))])

#define TILE_SCORE_GRADIENTS(scores, draws) \
  real slopes_[SIDE][SIDE]; \
  TILE_PROBABILITIES(scores); \
  PRODUCTS(slopes_, dout, v) \
  EACH_SCORE(r_, c_) { \
    const int i_ = QUERY(r_, c_); \
    const real slope_ = dropped(draws, i_, KEY(r_, c_), slopes_[r_][c_]) - deltas[SUMMARY_AT(e, h, i_)]; \
    scores[r_][c_] = scores[r_][c_] == 0 ? 0 : scores[r_][c_] * slope_; \
  }
