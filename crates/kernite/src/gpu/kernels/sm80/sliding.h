// What `sliding.cu` keeps in shared memory. Both operands are rows of ROW_BYTES of channels, swizzled as TMA would.
// A line has LINE rows of pixels for each chunk of the channels and each tap of the depth. The filter has, for each of
// those and each tap of the width, TILE_N rows for each tap of the height.

constexpr int LANES = 16 / sizeof(source_t), ROW_VECTORS = ROW_BYTES / 16, SLICES = ROW_BYTES / 32;
constexpr int PANELS = WINDOW_D * CHUNKS, PANEL_BYTES = LINE * ROW_BYTES, STACK_BYTES = WINDOW_H * TILE_N * ROW_BYTES;
constexpr int FILTER_BYTES = (PANELS * WINDOW_W * STACK_BYTES + 1023) / 1024 * 1024;
constexpr int HALO_H = WINDOW_H - 1, FOLDED = FOLD_H * FOLD_W;

// The last pixels' windows run past the line, and their results are dropped.
STATIC_ASSERT(LINE_BYTES >= PANELS * PANEL_BYTES + (WINDOW_W - 1) * DILATION_W * ROW_BYTES, "they stay within it");
STATIC_ASSERT(LINE % 64 == 0 && TILE_N % 16 == 0 && THREADS == 128 * TEAMS, "a team is four warps");

DEVICE void meet_team() { asm volatile("bar.sync %0, 128;" ::"r"(1 + THREAD_ID / 128) : "memory"); }

DEVICE u32 swizzled(u32 row, u32 vector) {
  return row * ROW_BYTES + 16 * (vector ^ row * ROW_BYTES / 128 % ROW_VECTORS);
}

// Sixteen bytes of channels on their way to shared memory. Elements that come one by one have a register each, since
// packing them would wait for them.
template <bool IS_WHOLE> struct Channels {
  u32 words[IS_WHOLE ? 4 : LANES];

  DEVICE void load(const source_t* from, bool exists) {
    const uint4 all = exists ? *(const uint4*)from : uint4{};
    words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
  }

  DEVICE void load_lane(int lane, const source_t* from, bool exists) {
    if constexpr (LANES == 8) words[lane] = exists ? *(const u16*)from : 0;
    else words[lane] = exists ? *(const u32*)from : 0;
  }

  DEVICE void store(u32 to) const {
    u32 packed[4];
    EACH(i, 4)
      if constexpr (LANES == 4) packed[i] = rounded_to_tf32(words[i]);
      else if constexpr (IS_WHOLE) packed[i] = words[i];
      else packed[i] = __byte_perm(words[2 * i], words[2 * i + 1], 0x5410);
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(packed[0]), "r"(packed[1]), "r"(packed[2]),
                 "r"(packed[3]));
  }
};
