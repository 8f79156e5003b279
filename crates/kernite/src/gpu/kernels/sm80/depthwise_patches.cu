// Any pass of a depthwise convolution on channels-last images, through a ring of STAGES patches in shared memory.
//
// A block has one slice of CHANNELS channels from start to end, so its taps, or their gradients, stay in registers. It
// takes every `splits`th patch of TILES_H x TILES_W tiles. Patches hold their padding, so no load has a condition.

#define STEP(A) (TRANSPOSED ? TILE_##A / STRIDE_##A : TILE_##A * STRIDE_##A)
#define REACH(A) ((TILES_##A - 1) * STEP(A) + INPUTS(A))
#define patch_t in_t

constexpr int VECTORS = CHANNELS / LANES, SPOTS = TILES_H * TILES_W, TAPS = WINDOW_H * WINDOW_W;
constexpr int PATCH_H = TILES_H * TILE_H, PATCH_W = TILES_W * TILE_W, SOURCE = REACH(H) * REACH(W) * CHANNELS;
constexpr int STAGE = SOURCE + (IS_FILTER_GRADIENT ? PATCH_H * PATCH_W * CHANNELS : 0);
STATIC_ASSERT(STAGES * STAGE * sizeof(in_t) <= ALL_SHARED_BYTES && VECTORS * SPOTS <= THREADS, "the host agrees");

// Starts to copy ROWS x COLUMNS pixels of `image` from (top, left) on, with zeros for what it lacks.
template <int ROWS, int COLUMNS> DEVICE void copy_patch(patch_t* to, const in_t* image, index_t top, index_t left,
                                                        index_t rows, index_t columns, index_t channels,
                                                        index_t row_step, index_t column_step) {
  constexpr int PIECE = 16 / sizeof(in_t), IN_PIXEL = CHANNELS / PIECE, IN_ROW = COLUMNS * IN_PIXEL;
  constexpr int AT_ONCE = CLAMP(THREADS / IN_ROW, 1, ROWS);
  ROLLED_FOR(u32 piece = THREAD_ID; piece < AT_ONCE * IN_ROW; piece += THREADS) {
    const int first = piece / IN_ROW, channel = piece % IN_PIXEL * PIECE;
    const index_t column = left + piece % IN_ROW / IN_PIXEL;
    const index_t present = INSIDE(column, columns) && channel < channels ? rows : 0;
    const in_t* from = image + ((top + first) * row_step + column * column_step + channel);
    const u32 target = (u32)__cvta_generic_to_shared(to) + 16 * piece;
    UNROLLED_FOR(int row = 0; row < ROWS; row += AT_ONCE) {
      if (row + AT_ONCE <= ROWS || row + first < ROWS)
        start_copy(target + 16 * IN_ROW * row, from, INSIDE(top + first + row, present) ? 16 : 0);
      from += AT_ONCE * row_step;
    }
  }
}

#define LOAD_FROM_PATCH(i, j, values) LOAD_VECTOR(patch, corner + ((i) * REACH(W) + (j)) * CHANNELS, LANES, values)

KERNEL {
  extern __shared__ ALIGNED(16) patch_t ring[];
  index_t split = BLOCK_ID;
  const index_t first_channel = take_digit(&split, slices) * CHANNELS;
  const int lane = THREAD_ID % VECTORS * LANES, spot = THREAD_ID / VECTORS;
  const int tile_h = spot / TILES_W, tile_w = spot % TILES_W;
  const index_t c = first_channel + lane;
  const bool is_live = spot < SPOTS && c < in_channels;
  const int corner = (tile_h * STEP(H) * REACH(W) + tile_w * STEP(W)) * CHANNELS + lane;

  const auto fetch = [&](index_t job, int stage) {
    if (job < jobs) {
      const index_t cell_w = take_digit(&job, patch_columns) * TILES_W, cell_h = take_digit(&job, patch_rows) * TILES_H;
      copy_patch<REACH(H), REACH(W)>(ring + stage * STAGE, in + (job * in_n + first_channel),
                                     FIRST_INPUT(H, cell_h, pad_h), FIRST_INPUT(W, cell_w, pad_w), in_rows, in_columns,
                                     in_channels - first_channel, in_h, in_w);
#if IS_FILTER_GRADIENT
      copy_patch<PATCH_H, PATCH_W>(ring + stage * STAGE + SOURCE, dy + (job * dy_n + first_channel), cell_h * TILE_H,
                                   cell_w * TILE_W, dy_rows, dy_columns, in_channels - first_channel, dy_h, dy_w);
#endif
    }
    commit_copies();
  };
  ROLLED_FOR(int stage = 0; stage < STAGES - 1; ++stage) fetch(split + stage * splits, stage);

  real taps[WINDOW_H][WINDOW_W][LANES] = {};
#if !IS_FILTER_GRADIENT
  // The filter passes through the stage that is still free, since a channel's taps may lie apart from the next one's.
  real* const turned = (real*)(ring + (STAGES - 1) * STAGE);
  constexpr int PITCH = TAPS | 1;
  STATIC_ASSERT((STAGES - 1) * STAGE * sizeof(in_t) + CHANNELS * PITCH * sizeof(real) <= ALL_SHARED_BYTES, "it fits");
  EACH(turn, (CHANNELS * TAPS + THREADS - 1) / THREADS) {
    const u32 item = turn * THREADS + THREAD_ID, own = item / TAPS, tap = item % TAPS;
    const index_t channel = MIN(first_channel + (index_t)own, in_channels - 1), r = tap / WINDOW_W, s = tap % WINDOW_W;
    if (own < CHANNELS)
      turned[own * PITCH + tap] = LOAD(filter, ORIGIN(filter, 0, 0, channel) + r * filter_h + s * filter_w);
  }
  BARRIER();
  EACH(tap, TAPS)
    EACH(l, LANES) taps[tap / WINDOW_W][tap % WINDOW_W][l] = turned[(lane + l) * PITCH + tap];
#endif

  int stage = 0;
  ROLLED_FOR(index_t job = split; job < jobs; job += splits, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    await_copies<STAGES - 2>();
    BARRIER();
    fetch(job + (STAGES - 1) * splits, (stage > 0 ? stage : STAGES) - 1);
    if (!is_live) continue;
    const patch_t* const patch = ring + stage * STAGE;
    real tile[TILE_H][TILE_W][LANES] = {};
#if IS_FILTER_GRADIENT
    const int first = SOURCE + (tile_h * TILE_H * PATCH_W + tile_w * TILE_W) * CHANNELS + lane;
    EACH(row, TILE_H)
      EACH(column, TILE_W) LOAD_VECTOR(patch, first + (row * PATCH_W + column) * CHANNELS, LANES, tile[row][column]);
    EACH_PRODUCT_OF(LOAD_FROM_PATCH, taps[r][s][l] += input * tile[row][column][l]);
#else
    index_t n = job;
    const index_t left = take_digit(&n, patch_columns) * PATCH_W + tile_w * TILE_W;
    const index_t top = take_digit(&n, patch_rows) * PATCH_H + tile_h * TILE_H;
    EACH_PRODUCT_OF(LOAD_FROM_PATCH, tile[row][column][l] += input * taps[r][s][l]);
    Fetched fetched[TILE_H][TILE_W];
    EACH(row, TILE_H)
      EACH(column, TILE_W) FETCH_INPUTS(0, n, c, top + row, left + column, fetched[row][column]);
    EACH(row, TILE_H)
      EACH(column, TILE_W) STORE_RESULTS(0, n, c, top + row, left + column, tile[row][column], fetched[row][column]);
#endif
  }

#if IS_FILTER_GRADIENT
  // The spots add up their sums in the ring, as many taps at a time as it holds.
  constexpr int AT_ONCE = MIN(ALL_SHARED_BYTES / (int)(SPOTS * CHANNELS * sizeof(real)), TAPS);
  real* const meeting = (real*)ring;
  UNROLLED_FOR(int first = 0; first < TAPS; first += AT_ONCE) {
    const int count = MIN(AT_ONCE, TAPS - first);
    BARRIER();
    EACH(i, count)
      EACH(l, LANES)
        if (spot < SPOTS)
          meeting[(spot * count + i) * CHANNELS + lane + l] = taps[(first + i) / WINDOW_W][(first + i) % WINDOW_W][l];
    BARRIER();
    ROLLED_FOR(int item = THREAD_ID; item < count * CHANNELS; item += THREADS) {
      const index_t tap = first + item / CHANNELS, channel = first_channel + item % CHANNELS;
      real total = 0;
      EACH(other, SPOTS) total += meeting[other * count * CHANNELS + item];
      if (channel < in_channels)
        out[ORIGIN(out, split, 0, channel) + tap / WINDOW_W * out_h + tap % WINDOW_W * out_w] = total;
    }
  }
#endif
}
