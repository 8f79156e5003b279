// Warpgroup products: 64 rows by N columns by 32 bytes of depth, of the type that WGMMA_FORM names.
//
// An `asm` statement must spell out its registers, so the host follows this header with one DECLARE_WGMMA for each N
// that a kernel uses. NAMES are the sums' placeholders, P0 to P6 the next ones, and the rest the sums' constraints.

template <int N> struct Wgmma;

#if ELEMENT_BYTES == 2
#define WGMMA_TRANSPOSES(flags) flags
#else
#define WGMMA_TRANSPOSES(flags)
#endif

#define WGMMA_TEXT(N, NAMES, LEFT, RIGHT, ADDS, TRANSPOSES) \
  "{ .reg .pred p; setp.ne.b32 p, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N WGMMA_FORM " {" NAMES "}, " LEFT \
  ", " RIGHT ", p, 1, 1" WGMMA_TRANSPOSES(TRANSPOSES) "; }"

#define DECLARE_WGMMA(N, NAMES, P0, P1, P2, P3, P4, P5, P6, ...) \
  template <> struct Wgmma<N> { \
    STATIC_ASSERT(N % 8 == 0 && N >= 8 && N <= 256, "a product has 8 to 256 columns, in eights"); \
    template <int LEFT, int RIGHT> static DEVICE void start(f32* d, u64 a, u64 b, int adds) { \
      asm volatile(WGMMA_TEXT(N, NAMES, P0, P1, P2, ", " P3 ", " P4) \
                   : __VA_ARGS__ \
                   : "l"(a), "l"(b), "r"(adds), "n"(LEFT), "n"(RIGHT)); \
    } \
    template <int LEFT, int RIGHT> static DEVICE void start(f32* d, const u32* a, u64 b, int adds) { \
      STATIC_ASSERT(!LEFT, "registers have one layout"); \
      asm volatile(WGMMA_TEXT(N, NAMES, "{" P0 ", " P1 ", " P2 ", " P3 "}", P4, P5, ", " P6) \
                   : __VA_ARGS__ \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"(RIGHT)); \
    } \
  }

// Starts adding a product to a thread's N / 2 sums, or replacing them if not `adds`. `left` is an `operand` or four
// registers. An operand is transposed if its depth is not the contiguous side.
template <int N, bool TRANSPOSES_LEFT = false, bool TRANSPOSES_RIGHT = false, class Left>
DEVICE void wgmma(f32* sums, Left left, u64 right, bool adds = true) {
  STATIC_ASSERT(ELEMENT_BYTES == 2 || !(TRANSPOSES_LEFT || TRANSPOSES_RIGHT), "only 16-bit types can be transposed");
  Wgmma<N>::template start<TRANSPOSES_LEFT, TRANSPOSES_RIGHT>(sums, left, right, adds);
}

// An operand in shared memory with rows of ROW bytes, swizzled to match. `across` is the distance from 8 rows to the
// next 8. `along` is the distance from a row's end to its continuation, which only a transposed operand has. The
// swizzle follows the address, so an operand may start at any row.
template <int ROW> DEVICE u64 operand(u32 address, u32 across = 8 * ROW, u32 along = 16) {
  STATIC_ASSERT(ROW == 32 || ROW == 64 || ROW == 128, "a swizzled row has 32, 64 or 128 bytes");
  constexpr u64 SWIZZLE = ROW == 128 ? 1 : ROW == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | (along >> 4) << 16 | (u64)(across >> 4) << 32 | SWIZZLE << 62;
}

// The same operand, `bytes` further on.
DEVICE u64 moved(u64 descriptor, int bytes) { return descriptor & ~0ull << 32 | (u32)descriptor + (bytes >> 4); }

// Lets wgmma and TMA see what this thread has stored in shared memory.
DEVICE void show_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

// The first of this lane's two rows among a warpgroup's 64.
DEVICE int own_row() { return THREAD_ID % 128 / 32 * 16 + THREAD_ID % 32 / 4; }
