// Hopper's barriers, copy engine (TMA) and warpgroup products. The host supplies wgmma(), whose operand list depends
// on the tile. A block has CONSUMERS warpgroups that multiply, and after them one whose first thread feeds them.

struct ALIGNED(64) TensorMap {
  char opaque[128];
};

DEVICE void await_phase(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// One thread's place in a ring of SIZE buffers, each with a "full" and an "empty" barrier.
template <int SIZE> struct Ring {
  static constexpr int BARRIER_BYTES = 16 * SIZE;
  u32 barriers, stage = 0, parity = 0;

  DEVICE u32 full() const { return barriers + 16 * stage; }

  // `readers` warpgroups release each buffer, and `writers` threads fill it.
  DEVICE void create(int readers, int writers = 1) const {
    if (THREAD_ID >= SIZE) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %2; mbarrier.init.shared::cta.b64 [%0 + 8], %1;" ::"r"(
                     barriers + 16 * THREAD_ID),
                 "r"(readers), "r"(writers));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE void advance() {
    if (++stage == SIZE) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 steps) {
    stage += steps;
    parity ^= stage / SIZE & 1;
    stage %= SIZE;
  }

  // The producer waits for the buffer, and announces the bytes that will fill it.
  DEVICE void claim(u32 bytes) const {
    await_phase(full() + 8, parity ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }

  // A writer has stored its part of the buffer, for products to read.
  DEVICE void publish() const {
    asm volatile("fence.proxy.async.shared::cta; mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(full()) : "memory");
  }

  DEVICE void await() const { await_phase(full(), parity); }

  // A warpgroup has read the buffer before this one.
  DEVICE void release_previous() const {
    const u32 empty = barriers + 16 * (stage ? stage - 1 : SIZE - 1) + 8;
    if (THREAD_ID % 128 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty) : "memory");
  }
};

#define TMA_LOAD(form) "cp.async.bulk.tensor." form ".mbarrier::complete_tx::bytes"

DEVICE void load_tile(u32 to, const TensorMap& map, u32 barrier, int i, int j, int k) {
  asm volatile(TMA_LOAD("3d.shared::cluster.global") " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to), "l"(&map),
               "r"(barrier), "r"(i), "r"(j), "r"(k)
               : "memory");
}

DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int d, int n) {
  asm volatile(TMA_LOAD("5d.shared::cluster.global") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(&map),
               "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n)
               : "memory");
}

DEVICE void load_tile(u32 to, const TensorMap& map, u32 barrier, int i, int j, int k, int l) {
  asm volatile(TMA_LOAD("4d.shared::cluster.global") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map),
               "r"(barrier), "r"(i), "r"(j), "r"(k), "r"(l)
               : "memory");
}

// An operand in shared memory with rows of ROW bytes, swizzled to match. `across` is the distance from 8 rows to the
// next 8. `along` is the distance from a row's end to its continuation, which only a transposed operand has. The
// swizzle follows the address, so an operand may start at any row.
template <int ROW> DEVICE u64 operand(u32 address, u32 across = 8 * ROW, u32 along = 16) {
  constexpr u64 SWIZZLE = ROW == 128 ? 1 : ROW == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | (along >> 4) << 16 | (u64)(across >> 4) << 32 | SWIZZLE << 62;
}

// The same operand, `bytes` further on.
DEVICE u64 moved(u64 descriptor, int bytes) { return descriptor & ~0ull << 32 | (u32)descriptor + (bytes >> 4); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving any use of the sums across this point.
template <int COUNT> DEVICE void pin(f32* sums) {
  EACH(i, COUNT) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT> DEVICE void clear(f32* sums) {
  EACH(i, COUNT) sums[i] = 0;
  pin<COUNT>(sums);
}

// The same in every lane, in a way that the compiler can see.
DEVICE int own_warpgroup() { return __shfl_sync(~0u, THREAD_ID / 128, 0); }

// The first of this lane's two rows among a warpgroup's 64.
DEVICE int own_row() { return THREAD_ID % 128 / 32 * 16 + THREAD_ID % 32 / 4; }

#if CONSUMER_REGISTERS
DEVICE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 56 : 32)); }
DEVICE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS)); }
#else
DEVICE void become_producer() {}
DEVICE void become_consumer() {}
#endif

// Two teams of consumers take alternate jobs, so that one stores while the other multiplies.
DEVICE void await_turn(int team) { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(128 * CONSUMERS) : "memory"); }
DEVICE void pass_turn(int team) { asm volatile("bar.arrive %0, %1;" ::"r"(2 - team), "n"(128 * CONSUMERS) : "memory"); }
