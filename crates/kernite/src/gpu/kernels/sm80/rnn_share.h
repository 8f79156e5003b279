// A block's share of a recurrent matrix, and its product with the vectors that all MEMBERS of its group send.
//
// The weights are the left operand of the tensor cores, and the EXAMPLES the columns of the right. The warps divide the
// depth, in fragments of 16, so each word of a vector is fetched once, straight into the register that needs it.
//
// Two slots of mail take turns. A block can send a step only when it has every member's part of the step before, which
// each sent after it had read the slot that is now overwritten.

constexpr int WARPS = THREADS / 32, COLUMN_TILES = (EXAMPLES + 7) / 8;
// The instructions that take a fragment.
constexpr int HALVES = sizeof(weights_t) / 2;

// A value as products take it, in the upper bits.
DEVICE u32 word_of(real value) {
  if (HALVES == 1) return (u32)ENCODE(weights, value) << 16;
  u32 word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word & ~3u;
}

// A vector has VALUES for each of WIDTH units. Of a thread's pieces of 16 bytes, which lie as rnn_fragments.cu leaves
// them, the first HELD stay in registers and the rest in shared memory.
template <int WIDTH, int VALUES, int ROWS, int HELD> struct Share {
  static constexpr int DEPTH = (WIDTH * VALUES + 3) / 4 * 4, FRAGMENTS = (DEPTH + 15) / 16;
  static constexpr int SPAN = (FRAGMENTS + WARPS - 1) / WARPS, TILES = (ROWS + 15) / 16, PIECES = SPAN * TILES * HALVES;
  // So many fragments are in flight at a time.
  static constexpr int WINDOW = MIN(SPAN, MAX(FETCHES / COLUMN_TILES, 1));
  // With few tiles, an instruction would wait for the one before it.
  static constexpr int CHAINS = TILES * COLUMN_TILES < 3 && SPAN * HALVES > 2 ? 2 : 1;
  static constexpr int PITCH = 16 * TILES + 4, PARTIAL_BYTES = 4 * WARPS * EXAMPLES * PITCH;
  using Vectors = Mail<16 * FRAGMENTS * EXAMPLES>;
  static constexpr int REST_BYTES = 16 * THREADS * (PIECES - HELD), SHARED_BYTES = REST_BYTES + Vectors::SHARED_BYTES;

  Vectors mail;
  uint4 held[HELD];
  uint4* rest;
  real* partials;

  DEVICE void load(const weights_t* all, index_t share, u32* global, char* shared, real* sums) {
    const uint4* pieces = (const uint4*)all + share * PIECES * THREADS + THREAD_ID;
    rest = (uint4*)shared + THREAD_ID, partials = sums;
    EACH(piece, HELD) held[piece] = pieces[piece * THREADS];
    for (int piece = HELD; piece < PIECES; ++piece) rest[(piece - HELD) * THREADS] = pieces[piece * THREADS];
    mail.open(global, shared + REST_BYTES);
  }

  DEVICE void send(int step, int column, int unit, const real* values) const {
    const auto place = [&](int depth) { return (depth / 16u * EXAMPLES + column) * 16 + depth % 16u; };
    const u32 tag = tag_of(step);
    u32 words[4];
    EACH(v, VALUES) words[v] = word_of(values[v]) | tag;
    if (VALUES == 4) mail.template send<4>(step, place(4 * unit), words);
    else
      EACH(v, VALUES) mail.template send<1>(step, place(VALUES * unit + v), words + v);
    words[0] = tag;
    EACH(zero, DEPTH - WIDTH * VALUES)
      if (unit == WIDTH - 1) mail.template send<1>(step, place(WIDTH * VALUES + zero), words);
  }

  // Multiplies the vectors of `step`, of the examples that have it. `lengths` are those of the lane's columns.
  DEVICE void multiply(int step, const int* lengths) {
    const int warp = THREAD_ID / 32, lane = THREAD_ID % 32;
    const u32 tag = tag_of(step);
    int lanes = 0;
    EACH(c, COLUMN_TILES) lanes += __popc(__ballot_sync(~0u, step < lengths[c]));
    mail.await(step, lanes * (DEPTH / 4));

    f32 sums[CHAINS][TILES][COLUMN_TILES][4] = {};
    UNROLLED_FOR(int first = 0; first < SPAN; first += WINDOW) {
      const int count = MIN(WINDOW, SPAN - first);
      u32 words[WINDOW][COLUMN_TILES][4], differences;
      EACH(f, count)
        EACH(c, COLUMN_TILES)
          EACH(w, 4) words[f][c][w] = tag;
      do {
        EACH(f, count)
          EACH(c, COLUMN_TILES) {
            const int fragment = warp * SPAN + first + f;
            if (step < lengths[c] && (DEPTH == 16 * WARPS * SPAN || 16 * fragment + lane % 4 * 4 < DEPTH))
              mail.fetch(step, 16 * EXAMPLES * fragment + 128 * c + 4 * lane, words[f][c]);
          }
        differences = 0;
        EACH(f, count)
          EACH(c, COLUMN_TILES)
            EACH(w, 4) differences |= words[f][c][w] ^ tag;
      } while (is_stale(differences));

      EACH(f, count)
        EACH(half, HALVES)
          EACH(tile, TILES) {
            const int turn = (first + f) * HALVES + half, piece = turn * TILES + tile;
            const uint4 weights = piece < HELD ? held[piece < HELD ? piece : 0] : rest[(piece - HELD) * THREADS];
            const u32 left[] = {weights.x, weights.y, weights.z, weights.w};
            EACH(c, COLUMN_TILES) {
              const u32* own = words[f][c];
              const u32 pairs[] = {__byte_perm(own[0], own[1], 0x7632), __byte_perm(own[2], own[3], 0x7632)};
              multiply_add(sums[turn % CHAINS][tile][c], left, HALVES == 1 ? pairs : own + 2 * half);
            }
          }
    }

    EACH(tile, TILES)
      EACH(c, COLUMN_TILES)
        EACH(i, 4) {
          const int column = 8 * c + lane % 4 * 2 + i % 2, row = 16 * tile + i / 2 * 8 + lane / 4;
          const real sum = CHAINS == 1 ? sums[0][tile][c][i] : sums[0][tile][c][i] + sums[CHAINS - 1][tile][c][i];
          if (EXAMPLES >= 8 || column < EXAMPLES) partials[(warp * EXAMPLES + column) * PITCH + row] = sum;
        }
    BARRIER();
  }

  // The COUNT results of the block's unit `own`. A barrier must come between this and the next product.
  template <int COUNT> DEVICE void gather(int column, int own, real* sums) const {
    struct ALIGNED(COUNT == 4 ? 16 : 4) Results {
      real of[COUNT];
    };
    EACH(warp, MIN(WARPS, (FRAGMENTS + SPAN - 1) / SPAN)) {
      const Results part = ((const Results*)(partials + (warp * EXAMPLES + column) * PITCH))[own];
      EACH(i, COUNT) sums[i] = warp == 0 ? part.of[i] : sums[i] + part.of[i];
    }
  }
};
