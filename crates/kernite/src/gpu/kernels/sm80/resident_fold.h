// The frame of fold.h for one launch that reads most elements once. Each thread keeps the first `kept_items` vectors
// that it gathers in shared memory, and the rest are few enough for the L2 cache.
//
// A team of `splits` blocks takes one group of ACROSSES kept points after another. Each of the group's states has an
// owner in the team, to which all send their parts, and which sends the total back. The sizes of groups and teams are
// arguments, so that one kernel serves all of a network's layers.

#undef EACH_GROUP
#undef BEGIN_GROUP
#undef EXCHANGE_STATES
#undef KEEP
#undef LOAD_AGAIN

#define ACROSSES (1 << across_bits)
#define WIDTH (STATES << across_bits)
constexpr int WARPS = THREADS / 32, WORDS = sizeof(State) / 4;

union StateWords {
  State state;
  u32 words[WORDS];
};

// Leaves in each of the first `last` of every 2 * `first` lanes the combination of all that are `last` apart.
template <int COUNT> DEVICE void combine_lanes(State* own, int first, int last) {
  ROLLED_FOR(int reach = first; reach >= last; reach /= 2)
    EACH(i, COUNT) {
      StateWords other = {own[i]};
      EACH(w, WORDS) other.words[w] = __shfl_down_sync(~0u, other.words[w], reach);
      own[i] = combine(own[i], other.state);
    }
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
DEVICE void exchange_states(State* states, State* meeting, u64* mail, int across_bits, int split, int splits, u32 tag) {
  State* const totals = meeting + WARPS * WIDTH;
  const int parts = MIN(THREADS / STATES >> across_bits, WARPS), part = THREAD_ID & parts - 1;
  const int warp = THREAD_ID / 32, lane = THREAD_ID % 32, owned = THREAD_ID >> __popc(parts - 1);
  combine_lanes<STATES>(states, 16, ACROSSES);
  if (lane < ACROSSES)
    EACH(s, STATES) meeting[warp * WIDTH + s * ACROSSES + lane] = states[s];
  BARRIER();
  if (32 * warp < WIDTH * parts) {
    const State* const column = meeting + (owned & WIDTH - 1);
    State own = column[part * WIDTH];
    ROLLED_FOR(int other = part + parts; other < WARPS; other += parts) own = combine(own, column[other * WIDTH]);
    combine_lanes<1>(&own, parts / 2, 1);
    if (part == 0 && owned < WIDTH) {
      if (splits > 1) send(mail + (owned * splits + split) * WORDS, own, tag);
      else totals[owned] = own;
    }
  }
  if (splits > 1) {
    u64* const answers = mail + WIDTH * splits * WORDS;
    ROLLED_FOR(int state = split + warp * splits; state < WIDTH; state += WARPS * splits) {
      State total = receive<PARTS_IN_LANE>(mail + (state * splits + lane) * WORDS, splits - lane, tag);
      combine_lanes<1>(&total, 16, 1);
      if (lane == 0) send(answers + state * WORDS, total, tag);
    }
    if (THREAD_ID < WIDTH) totals[THREAD_ID] = receive<1>(answers + THREAD_ID * WORDS, 1, tag);
  }
  BARRIER();
  EACH(s, STATES) states[s] = totals[s * ACROSSES + (lane & ACROSSES - 1)];
}

#define stash_t x_t
extern __shared__ ALIGNED(16) stash_t stash[];

#define EACH_GROUP \
  index_t split = BLOCK_ID; \
  const index_t team = take_digit(&split, teams); \
  ROLLED_FOR(index_t group = team; group * ACROSSES < kept_count; group += teams.value)

#define BEGIN_GROUP \
  const index_t across = THREAD_ID & ACROSSES - 1, along = THREAD_ID >> across_bits; \
  const bool is_live = group * ACROSSES + across < kept_count, is_leader = is_live && along == 0 && split == 0; \
  const index_t kept = is_live ? group * ACROSSES + across : 0, end = is_live ? reduced_count : 0; \
  const index_t pace = splits * (THREADS >> across_bits), start = split * (THREADS >> across_bits) + along; \
  const index_t stride = pace * BATCH; \
  LOCATE_kept(kept); \
  State states[STATES]; \
  EACH(s, STATES) states[s] = nothing()

// The warps meet after the stash.
#define EXCHANGE_STATES \
  exchange_states(states, (State*)(stash + kept_items * GATHERED * THREADS * LANES), \
                  (u64*)mail + team * WIDTH * (splits + 1) * WORDS, across_bits, split, splits, group + 1)

#define IS_KEPT(u) (turn * BATCH + (u) < kept_items)
#define STASHED(which, u) ((((turn * BATCH + (u)) * GATHERED + (which)) * THREADS + THREAD_ID) * LANES)
#define KEEP(p, which, u, raw) \
  if (IS_KEPT(u)) STORE_RAW(stash, STASHED(which, u), raw)
#define LOAD_AGAIN(p, which, u, raw) \
  if (IS_KEPT(u)) LOAD_RAW(stash, STASHED(which, u), raw); \
  else LOAD_RAW(p, AT(p), raw)
