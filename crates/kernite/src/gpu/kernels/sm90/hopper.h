// Hopper's barriers and copy engine (TMA). A block has CONSUMERS warpgroups that multiply, and after them a producer
// whose first thread feeds them.

STATIC_ASSERT(THREADS == 128 * (CONSUMERS + 1), "a block is its consumers and one producer");

struct ALIGNED(64) TensorMap {
  char opaque[128];
};

DEVICE void await_phase(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// One thread's place in a ring of SIZE buffers or fewer, each with a "full" and an "empty" barrier.
template <int SIZE> struct Ring {
  static constexpr int BARRIER_BYTES = 16 * SIZE;
  STATIC_ASSERT(SIZE >= 1 && SIZE <= 64, "the barriers of a block have 1024 bytes");
  u32 barriers, size = SIZE, stage = 0, parity = 0;

  DEVICE u32 full() const { return barriers + 16 * stage; }

  // `readers` warpgroups release each buffer, and `writers` threads fill it.
  DEVICE void create(int readers, int writers = 1) const {
    if (THREAD_ID >= size) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %2; mbarrier.init.shared::cta.b64 [%0 + 8], %1;" ::"r"(
                     barriers + 16 * THREAD_ID),
                 "r"(readers), "r"(writers));
    show_to_products();
  }

  DEVICE void advance() {
    if (++stage == size) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 steps) {
    stage += steps;
    parity ^= stage / size & 1;
    stage %= size;
  }

  // The producer waits for the buffer, and announces the bytes that will fill it.
  DEVICE void claim(u32 bytes) const {
    await_phase(full() + 8, parity ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }

  // A writer has stored its part of the buffer, for products to read.
  DEVICE void publish() const { show_to_products(), arrive(full()); }

  DEVICE void await() const { await_phase(full(), parity); }

  // A warpgroup has read the buffer before this one.
  DEVICE void release_previous() const {
    const u32 empty = barriers + 16 * (stage ? stage - 1 : size - 1) + 8;
    if (THREAD_ID % 128 == 0) arrive(empty);
  }
};

// Sets up a ring whose barriers are at `barriers`, while the kernel before this one may still be running.
template <int SIZE> DEVICE Ring<SIZE> begin_block(u32 barriers, int readers, const TensorMap& left,
                                                  const TensorMap& right, u32 size = SIZE) {
  const Ring<SIZE> ring = {barriers, size};
  ring.create(readers);
  if (THREAD_ID == 128 * CONSUMERS) prefetch_map(left), prefetch_map(right);
  BARRIER();
  AWAIT_EARLIER_KERNELS();
  return ring;
}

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

// The same in every lane, in a way that the compiler can see.
DEVICE int own_warpgroup() { return __shfl_sync(~0u, THREAD_ID / 128, 0); }

// Picks one thread of a warpgroup, in a way that lets the compiler keep its addresses in uniform registers.
DEVICE bool is_feeder() {
  if (__shfl_sync(~0u, THREAD_ID / 32 % 4, 0) != 0) return false;
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

#if CONSUMER_REGISTERS
constexpr int PRODUCER_REGISTERS = (CONSUMERS == 2 ? 504 : 512) - CONSUMERS * CONSUMER_REGISTERS;
DEVICE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS)); }
DEVICE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS)); }
#else
DEVICE void become_producer() {}
DEVICE void become_consumer() {}
#endif

// Two teams of consumers take alternate jobs, so that one stores while the other multiplies.
DEVICE void await_turn(int team) { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(128 * CONSUMERS) : "memory"); }

// Best called within a job's last step: after the loop, the compiler first works out the addresses for storing.
DEVICE void pass_turn(int team, bool is_due = true) {
  if (is_due) asm volatile("bar.arrive %0, %1;" ::"r"(2 - team), "n"(128 * CONSUMERS) : "memory");
}
