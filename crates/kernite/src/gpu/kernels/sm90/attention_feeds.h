// How attention's tiles reach the consumers. Each kind of tile has a ring of its own.

STATIC_ASSERT(OWN == 64 * CONSUMERS, "consumers cover the tile");
constexpr bool CUTS_OWN = OWNS_KEYS ? CUTS_KEYS : CUTS_QUERIES, CUTS_OTHER = OWNS_KEYS ? CUTS_QUERIES : CUTS_KEYS;

// A consumer releases a buffer with one lane of each warp, or with ALL_LANES: compute-sanitizer does not see that a
// lane's loads come before another lane's arrival.
template <int SIZE, int BYTES, bool ALL_LANES = false> struct Feed : Ring<SIZE> {
  static constexpr int ALL_BYTES = SIZE * BYTES, READERS = (ALL_LANES ? 128 : 4) * CONSUMERS;
  u32 buffers;

  DEVICE u32 buffer() const { return buffers + this->stage * BYTES; }

  // The assembler moves a wait for products up to the nearest branch, ahead of the work that should hide them. Waiting
  // again for a buffer that is full gives it a branch.
  DEVICE void hold_back() const { this->await(); }

  // A consumer's warp has finished with the buffer.
  DEVICE void release() {
    __syncwarp();
    if (ALL_LANES || THREAD_ID % 32 == 0) arrive(this->full() + 8);
    this->advance();
  }

  // The same for a buffer that it has read itself. An arrival can overtake a load that waits behind the tensor cores.
  DEVICE void release_after_loads() { show_to_products(), release(); }

  // A warp fills the next buffer. One lane does so with `load(barrier)`, which starts `bytes` on their way through TMA.
  // But TMA knows no example's end, past which rows may hold NaN or not exist. So all lanes `copy()` a tile that
  // `is_cut`.
  template <class Load, class Copy> DEVICE void fill(u32 bytes, bool is_cut, Load load, Copy copy) {
    if (is_cut) {
      await_phase(this->full() + 8, this->parity ^ 1);
      copy(), commit_copies(), await_copies<0>(), show_to_products();
      __syncwarp();
      if (THREAD_ID % 32 == 0) arrive(this->full());
    } else if (THREAD_ID % 32 == 0) this->claim(bytes), load(this->full());
    __syncwarp();
    this->advance();
  }
};

typedef Feed<OWN_STAGES, OWN_BYTES> OwnFeed;
typedef Feed<STAGES, First::BYTES, OWNS_KEYS> FirstFeed;
typedef Feed<STAGES, Second::BYTES> SecondFeed;
typedef Feed<BIAS_STAGES, BIAS_BYTES> BiasFeed;
constexpr int FIRST_AT = OwnFeed::ALL_BYTES, SECOND_AT = FIRST_AT + FirstFeed::ALL_BYTES;
constexpr int BIAS_AT = SECOND_AT + SecondFeed::ALL_BYTES, SUMMARIES_AT = BIAS_AT + BiasFeed::ALL_BYTES;
constexpr int BARRIERS_AT = SUMMARIES_AT + STAGES * SUMMARY_BYTES, FREE_BARRIERS_AT = BARRIERS_AT + 512;
STATIC_ASSERT(STAGES <= 8, "a ring's barriers have 128 bytes");

template <class T>
DEVICE void load_panels(u32 to, const TensorMap& map, u32 barrier, int column, int row, int head, int b) {
  EACH(panel, T::PANELS) load_tile(to + panel * T::PANEL_BYTES, map, barrier, column + panel * T::PANEL, row, head, b);
}

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// The map of `p` has one place along an axis whose stride is 0.
#define LOAD_PANELS(T, to, p, column, row, head) \
  load_panels<T>(to, p##_map, barrier, column, row, p##_head ? head : 0, p##_batch ? job.e.number : 0)
#define LOAD_Q(T, to, h, i) LOAD_PANELS(T, to, q, 0, job.e.queries.first + i, h)
#define LOAD_DOUT(T, to, h, i) LOAD_PANELS(T, to, dout, 0, job.e.queries.first + i, h)
#define LOAD_K(T, to, h, j) LOAD_PANELS(T, to, k, 0, job.e.keys.first + j, quotient(h, key_sharing))
#define LOAD_V(T, to, h, j) LOAD_PANELS(T, to, v, 0, job.e.keys.first + j, quotient(h, value_sharing))
#if OWNS_KEYS
#define LOAD_OWN_FIRST LOAD_K
#define LOAD_OWN_SECOND LOAD_V
#define LOAD_FIRST LOAD_Q
#define LOAD_SECOND LOAD_DOUT
#else
#define LOAD_OWN_FIRST LOAD_Q
#define LOAD_OWN_SECOND LOAD_DOUT
#define LOAD_FIRST LOAD_K
#define LOAD_SECOND LOAD_V
#endif

// Declares the feeds, whose buffers start at `buffers`, and begins the block.
#define BEGIN_FEEDS(buffers) \
  OwnFeed own = {{buffers + BARRIERS_AT}, buffers}; \
  FirstFeed first = {{buffers + BARRIERS_AT + 128}, buffers + FIRST_AT}; \
  SecondFeed second = {{buffers + BARRIERS_AT + 256}, buffers + SECOND_AT}; \
  BiasFeed biases = {{buffers + BARRIERS_AT + 384}, buffers + BIAS_AT}; \
  first.create(first.READERS), second.create(second.READERS), biases.create(biases.READERS); \
  if (THREAD_ID == 0) prefetch_map(v_map); \
  begin_block<OWN_STAGES>(own.barriers, own.READERS, q_map, k_map)

#if SUMS_FIRST
#define IF_SUMS_FIRST(...) __VA_ARGS__
#else
#define IF_SUMS_FIRST(...)
#endif

// Where the summary of the first feed's buffer is.
#define SUMMARY_OFFSET (SUMMARIES_AT + first.stage * SUMMARY_BYTES)
#if OWNS_KEYS
#define LOAD_SUMMARY(to, visit) \
  EACH(part, 2) \
  load_bytes(to + part * OTHER * 4, (part ? deltas : shifts) + SUMMARY_AT(job.e, visit.head, visit.other), OTHER * 4, \
             barrier)
#else
#define LOAD_SUMMARY(to, visit)
#endif

// A warp fills a feed's next buffer for the `job`.
#define FILL_OWN() \
  own.fill( \
      OWN_BYTES, CUTS_OWN&& own_count(job.e) - job.own < OWN, \
      [&](u32 barrier) { \
        LOAD_OWN_FIRST(OwnFirst, own.buffer(), job.head, job.own); \
        IF_SUMS_FIRST(LOAD_OWN_SECOND(OwnSecond, own.buffer() + OwnFirst::BYTES, job.head, job.own)); \
      }, \
      [&] { \
        const int lines = own_count(job.e) - job.own; \
        OwnFirst::copy<32>(own.buffer(), OWN_FIRST_ROWS(job.head, job.own), lines); \
        IF_SUMS_FIRST(OwnSecond::copy<32>(own.buffer() + OwnFirst::BYTES, OWN_SECOND_ROWS(job.head, job.own), lines)); \
      })
#define FILL_FIRST(visit) \
  first.fill( \
      First::BYTES + SUMMARY_BYTES, CUTS_OTHER && other_count(job.e) - visit.other < OTHER, \
      [&](u32 barrier) { \
        LOAD_FIRST(First, first.buffer(), visit.head, visit.other); \
        LOAD_SUMMARY(buffers + SUMMARY_OFFSET, visit); \
      }, \
      [&] { \
        First::copy<32>(first.buffer(), FIRST_ROWS(visit.head, visit.other), other_count(job.e) - visit.other); \
        COPY_SUMMARY(32, buffers + SUMMARY_OFFSET, visit); \
      })
#define FILL_SECOND(visit) \
  second.fill( \
      Second::BYTES, CUTS_OTHER&& other_count(job.e) - visit.other < OTHER, \
      [&](u32 barrier) { LOAD_SECOND(Second, second.buffer(), visit.head, visit.other); }, \
      [&] { \
        Second::copy<32>(second.buffer(), SECOND_ROWS(visit.head, visit.other), other_count(job.e) - visit.other); \
      })
#if STAGES_BIAS
#define FILL_BIAS(visit) \
  biases.fill( \
      BIAS_BYTES, false, \
      [&](u32 barrier) { \
        const int i = OWNS_KEYS ? visit.other : job.own, j = OWNS_KEYS ? job.own : visit.other; \
        LOAD_PANELS(BiasTile, biases.buffer(), bias, j, i, visit.head); \
      }, \
      [] {})
#else
#define FILL_BIAS(visit)
#endif

#define EACH_JOB(job) \
  ROLLED_FOR(index_t number = 2 * BLOCK_ID; number < 2 * all_places;) \
    if (const Job job = JOB(number); number = job.next_number, true)
#define EACH_VISIT(visit, job) ROLLED_FOR(Visit visit = job.first_visit(); job.has(visit); visit = job.after(visit))

// Each of the producer's warps fills one feed for all of the block's jobs, so that none waits behind another. One loop
// for all would need more registers than the producer has.
#define FEED_EACH_JOB(warp) \
  if (warp % 4 == 0) { \
    EACH_JOB(job) \
      if (!job.is_empty()) FILL_OWN(); \
  } else if (warp % 4 == 1) { \
    EACH_JOB(job) \
      EACH_VISIT(visit, job) FILL_FIRST(visit); \
  } else if (warp % 4 == 2) { \
    EACH_JOB(job) \
      EACH_VISIT(visit, job) FILL_SECOND(visit); \
  } else if (STAGES_BIAS) { \
    EACH_JOB(job) \
      EACH_VISIT(visit, job) FILL_BIAS(visit); \
  }
