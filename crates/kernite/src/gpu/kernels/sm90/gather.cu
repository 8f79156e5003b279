// The forward pass and the data gradient. Rows are pixels and columns are channels.
// Blocks are persistent. A job is one stride phase of one tile; a team's warpgroups each take ROWS x 64 of its rows.
// A block takes all the phases of its tiles, unless tiles are so few that it SPREADS_PHASES over the blocks too.
// After `filter_jobs` jobs, each stage of the ring already holds the part of the filter that it needs.

constexpr int TEAM_SIZE = CONSUMERS / TEAMS, TILE_M = TEAM_SIZE * ROWS * 64;
constexpr int PIXEL_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = PIXEL_BYTES + (RIGHT_BYTES + 1023) / 1024 * 1024;
constexpr int OWN_PHASES = SPREADS_PHASES ? 1 : PHASES;

// For each axis: its first result, its taps, and how far the first of them is into the window.
struct Phase {
  int first[3], taps[3], offset[3], tap;
};
#if PHASES > 1
__constant__ Phase phases[PHASES] = PHASE_TABLE;
#define PHASE_NUMBERED(number) phases[number]
#else
// As arguments, so that one kernel serves every window.
#define PHASE_NUMBERED(number) \
  Phase { {}, {(int)taps_d, (int)taps_h, (int)taps_w}, {(int)offset_d, (int)offset_h, (int)offset_w}, (int)first_tap }
#endif

struct Job {
  index_t row, column, group;
  Phase phase;
};

// Adds a carry to a digit, and gives the next one.
DEVICE bool count(int& digit, int size, bool carries) {
  const bool wraps = digit + carries == size;
  digit = wraps ? 0 : digit + carries;
  return wraps;
}

STATIC_ASSERT(TILE_M <= 256, "TMA copies at most 256 rows at once");
STATIC_ASSERT(CONSUMERS % TEAMS == 0 && TEAMS <= 2, "one team, or two alike");

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<MOST_STAGES> ring =
      begin_block<MOST_STAGES>(buffers + stages * STAGE_BYTES + BULK_BLOCK_BYTES, TEAM_SIZE, source, filter, stages);

  const int jobs = (tiles - BLOCK_ID + BLOCKS - 1) / BLOCKS * OWN_PHASES, warpgroup = own_warpgroup();
  auto job_numbered = [&](u32 number) {
    index_t tile = BLOCK_ID + number / OWN_PHASES * BLOCKS;
    const index_t column = take_digit(&tile, column_tiles), row = take_digit(&tile, row_tiles);
    const int phase = SPREADS_PHASES ? tile % PHASES : number % PHASES;
    return Job{row * TILE_M, column * TILE_N, SPREADS_PHASES ? tile / PHASES : tile, PHASE_NUMBERED(phase)};
  };
  auto steps_of = [&](const Job& job) { return chunks * job.phase.taps[0] * job.phase.taps[1] * job.phase.taps[2]; };

  if (warpgroup == CONSUMERS) {
    become_producer();
    // One thread issues every copy, so its loop must be short: one for each rank, with no branch to count the taps.
    auto feed = [&](int rank) {
      ROLLED_FOR(int number = 0; number < jobs; ++number) {
        const Job job = job_numbered(number);
        const Phase& phase = job.phase;
        const Corner corner = CORNER_OF(job.row, rank);
        const bool loads_filter = number < filter_jobs;
        int channel = 0, d = 0, h = 0, w = 0;
        ROLLED_FOR(int left = steps_of(job); left > 0; --left, ring.advance()) {
          const u32 buffer = buffers + ring.stage * STAGE_BYTES;
          ring.claim(PIXEL_BYTES + (loads_filter ? RIGHT_BYTES : 0));
          load_pixels(buffer, source, ring.full(), rank, corner, channel, job.group, group_channels,
                      phase.offset[0] + d * source_step_d, phase.offset[1] + h * source_step_h,
                      phase.offset[2] + w * source_step_w);
          if (loads_filter)
            load_right(buffer + PIXEL_BYTES, filter, ring.full(), job.column, channel,
                       phase.tap + d * tap_step_d + h * tap_step_h + w * tap_step_w, job.group);
          bool carries = true;
          if (rank > 0) carries = count(h, phase.taps[1], count(w, phase.taps[2], true));
          if (rank > 2) carries = count(d, phase.taps[0], carries);
          channel += carries ? CHUNK : 0;
        }
      }
    };
    if (is_feeder()) spatial_rank == 0 ? feed(0) : spatial_rank == 2 || !HAS_DEPTH ? feed(2) : feed(3);
  } else {
    become_consumer();
#ifdef BULK_ROW
    BulkStore bulk(buffers + stages * STAGE_BYTES);
#endif
    const int team = warpgroup / TEAM_SIZE, first_row = warpgroup % TEAM_SIZE * ROWS * 64;
    ROLLED_FOR(int number = 0; number < jobs; ++number) {
      const Job job = job_numbered(number);
      const int steps = steps_of(job);
      if (number % TEAMS != team) {
        ring.skip(steps);
        continue;
      }

      const Output output = OUTPUT_OF(job.group, 0);
      auto row_of = [&](int block, int half) {
        index_t n = job.row + first_row + 64 * block + own_row() + 8 * half;
        if (PHASES == 1) return row_numbered(&output, n);
        const index_t w = take_digit(&n, grid_w) * SPACING_W + job.phase.first[2],
                      h = take_digit(&n, grid_h) * SPACING_H + job.phase.first[1];
        const index_t d = take_digit(&n, grid_d) * SPACING_D + job.phase.first[0];
        return row_at(&output, n, d, h, w,
                      n < batch && d < row_size1.value && h < row_size2.value && w < row_size3.value);
      };
      auto store = begin_store<ROWS, TILE_N>(output, row_of, job.column, columns);

      f32 sums[ROWS][TILE_N / 2];
      clear<ROWS * TILE_N / 2>(sums[0]);
      const bool hands_over = TEAMS > 1 && number + 1 < jobs;
      if (TEAMS > 1 && number > 0) await_turn(team);
      ROLLED_FOR(int step = 0; step < steps; ++step) {
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        multiply_stage<false>(sums, ring, buffer + first_row * ROW_BYTES, buffer + PIXEL_BYTES, step == 0,
                              [&] { pass_turn(team, hands_over && step + 1 == steps); });
      }
      pass_turn(team, hands_over && steps == 0);
      await_products<0>();
      pin<ROWS * TILE_N / 2>(sums[0]);
      if (steps > 0) ring.release_previous();
#ifdef BULK_ROW
      if (out_beta == 0) {
        EACH(row, ROWS)
          bulk.store(out_map, out_alpha, sums[row], job.column, job.row + first_row + 64 * row, job.group, 0);
        continue;
      }
#endif
      store(sums[0]);
    }
#ifdef BULK_ROW
    bulk.finish();
#endif
  }
}
