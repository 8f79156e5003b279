// How the blocks of a cooperative launch pass vectors of WORDS words to each other: through the L2 cache.
//
// A word's two lowest bits, which products ignore, tell its step, and a reader loads until it sees them. That takes one
// trip through the cache, where a barrier would take three. The memory starts as zeros, which are no step's tag.

template <int WORDS> struct Mail {
  static constexpr int SHARED_BYTES = 0, GLOBAL_WORDS = 2 * WORDS;
  u32* slots;

  DEVICE void open(u32* global, char*) { slots = global; }

  template <int COUNT> DEVICE void send(int step, int at, const u32* words) const {
    u32* to = slots + step % 2u * WORDS + at;
    if (COUNT == 4)
      asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
                   "r"(words[2]), "r"(words[3]));
    else asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(words[0]));
  }

  DEVICE void await(int, int) {}

  // The four words at `at`, which may be those of an earlier step.
  DEVICE void fetch(int step, int at, u32* words) const {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(slots + step % 2u * WORDS + at));
  }
};

DEVICE u32 tag_of(int step) { return 2 | step >> 1 & 1; }
DEVICE bool is_stale(u32 differences) { return __any_sync(~0u, differences & 3); }
DEVICE void meet_members() {}
