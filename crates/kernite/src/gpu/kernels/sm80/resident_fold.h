// The frame of fold.h for one launch that reads most elements once. Each thread keeps the first `kept_items` vectors
// that it gathers in shared memory, and the rest are few enough for the L2 cache.
//
// A team of `splits` blocks takes one group of ACROSSES kept points after another. Each of the group's states has an
// owner in the team, to which all send their parts, and which sends the total back.

#undef EACH_GROUP
#undef BEGIN_GROUP
#undef EXCHANGE_STATES
#undef KEEP
#undef LOAD_AGAIN

constexpr int WARPS = THREADS / 32, WIDTH = ACROSSES * STATES, WORDS = sizeof(State) / 4;

union StateWords {
  State state;
  u32 words[WORDS];
};

// Leaves in each of the first `last` of every 2 * `first` lanes the combination of all that are `last` apart.
DEVICE State combine_lanes(State own, int first, int last) {
  UNROLLED_FOR(int reach = first; reach >= last; reach /= 2) {
    StateWords other = {own};
    EACH(w, WORDS) other.words[w] = __shfl_down_sync(~0u, other.words[w], reach);
    own = combine(own, other.state);
  }
  return own;
}

// Each word travels with a tag, which tells the reader that it has come, so there is no fence. Memory starts as zeros.
DEVICE void send(u64* to, State state, u32 tag) {
  const StateWords sent = {state};
  EACH(w, WORDS) asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to + w), "l"((u64)tag << 32 | sent.words[w]));
}

// Waits for up to MOST states, 32 apart, of the `count` that there are, and combines them.
template <int MOST> DEVICE State receive(const u64* from, int count, u32 tag) {
  StateWords parts[MOST];
  for (bool is_stale = true; is_stale;) {
    u64 tagged[MOST][WORDS];
    EACH(i, MOST)
      EACH(w, WORDS) {
        tagged[i][w] = (u64)tag << 32;
        if (32 * i < count)
          asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(tagged[i][w]) : "l"(from + 32 * i * WORDS + w));
      }
    is_stale = false;
    EACH(i, MOST)
      EACH(w, WORDS) parts[i].words[w] = tagged[i][w], is_stale |= tagged[i][w] >> 32 != tag;
  }
  State total = count > 0 ? parts[0].state : nothing();
  EACH(i, MOST)
    if (i > 0 && 32 * i < count) total = combine(total, parts[i].state);
  return total;
}

// Replaces each thread's `states` with the team's totals. `mail` is [state, split], and then the totals.
DEVICE void exchange_states(State* states, u64* mail, int split, int splits, u32 tag) {
  constexpr int PARTS = MIN(THREADS / WIDTH, WARPS);
  SHARED State meeting[WARPS][WIDTH], totals[WIDTH];
  const int warp = THREAD_ID / 32, lane = THREAD_ID % 32, owned = THREAD_ID / PARTS;
  EACH(s, STATES) {
    const State combined = combine_lanes(states[s], 16, ACROSSES);
    if (lane < ACROSSES) meeting[warp][s * ACROSSES + lane] = combined;
  }
  BARRIER();
  if (32 * warp < WIDTH * PARTS) {
    State own = meeting[THREAD_ID % PARTS][owned % WIDTH];
    EACH(i, WARPS / PARTS - 1) own = combine(own, meeting[THREAD_ID % PARTS + (i + 1) * PARTS][owned % WIDTH]);
    own = combine_lanes(own, PARTS / 2, 1);
    if (THREAD_ID % PARTS == 0 && owned < WIDTH) {
      if (splits > 1) send(mail + (owned * splits + split) * WORDS, own, tag);
      else totals[owned] = own;
    }
  }
  if (splits > 1) {
    u64* const answers = mail + WIDTH * splits * WORDS;
    for (int state = split + warp * splits; state < WIDTH; state += WARPS * splits) {
      const State part = receive<PARTS_IN_LANE>(mail + (state * splits + lane) * WORDS, splits - lane, tag);
      const State total = combine_lanes(part, 16, 1);
      if (lane == 0) send(answers + state * WORDS, total, tag);
    }
    if (THREAD_ID < WIDTH) totals[THREAD_ID] = receive<1>(answers + THREAD_ID * WORDS, 1, tag);
  }
  BARRIER();
  EACH(s, STATES) states[s] = totals[s * ACROSSES + lane % ACROSSES];
}

#define stash_t x_t
extern __shared__ ALIGNED(16) stash_t stash[];

#define EACH_GROUP \
  index_t split = BLOCK_ID; \
  const index_t team = take_digit(&split, teams); \
  ROLLED_FOR(index_t group = team; group * ACROSSES < kept_count; group += teams.value)

#define BEGIN_GROUP \
  const index_t across = THREAD_ID % ACROSSES, along = THREAD_ID / ACROSSES; \
  const bool is_live = group * ACROSSES + across < kept_count, is_leader = is_live && along == 0 && split == 0; \
  const index_t kept = is_live ? group * ACROSSES + across : 0, end = is_live ? reduced_count : 0; \
  const index_t pace = splits * (THREADS / ACROSSES), start = split * (THREADS / ACROSSES) + along; \
  const index_t stride = pace * BATCH; \
  LOCATE_kept(kept); \
  State states[STATES]; \
  EACH(s, STATES) states[s] = nothing()

#define EXCHANGE_STATES \
  exchange_states(states, (u64*)mail + team * WIDTH * (splits + 1) * WORDS, split, splits, group + 1)

#define IS_KEPT(u) (turn * BATCH + (u) < kept_items)
#define STASHED(which, u) ((((turn * BATCH + (u)) * GATHERED + (which)) * THREADS + THREAD_ID) * LANES)
#define KEEP(p, which, u, raw) \
  if (IS_KEPT(u)) STORE_RAW(stash, STASHED(which, u), raw)
#define LOAD_AGAIN(p, which, u, raw) \
  if (IS_KEPT(u)) LOAD_RAW(stash, STASHED(which, u), raw); \
  else LOAD_RAW(p, AT(p), raw)
