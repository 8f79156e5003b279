// As in random.rs.
DEVICE u64 draw(u64 seed, u64 position) {
  u64 bits = seed + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A block gathers its cells' spikes as bits in `words`, and then stores them. Every thread must reach both macros.

#define WORDS (THREADS / 32)

#define BEGIN_SPIKES \
  SHARED u32 words[WORDS]; \
  if (THREAD_ID < WORDS) words[THREAD_ID] = 0; \
  BARRIER()

#define END_SPIKES(has_spiked) \
  if (has_spiked) atomic_add(&words[THREAD_ID / 32], 1u << THREAD_ID % 32); \
  BARRIER(); \
  if (THREAD_ID < WORDS && (BLOCK_ID * WORDS + THREAD_ID) * 32 < cells) { \
    spikes[BLOCK_ID * WORDS + THREAD_ID] = words[THREAD_ID]; \
  }
