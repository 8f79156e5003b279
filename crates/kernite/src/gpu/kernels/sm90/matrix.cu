// The product of two matrices, each stored either way round. Blocks are persistent. A job is one split of one tile's
// depth; a team's warpgroups each take ROWS x 64 of its rows. The depth may run through several pairs of matrices,
// the terms of a sum.

constexpr int TEAM_SIZE = CONSUMERS / TEAMS, TILE_M = TEAM_SIZE * ROWS * 64;
constexpr int LEFT_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES;
// A left operand whose rows are contiguous comes in square panels.
constexpr int LEFT_PANELS = LEFT_IS_TRANSPOSED ? TILE_M / CHUNK : 1;
STATIC_ASSERT(ROW_BYTES == 128 && STAGE_BYTES % 1024 == 0, "each stage starts a swizzle pattern");
STATIC_ASSERT(TILE_M <= 256, "TMA copies at most 256 rows at once");

struct Job {
  index_t row, column, split, group, steps;
};

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  Ring<STAGES> ring = begin_block<STAGES>(buffers + STAGES * STAGE_BYTES + BULK_BLOCK_BYTES, TEAM_SIZE, left, right);

  const int jobs = (all_jobs - BLOCK_ID + BLOCKS - 1) / BLOCKS, warpgroup = own_warpgroup();
  auto job_numbered = [&](int number) {
    // Tiles go down a band of rows before they go across, so that those in progress share operands in the cache.
    index_t group = BLOCK_ID + number * BLOCKS;
    const index_t row_in_band = take_digit(&group, band), column = take_digit(&group, column_tiles);
    const index_t row = take_digit(&group, bands) * band.value + row_in_band;
    const index_t split = take_digit(&group, splits);
    return Job{row * TILE_M, column * TILE_N, split, group, MIN(split_steps, all_steps - split * split_steps)};
  };

  if (warpgroup == CONSUMERS) {
    become_producer();
    if (is_feeder())
      ROLLED_FOR(int number = 0; number < jobs; ++number) {
        const Job job = job_numbered(number);
        ROLLED_FOR(int step = 0; step < job.steps; ++step, ring.advance()) {
          const u32 buffer = buffers + ring.stage * STAGE_BYTES;
          index_t term = job.split * split_steps + step;
          const int depth = take_digit(&term, term_steps) * CHUNK, matrix = (job.group + term) * left_matrices;
          ring.claim(STAGE_BYTES);
          load_right(buffer + LEFT_BYTES, right, ring.full(), job.column, depth, 0,
                     (job.group + term) * right_matrices);
          if (!LEFT_IS_TRANSPOSED) load_tile(buffer, left, ring.full(), depth, job.row, matrix);
          else
            EACH(panel, LEFT_PANELS)
              load_tile(buffer + panel * CHUNK * ROW_BYTES, left, ring.full(), job.row + panel * CHUNK, depth, matrix);
        }
      }
  } else {
    become_consumer();
#ifdef BULK_ROW
    BulkStore bulk(buffers + STAGES * STAGE_BYTES);
#endif
    const int team = warpgroup / TEAM_SIZE, first_row = warpgroup % TEAM_SIZE * ROWS * 64;
    ROLLED_FOR(int number = 0; number < jobs; ++number) {
      const Job job = job_numbered(number);
      if (number % TEAMS != team) {
        ring.skip(job.steps);
        continue;
      }

      const Output output = OUTPUT_OF(job.group, job.split);
      auto row_of = [&](int block, int half) {
        return row_numbered(&output, job.row + first_row + 64 * block + own_row() + 8 * half);
      };
      auto store = begin_store<ROWS, TILE_N>(output, row_of, job.column, columns);

      f32 sums[ROWS][TILE_N / 2];
      clear<ROWS * TILE_N / 2>(sums[0]);
      if (TEAMS > 1 && number > 0) await_turn(team);
      ROLLED_FOR(int step = 0; step < job.steps; ++step) {
        const u32 buffer = buffers + ring.stage * STAGE_BYTES;
        auto hand_over = [&] { pass_turn(team, TEAMS > 1 && number + 1 < jobs && step + 1 == job.steps); };
#if LEFT_IS_TRANSPOSED && ELEMENT_BYTES == 4
        multiply_planar(sums, ring, buffer + first_row * ROW_BYTES, right_operand(buffer + LEFT_BYTES));
        hand_over();
#else
        multiply_stage<LEFT_IS_TRANSPOSED>(sums, ring, buffer + first_row * ROW_BYTES, buffer + LEFT_BYTES, step == 0,
                                           hand_over);
#endif
      }
      await_products<0>();
      pin<ROWS * TILE_N / 2>(sums[0]);
      if (!LEFT_IS_TRANSPOSED || ELEMENT_BYTES == 2) ring.release_previous();
#ifdef BULK_ROW
      if (out_beta == 0) {
        EACH(row, ROWS)
          bulk.store(out_map, out_alpha, sums[row], job.column, job.row + first_row + 64 * row, job.group, job.split);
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
