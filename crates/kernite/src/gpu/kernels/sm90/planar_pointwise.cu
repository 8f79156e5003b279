// A 1x1 layer in TF32 whose source has its pixels contiguous, as NCHW does. Rows are pixels, with each image padded to
// whole panels, and columns are channels. Blocks are persistent.

constexpr int TEAM_SIZE = CONSUMERS / TEAMS, PANELS = 2 * TEAM_SIZE * ROWS;
constexpr int PIXEL_BYTES = PANELS * PLANAR_BYTES, STAGE_BYTES = PIXEL_BYTES + RIGHT_BYTES;

STATIC_ASSERT(PANELS <= 32 && ROW_BYTES == 128, "a lane of one warp fetches each panel");

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<STAGES> ring = begin_block<STAGES>(buffers + STAGES * STAGE_BYTES, TEAM_SIZE, source, filter);

  const int jobs = (tiles - BLOCK_ID + BLOCKS - 1) / BLOCKS, warpgroup = own_warpgroup();
  struct Job {
    index_t panel, column, group;
  };
  auto job_numbered = [&](int number) {
    index_t tile = BLOCK_ID + number * BLOCKS;
    const index_t column = take_digit(&tile, column_tiles), row = take_digit(&tile, row_tiles);
    return Job{row * PANELS, column * TILE_N, tile};
  };

  if (warpgroup == CONSUMERS) {
    become_producer();
    const int lane = THREAD_ID % 128;
    if (lane < 32)
      ROLLED_FOR(int number = 0; number < jobs; ++number) {
        const Job job = job_numbered(number);
        index_t image = job.panel + lane;
        const int pixel = take_digit(&image, image_panels) * 32;
        ROLLED_FOR(int channel = 0; channel < chunks * CHUNK; channel += CHUNK, ring.advance()) {
          const u32 buffer = buffers + ring.stage * STAGE_BYTES;
          if (lane == 0) {
            ring.claim(STAGE_BYTES);
            load_right(buffer + PIXEL_BYTES, filter, ring.full(), job.column, channel, 0, job.group);
          }
          __syncwarp();
          if (lane < PANELS)
            load_tile(buffer + lane * PLANAR_BYTES, source, ring.full(), pixel, channel, job.group, image);
        }
      }
  } else {
    become_consumer();
    const int team = warpgroup / TEAM_SIZE, first_panel = warpgroup % TEAM_SIZE * ROWS * 2;
    ROLLED_FOR(int number = 0; number < jobs; ++number) {
      if (number % TEAMS != team) {
        ring.skip(chunks);
        continue;
      }
      f32 sums[ROWS][TILE_N / 2];
      clear<ROWS * TILE_N / 2>(sums[0]);
      if (TEAMS > 1 && number > 0) await_turn(team);
      ROLLED_FOR(int step = 0; step < chunks; ++step) {
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        multiply_planar(sums, ring, buffer + first_panel * PLANAR_BYTES, right_operand(buffer + PIXEL_BYTES));
      }
      if (TEAMS > 1 && number + 1 < jobs) pass_turn(team);
      pin<ROWS * TILE_N / 2>(sums[0]);

      const Job job = job_numbered(number);
      const Output output = OUTPUT_OF(job.group, 0);
      if constexpr (QUADS) {
        index_t image = job.panel + first_panel + THREAD_ID % 128 / 32;
        const index_t pixel = take_digit(&image, image_panels) * 32 + own_quad();
        const Row row = row_numbered(&output, pixel < image_pixels ? image * image_pixels + pixel : rows);
        real quads[TILE_N];
        EACH(i, TILE_N) quads[i] = sums[i % 4 / 2 * (ROWS - 1)][i / 8 * 4 + i / 4 % 2 + i % 2 * 2];
        auto place_of = [&](int i) { return Place{row, column_at(job.column, i)}; };
        begin_vectors<TILE_N / 4>(output, place_of, columns)(quads);
      } else {
        EACH(row, ROWS) {
          index_t image = job.panel + first_panel + 2 * row + own_row() / 32;
          const index_t pixel = take_digit(&image, image_panels) * 32 + own_row() % 32;
          auto row_of = [&](index_t pixel) {
            return row_numbered(&output, pixel < image_pixels ? image * image_pixels + pixel : rows);
          };
          const Row own[2] = {row_of(pixel), row_of(pixel + 8)};
          store_fragments<TILE_N>(output, own, job.column, columns, sums[row]);
        }
      }
    }
  }
}
