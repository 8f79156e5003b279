// The filter gradient in TF32. Rows are panels, each a chunk of one tap's channels; columns are filters; the depth is
// pixels, of which a block takes one split. The gradient has all its pixels contiguous, or else its filters, and then
// the producer's three spare warps turn each of its tiles.

constexpr int PANELS = 2 * CONSUMERS * ROWS, SOURCE_BYTES = PANELS * PLANAR_BYTES,
              STAGE_BYTES = SOURCE_BYTES + TILE_N * 128;
constexpr int TURNERS = 3, GRADIENT_PANELS = TILE_N / 32;

// A warp transposes a panel in place. A lane moves a square of 4 x 4, and each round's squares mirror each other.
DEVICE void turn_panel(char* shared, int panel) {
  const int lane = THREAD_ID % 32, column = lane / 16 * 4 + lane % 4;
  auto square_at = [&](int row, int column) { return panel + row * 512 + (column ^ row % 2 * 4) * 16; };
  auto line = [&](int square, int i) -> uint4& { return *(uint4*)(shared + (square ^ i * (128 + 16))); };
  ROLLED_FOR(int round = 0; round < 2; ++round) {
    // Eight neighbouring lanes meet all banks, both as they read and as they write.
    const int row = (lane / 16 ^ round) * 4 + ((lane / 4 ^ lane) & 2) + lane / 4 % 2;
    const int from = square_at(row, column), to = square_at(column, row);
    const uint4 a = line(from, 0), b = line(from, 1), c = line(from, 2), d = line(from, 3);
    __syncwarp();
    line(to, 0) = {a.x, b.x, c.x, d.x}, line(to, 1) = {a.y, b.y, c.y, d.y};
    line(to, 2) = {a.z, b.z, c.z, d.z}, line(to, 3) = {a.w, b.w, c.w, d.w};
  }
}

STATIC_ASSERT(PANELS <= 32 && STAGES <= 32, "a lane fetches each panel, and two rings share the barriers");
STATIC_ASSERT(!TURNS || TILE_N % 32 == 0, "only whole panels are turned");

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<STAGES> ring = {buffers + STAGES * STAGE_BYTES}, turned = {ring.barriers + ring.BARRIER_BYTES};
  ring.create(CONSUMERS);
  if (TURNS) turned.create(1, 32 * TURNERS);
  if (THREAD_ID == 128 * CONSUMERS) prefetch_map(source), prefetch_map(gradient);
  BARRIER();
  AWAIT_EARLIER_KERNELS();

  index_t group = BLOCK_ID;
  const int first_filter = take_digit(&group, column_tiles) * TILE_N,
            first_panel = take_digit(&group, row_tiles) * PANELS;
  const int split = take_digit(&group, splits), first_step = split * split_steps,
            steps = MIN(split_steps, all_steps - first_step);
  const int warpgroup = own_warpgroup();

  if (warpgroup == CONSUMERS) {
    become_producer();
    const int lane = THREAD_ID % 128;
    if (lane < 32) {
      index_t tap = MIN(first_panel + lane, panels - 1);
      const int channel = take_digit(&tap, chunks) * 32;
      ROLLED_FOR(int step = first_step; step < first_step + steps; ++step, ring.advance()) {
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        const Corner corner = CORNER_OF(step * 32, SPATIAL_RANK);
        if (lane == 0) {
          ring.claim(STAGE_BYTES);
          if (!TURNS) load_tile(buffer + SOURCE_BYTES, gradient, ring.full(), step * 32, first_filter, group);
        }
        __syncwarp();
        if (lane < PANELS)
          load_pixels(buffer + lane * PLANAR_BYTES, source, ring.full(), SPATIAL_RANK, corner, channel, group,
                      group_channels, OFFSETS_OF(tap));
        if (TURNS && lane < GRADIENT_PANELS)
          load_tile(buffer + SOURCE_BYTES + lane * PLANAR_BYTES, gradient, ring.full(), first_filter + 32 * lane,
                    step * 32, group);
      }
    } else if (TURNS) {
      ROLLED_FOR(int step = 0; step < steps; ++step, ring.advance(), turned.advance()) {
        ring.await();
        ROLLED_FOR(int panel = lane / 32 - 1; panel < GRADIENT_PANELS; panel += TURNERS)
          turn_panel(shared, ring.stage * STAGE_BYTES + SOURCE_BYTES + panel * PLANAR_BYTES);
        turned.publish();
      }
    }
  } else {
    become_consumer();
    f32 sums[ROWS][TILE_N / 2];
    clear<ROWS * TILE_N / 2>(sums[0]);
    ROLLED_FOR(int step = 0; step < steps; ++step) {
      const u32 buffer = buffers + ring.stage * STAGE_BYTES;
      if (TURNS) turned.await(), turned.advance();
      multiply_planar(sums, ring, buffer + warpgroup * ROWS * 2 * PLANAR_BYTES, operand<128>(buffer + SOURCE_BYTES));
    }
    pin<ROWS * TILE_N / 2>(sums[0]);

    const Output output = OUTPUT_OF(group, split);
    EACH(row, ROWS) {
      index_t tap = first_panel + 2 * (warpgroup * ROWS + row) + own_row() / 32;
      const index_t channel = take_digit(&tap, chunks) * 32 + own_row() % 32;
      auto row_of = [&](index_t channel) {
        return row_numbered(&output, channel < group_channels ? tap * group_channels + channel : rows);
      };
      const Row own[2] = {row_of(channel), row_of(channel + 8)};
      store_fragments<TILE_N>(output, own, first_filter, columns, sums[row]);
    }
  }
}
