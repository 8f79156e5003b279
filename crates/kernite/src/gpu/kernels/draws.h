// The host's `draw_key` and `draw`, which give the same bits.

#define GOLDEN_STEP 0x9e3779b97f4a7c15UL

DEVICE u64 scramble(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9UL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebUL;
  return bits ^ bits >> 31;
}

DEVICE u64 draw_key(u64 seed, u64 count) { return scramble(scramble(seed + GOLDEN_STEP) + count * GOLDEN_STEP); }
DEVICE u64 draw(u64 key, u64 index) { return scramble(key + index * GOLDEN_STEP) >> 32; }
