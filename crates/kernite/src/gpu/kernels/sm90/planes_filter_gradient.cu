// The filter gradient in TF32, from images whose rows are contiguous, as in NCHW. The depth of a product is eight
// pixels of a row. Its rows are taps of a chunk of channels, which threads gather from one patch of the source.
//
// Its columns are filters. At stride 1 they are STACK rows of the gradient side by side, which stand for as many taps
// of the height.

constexpr int TILE_W = 32, FILTERS = TILE_N / STACK, GRADIENT_BYTES = (TILE_H + STACK - 1) * FILTERS * 128;
constexpr int LINE_BYTES = 4 * PITCH * CHUNK, SOURCE_BYTES = PATCH_D * PATCH_H * LINE_BYTES;
constexpr int STAGE_BYTES = (GRADIENT_BYTES + SOURCE_BYTES + 1023) / 1024 * 1024;

STATIC_ASSERT(FILTERS % 16 == 0 && PITCH % 4 == 0, "stores take 16 columns, and TMA 16 bytes");

// Adds the products of the first SLICES x 8 pixels of a tile's rows. `places` are those of this lane's taps.
template <int SLICES> DEVICE void multiply_tile(f32 (*sums)[TILE_N / 2], u32 buffer, u32 (*places)[2], int height) {
  ROLLED_FOR(int h = 0; h < height; ++h) {
    u32 left[SLICES][ROWS][4];
    EACH(slice, SLICES)
      EACH(block, ROWS)
        EACH(i, 4)
          asm volatile("ld.shared.b32 %0, [%1];"
                       : "=r"(left[slice][block][i])
                       : "r"(buffer + h * STRIDE_H * LINE_BYTES + places[block][i % 2] +
                             (8 * slice + i / 2 * 4) * 4 * STRIDE_W));
    const u64 right = operand<128>(buffer + h * FILTERS * 128);
    begin_products();
    EACH(slice, SLICES)
      EACH(block, ROWS) wgmma<TILE_N>(sums[block], left[slice][block], moved(right, 32 * slice));
    commit_products();
    await_products<0>();
  }
}

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<STAGES> ring = begin_block<STAGES>(buffers + STAGES * STAGE_BYTES, CONSUMERS, source, gradient);

  index_t split = BLOCK_ID;
  const int channel = take_digit(&split, chunks) * CHUNK, first_filter = take_digit(&split, filter_tiles) * FILTERS,
            group = take_digit(&split, groups);
  const int first_step = split * split_steps, end_step = MIN(first_step + split_steps, all_steps);
  const int warpgroup = own_warpgroup();
  struct Tile {
    int n, d, h, w;
  };
  auto tile_numbered = [&](index_t n) {
    const int w = take_digit(&n, tiles_w) * TILE_W, h = take_digit(&n, tiles_h) * TILE_H, d = take_digit(&n, output_d);
    return Tile{(int)n, d, h, w};
  };

  if (warpgroup == CONSUMERS) {
    become_producer();
    if (is_feeder())
      ROLLED_FOR(int step = first_step; step < end_step; ++step, ring.advance()) {
        const Tile tile = tile_numbered(step);
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        ring.claim(GRADIENT_BYTES + SOURCE_BYTES);
        load_box(buffer, gradient, ring.full(), tile.w, group * columns + first_filter, tile.h + gradient_h, tile.d,
                 tile.n);
        load_box(buffer + GRADIENT_BYTES, source, ring.full(), tile.w * STRIDE_W + patch_w,
                 group * group_channels + channel, tile.h * STRIDE_H + patch_h, tile.d * stride_d + patch_d, tile.n);
      }
  } else {
    become_consumer();
    // Taps are counted here by their position in the window, whichever way the filter is stored.
    struct Tap {
      int d, h, w, channel;
    };
    auto tap_of = [&](int block, int half) {
      index_t d = (warpgroup * ROWS + block) * 64 + own_row() + 8 * half;
      const int own = d % CHUNK;
      d /= CHUNK;
      const int w = take_digit(&d, window_w), h = take_digit(&d, gathered_h);
      return Tap{(int)d, h, w, own};
    };
    u32 places[ROWS][2];
    EACH(block, ROWS)
      EACH(half, 2) {
        const Tap tap = tap_of(block, half);
        const int line = MIN(tap.d, window_d - 1) * dilation_d * PATCH_H + tap.h * dilation_h;
        places[block][half] = GRADIENT_BYTES + line * LINE_BYTES +
                              4 * (tap.channel * PITCH + first_w + tap.w * dilation_w + THREAD_ID % 4 * STRIDE_W);
      }

    f32 sums[ROWS][TILE_N / 2];
    clear<ROWS * TILE_N / 2>(sums[0]);
    ROLLED_FOR(int step = first_step; step < end_step; ++step) {
      const Tile tile = tile_numbered(step);
      const int height = MIN(TILE_H, lines - tile.h), width = output_w - tile.w;
      const u32 buffer = buffers + ring.stage * STAGE_BYTES;
      ring.await();
      if (LAST_SLICES < 4 && width < TILE_W) multiply_tile<LAST_SLICES>(sums, buffer, places, height);
      else multiply_tile<4>(sums, buffer, places, height);
      ring.advance();
      ring.release_previous();
    }
    pin<ROWS * TILE_N / 2>(sums[0]);

    const Output output = OUTPUT_OF(group, split);
    EACH(block, ROWS)
      EACH(stacked, STACK) {
        auto row_of = [&](int half) {
          const Tap tap = tap_of(block, half);
          const int h = tap.h + STACK - 1 - stacked;
          const bool exists = tap.d < window_d && channel + tap.channel < group_channels;
          return flip ? row_at(&output, window_d - 1 - tap.d, row_size1.value - 1 - h, window_w.value - 1 - tap.w,
                               channel + tap.channel, exists)
                      : row_at(&output, tap.d, h, tap.w, channel + tap.channel, exists);
        };
        const Row own[2] = {row_of(0), row_of(1)};
        store_fragments<FILTERS>(output, own, first_filter, columns, sums[block] + stacked * FILTERS / 2);
      }
  }
}
