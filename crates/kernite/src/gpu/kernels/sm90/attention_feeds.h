// How attention's tiles reach the consumers. Each kind of tile has a ring of its own, which one of the producer's warps
// fills, so that none waits behind another.

template <int SIZE, int BYTES> struct Feed : Ring<SIZE> {
  static constexpr int ALL_BYTES = SIZE * BYTES;
  u32 buffers;

  DEVICE u32 buffer() const { return buffers + this->stage * BYTES; }

  // The assembler moves a wait for products up to the nearest branch, ahead of the work that should hide them. Waiting
  // again for a buffer that is full gives it a branch.
  DEVICE void hold_back() const { this->await(); }

  // A consumer's warp has finished with the buffer.
  DEVICE void release() {
    __syncwarp();
    if (THREAD_ID % 32 == 0) arrive(this->full() + 8);
    this->advance();
  }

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
typedef Feed<STAGES, First::BYTES> FirstFeed;
typedef Feed<STAGES, Second::BYTES> SecondFeed;
typedef Feed<2, BIAS_BYTES> BiasFeed;
constexpr int FIRST_AT = OwnFeed::ALL_BYTES, SECOND_AT = FIRST_AT + FirstFeed::ALL_BYTES;
constexpr int BIAS_AT = SECOND_AT + SecondFeed::ALL_BYTES, SUMMARIES_AT = BIAS_AT + BiasFeed::ALL_BYTES;
constexpr int BARRIERS_AT = SUMMARIES_AT + STAGES * SUMMARY_BYTES;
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
