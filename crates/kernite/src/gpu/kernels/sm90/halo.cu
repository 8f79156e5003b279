// The forward pass and the data gradient at stride 1, for few channels. A tile of the source is loaded once, with its
// halo, and each tap is that same tile addressed a few pixels further on. A block keeps to one group and one tile of
// columns, so a small filter stays resident.
//
// The 64 rows of a product are either an 8 x 8 patch, or a run through the loaded tile with the halo's columns wasted.

constexpr int TEAM_SIZE = CONSUMERS / TEAMS, TAP_PITCH = (RIGHT_BYTES + 1023) / 1024 * 1024,
              TAP_ROW_BYTES = WINDOW_W * TAP_PITCH;
constexpr int HALO_H = (WINDOW_H - 1) * (SOURCE_STEP_H < 0 ? -SOURCE_STEP_H : SOURCE_STEP_H),
              PATCHES_W = MAX(TILE_W / 8, 1);

DEVICE int first_position(int block) {
  return IS_PATCHED ? block / PATCHES_W * 8 * PITCH + block % PATCHES_W * 8 : 64 * block;
}

struct Tile {
  int n, d, h, w;
};

STATIC_ASSERT(PITCH <= 256 && TILE_H + HALO_H <= 256, "a side of TMA's box is at most 256");
STATIC_ASSERT(HALO_STAGES + TAP_STAGES <= 64, "the barriers of a block have 1024 bytes");
STATIC_ASSERT(!IS_PATCHED || TILE_H * TILE_W == TEAM_SIZE * ROWS * 64, "patches cover the tile");

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  // The tiles come first, so that a run that ends past the last of them still reads shared memory.
  const u32 halos = shared_address(shared), taps = halos + HALO_STAGES * HALO_BYTES;
  Ring<HALO_STAGES> halo_ring = {taps + TAP_STAGES * TAP_ROW_BYTES};
  Ring<TAP_STAGES> tap_ring = {halo_ring.barriers + halo_ring.BARRIER_BYTES};
  halo_ring.create(TEAM_SIZE);
  tap_ring.create(TEAM_SIZE);
  if (THREAD_ID == 128 * CONSUMERS) prefetch_map(source), prefetch_map(filter);
  BARRIER();
  AWAIT_EARLIER_KERNELS();

  index_t worker = BLOCK_ID;
  const index_t column = take_digit(&worker, column_tiles) * TILE_N, group = take_digit(&worker, groups);
  const int jobs = (tiles - worker + workers - 1) / workers, loads = WINDOW_D * chunks, warpgroup = own_warpgroup();
  auto tile_numbered = [&](int number) {
    index_t n = worker + number * workers;
    const int w = take_digit(&n, tiles_w) * TILE_W, h = take_digit(&n, tiles_h) * TILE_H, d = take_digit(&n, row_size1);
    return Tile{(int)n, d, h, w};
  };

  if (warpgroup == CONSUMERS) {
    become_producer();
    if (is_feeder())
      ROLLED_FOR(int number = 0; number < jobs; ++number) {
        const Tile tile = tile_numbered(number);
        ROLLED_FOR(int channel = 0; channel < chunks * CHUNK; channel += CHUNK)
          ROLLED_FOR(int d = 0; d < WINDOW_D; ++d) {
            halo_ring.claim(PITCH * (TILE_H + HALO_H) * ROW_BYTES);
            load_box(halos + halo_ring.stage * HALO_BYTES, source, halo_ring.full(), group * group_channels + channel,
                     tile.w + lower_w, tile.h + lower_h, tile.d + lower_d + OFFSET_D + d * SOURCE_STEP_D, tile.n);
            halo_ring.advance();
            if (IS_RESIDENT && number > 0) continue;
            ROLLED_FOR(int h = 0; h < WINDOW_H; ++h, tap_ring.advance()) {
              tap_ring.claim(WINDOW_W * RIGHT_BYTES);
              ROLLED_FOR(int w = 0; w < WINDOW_W; ++w)
                load_right(taps + tap_ring.stage * TAP_ROW_BYTES + w * TAP_PITCH, filter, tap_ring.full(), column,
                           channel, (d * WINDOW_H + h) * WINDOW_W + w, group);
            }
          }
      }
  } else {
    become_consumer();
    const int team = warpgroup / TEAM_SIZE, first_block = warpgroup % TEAM_SIZE * ROWS;
    ROLLED_FOR(int number = 0; number < jobs; ++number) {
      if (number % TEAMS != team) {
        halo_ring.skip(loads);
        tap_ring.skip(loads * WINDOW_H);
        continue;
      }

      const Output output = OUTPUT_OF(group, 0);
      auto row_of = [&](int block, int half) {
        const Tile tile = tile_numbered(number);
        const int row = own_row() + 8 * half;
        const u32 position = first_position(first_block + block) + (IS_PATCHED ? row / 8 * PITCH + row % 8 : row);
        const int h = position / PITCH, w = position % PITCH;
        const bool exists = h < TILE_H && w < TILE_W && tile.h + h < row_size2.value && tile.w + w < row_size3.value;
        return row_at(&output, tile.n, tile.d, tile.h + h, tile.w + w, exists);
      };
      auto store = begin_store<ROWS, TILE_N>(output, row_of, column, columns);

      f32 sums[ROWS][TILE_N / 2];
      clear<ROWS * TILE_N / 2>(sums[0]);
      if (TEAMS > 1 && number > 0) await_turn(team);
      ROLLED_FOR(int load = 0; load < loads; ++load, halo_ring.advance()) {
        u64 pixels[ROWS];
        EACH(row, ROWS) {
          const int position = first_position(first_block + row) + OFFSET_H * PITCH + OFFSET_W;
          pixels[row] = operand<ROW_BYTES>(halos + halo_ring.stage * HALO_BYTES + position * ROW_BYTES,
                                           (IS_PATCHED ? PITCH : 8) * ROW_BYTES);
        }
        halo_ring.await();
        ROLLED_FOR(int h = 0; h < WINDOW_H; ++h, tap_ring.advance()) {
          const u64 weights = right_operand(taps + tap_ring.stage * TAP_ROW_BYTES);
          if (!IS_RESIDENT) tap_ring.await();
          else if (number < TEAMS) await_phase(tap_ring.full(), 0);
          begin_products();
          EACH(w, WINDOW_W)
            EACH(slice, SLICES)
              EACH(row, ROWS)
                wgmma<TILE_N, false, RIGHT_IS_TRANSPOSED>(
                    sums[row],
                    moved(pixels[row], (h * SOURCE_STEP_H * PITCH + w * SOURCE_STEP_W) * ROW_BYTES + 32 * slice),
                    moved(weights, w * TAP_PITCH + slice * RIGHT_SLICE_BYTES));
          commit_products();
          pass_turn(team, TEAMS > 1 && number + 1 < jobs && load + 1 == loads && h + 1 == WINDOW_H);
          await_products<1>();
          if (!IS_RESIDENT && (load > 0 || h > 0)) tap_ring.release_previous();
          if (load > 0 && h == 0) halo_ring.release_previous();
        }
      }
      await_products<0>();
      pin<ROWS * TILE_N / 2>(sums[0]);
      halo_ring.release_previous();
      if (!IS_RESIDENT) tap_ring.release_previous();
      store(sums[0]);
    }
  }
}
