// How the blocks of a cluster pass vectors of WORDS words to each other: into each one's shared memory, where a barrier
// counts the bytes.

template <int WORDS> struct Mail {
  static constexpr int SHARED_BYTES = 8 * WORDS + 16, GLOBAL_WORDS = 0;
  u32 slots, parities = 0;

  DEVICE u32 barrier(int step) const { return slots + 8 * WORDS + step % 2u * 8; }

  DEVICE void open(u32*, char* shared) {
    slots = __cvta_generic_to_shared(shared);
    if (THREAD_ID < 2) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(THREAD_ID)) : "memory");
  }

  template <int COUNT> DEVICE void send(int step, int at, const u32* words) const {
    EACH(member, MEMBERS) {
      u32 to, counter;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(slots + 4 * (step % 2u * WORDS + at)), "r"(member));
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(counter) : "r"(barrier(step)), "r"(member));
      if (COUNT == 4)
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
            "r"(counter), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
      else
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
                     "r"(counter), "r"(words[0]));
    }
  }

  DEVICE void await(int step, int words) {
    if (THREAD_ID == THREADS - 1)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(step)), "r"(4 * words));
    asm volatile(
        "{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L; }" ::"r"(barrier(step)),
        "r"(parities >> step % 2u & 1)
        : "memory");
    parities ^= 1 << step % 2u;
  }

  DEVICE void fetch(int step, int at, u32* words) const {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(slots + 4 * (step % 2u * WORDS + at)));
  }
};

DEVICE u32 tag_of(int) { return 0; }
DEVICE bool is_stale(u32) { return false; }
// Nothing may be sent before all barriers are ready, nor be under way when a block ends.
DEVICE void meet_members() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
