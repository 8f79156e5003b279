// A pass of attention on tensor cores: its jobs, and its tiles in shared memory.
//
// A job owns OWN queries, or keys if it OWNS_KEYS, and visits the other side OTHER rows at a time. Each side has a
// first tensor and a second: q and dout, or k and v. The first two multiply into scores, and the second two into the
// gradients of the probabilities. A pass sums the other side's rows, in either or both of these ways:
//   SUMS_FIRST    the first tensor's, weighted by the gradients of the scores, into dq or dk
//   SUMS_SECOND   the second tensor's, weighted by the probabilities, into the output or dv

constexpr bool IS_FORWARD = SUMS_SECOND && !OWNS_KEYS;
STATIC_ASSERT(WIDTH % 8 == 0 && VALUE_WIDTH % 8 == 0 && OTHER % 16 == 0, "rows move 16 bytes at a time");

// LINES rows of 16-bit numbers, in panels of 64 or 32 columns, swizzled as TMA and wgmma have them.
template <int LINES_, int COLUMNS_> struct Tile {
  static constexpr int LINES = LINES_, COLUMNS = COLUMNS_, ROW = (COLUMNS + 31) / 32 % 2 ? 64 : 128, PANEL = ROW / 2;
  static constexpr int PANELS = (COLUMNS + PANEL - 1) / PANEL, PADDED = PANELS * PANEL, SLICES = (COLUMNS + 15) / 16;
  static constexpr int PANEL_BYTES = LINES * ROW, BYTES = PANELS * PANEL_BYTES;

  // The offset of a lane's own line and column, moved on by constants that then end up in the instruction: lines in
  // eights, and columns that share no bits with the lane's.
  static DEVICE u32 at(u32 line, u32 column, u32 more_lines = 0, u32 more_columns = 0) {
    const u32 twist = line / (128 / ROW) % (ROW / 16) * 16;
    const u32 own = column / PANEL * PANEL_BYTES + line * ROW + (column % PANEL * 2 ^ twist);
    return (own ^ more_columns % PANEL * 2) + more_columns / PANEL * PANEL_BYTES + more_lines * ROW;
  }

  // Where a lane points for the four matrices of a square of 16 x 16, taken down and then across, or across first.
  static DEVICE u32 square_down(u32 line, u32 more_lines, u32 more_columns) {
    return at(line + threadIdx.x % 16, threadIdx.x % 32 / 16 * 8, more_lines, more_columns);
  }
  static DEVICE u32 square_across(u32 column, u32 more_lines, u32 more_columns) {
    return at(threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8, column + (threadIdx.x & 8), more_lines, more_columns);
  }

  // TEAM threads start copying `lines` rows of `columns`, each from `row(line)`, and zeros in place of the rest.
  template <int TEAM, class Row> static DEVICE void copy(u32 to, Row row, int lines, int columns = COLUMNS) {
    constexpr int STEP = TEAM / (ROW / 16), UNROLLED = TEAM > 32 ? (LINES + STEP - 1) / STEP : 1;
    const int first_line = threadIdx.x % TEAM / (ROW / 16), first_column = threadIdx.x % (ROW / 16) * 8;
#pragma unroll UNROLLED
    for (int more = 0; more < LINES; more += STEP) {
      const int line = first_line + more;
      if (LINES % STEP && line >= LINES) break;
      const auto* from = row(line);
      const u32 start = to + (STEP % 8 ? at(line, first_column) : at(first_line, first_column, more));
      EACH(panel, PANELS) {
        const int column = first_column + panel * PANEL, count = CLAMP(columns - column, 0, 8);
        start_copy(start + panel * PANEL_BYTES, from + column, line < lines ? 2 * count : 0);
      }
    }
  }
};

typedef Tile<OWN, WIDTH> OwnFirst;
typedef Tile<OWN, VALUE_WIDTH> OwnSecond;
typedef Tile<OTHER, WIDTH> First;
typedef Tile<OTHER, VALUE_WIDTH> Second;
// A line of the bias is always a query's.
typedef Tile<OWNS_KEYS ? OTHER : OWN, OWNS_KEYS ? OWN : OTHER> BiasTile;
constexpr int OWN_BYTES = OwnFirst::BYTES + SUMS_FIRST * OwnSecond::BYTES, BIAS_BYTES = STAGES_BIAS * BiasTile::BYTES;
// The shifts of the visited queries, and then their deltas.
constexpr int SUMMARY_BYTES = OWNS_KEYS * 2 * OTHER * 4;

// The rows of the other side that some of the own side's meet.
DEVICE Range met_by(Example e, int first, int end) {
  return OWNS_KEYS ? queries_seeing(e, first, end) : keys_seen(e, first, end);
}
DEVICE int own_count(Example e) { return OWNS_KEYS ? e.keys.count : e.queries.count; }
DEVICE int other_count(Example e) { return OWNS_KEYS ? e.queries.count : e.keys.count; }

// A query head, and the first row of a tile of the other side.
struct Visit {
  index_t head;
  int other;
};

// One that owns keys visits each query head that shares them, from the last queries to the first. So under a causal
// mask all of a head's jobs go through the same tiles in the same order.
struct Job {
  Example e;
  index_t head, end_head, next_number;
  int own, start, end;

  DEVICE bool is_empty() const { return start >= end; }
  DEVICE Visit first_visit() const { return {head, OWNS_KEYS ? (end + OTHER - 1) / OTHER * OTHER - OTHER : start}; }
  DEVICE bool has(Visit visit) const { return OWNS_KEYS ? visit.other >= start : visit.other < end; }
  DEVICE Visit after(Visit visit) const {
    if (OWNS_KEYS && visit.head + 1 < end_head) return {visit.head + 1, visit.other};
    return {head, visit.other + (OWNS_KEYS ? -OTHER : OTHER)};
  }
};

DEVICE Job job_of(Example e, index_t own_head, index_t sharing, int tile, index_t next_number = 0) {
  const Range met = met_by(e, tile * OWN, tile * OWN + OWN);
  const int start = met.first / OTHER * OTHER, end = met.first < met.end ? met.end : 0;
  return {e, own_head * sharing, (own_head + 1) * sharing, next_number, tile * OWN, start, end};
}

// A head's tiles are ranked by their work under a causal mask, most first, and dealt into `places`. With fewer places
// than tiles, a place also gets the tile as far from the other end, so that all have the same work. Place `p` has the
// jobs numbered `2 * p` and `2 * p + 1`, and a block takes every BLOCKS-th place.
template <class Examples> DEVICE Job job_numbered(index_t number, Divisor places, int tiles, Divisor own_heads,
                                                  index_t sharing, Examples example) {
  index_t rest = number >> 1;
  const int place = take_digit(&rest, places), opposite = tiles - 1 - place, is_second = number & 1;
  const index_t head = take_digit(&rest, own_heads);
  const index_t next_number = !is_second && opposite >= places.value ? number + 1 : number - is_second + 2 * BLOCKS;
  return job_of(example(rest), head, sharing, OWNS_KEYS == is_second ? opposite : place, next_number);
}

#define JOB(number) \
  job_numbered(number, places, tiles, own_heads, OWNS_KEYS ? key_sharing.value : 1, \
               [&](index_t b) { return EXAMPLE(b); })

// For each tensor, a function from a tile's line to its row in global memory.
#define Q_ROWS(h, first) [&](int line) { return q + QUERY_AT(q, job.e, h, first + line); }
#define DOUT_ROWS(h, first) [&](int line) { return dout + QUERY_AT(dout, job.e, h, first + line); }
#define K_ROWS(h, first) [&](int line) { return k + K_AT(job.e, h, LISTED(first + line)); }
#define V_ROWS(h, first) [&](int line) { return v + V_AT(job.e, h, LISTED(first + line)); }
// A row past the end is not read, but its page would be looked up.
#if defined(k_pages_t) || defined(v_pages_t)
#define LISTED(j) MIN(j, job.e.keys.count - 1)
#else
#define LISTED(j) j
#endif
#if OWNS_KEYS
#define OWN_FIRST_ROWS K_ROWS
#define OWN_SECOND_ROWS V_ROWS
#define FIRST_ROWS Q_ROWS
#define SECOND_ROWS DOUT_ROWS
#define COPY_SUMMARY(TEAM, to, visit) \
  ROLLED_FOR(int piece = THREAD_ID % TEAM; piece < OTHER / 2; piece += TEAM) \
  start_copy(to + 16 * piece, \
             (piece < OTHER / 4 ? shifts : deltas - OTHER) + SUMMARY_AT(job.e, visit.head, visit.other + 4 * piece), \
             16)
#else
#define OWN_FIRST_ROWS Q_ROWS
#define OWN_SECOND_ROWS DOUT_ROWS
#define FIRST_ROWS K_ROWS
#define SECOND_ROWS V_ROWS
#define COPY_SUMMARY(TEAM, to, visit)
#endif
