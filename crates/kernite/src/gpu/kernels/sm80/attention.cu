// A pass of attention on mma.sync, with a block for each job and BANDS bands for each warp.
//
// Going forward, the keys and the values have one buffer each, which is filled while the other is multiplied. The
// backward passes need both throughout a visit, and so have two of each.

constexpr int STAGES = IS_FORWARD ? 1 : 2, SECOND_AT = First::BYTES, BIAS_AT = SECOND_AT + Second::BYTES;
constexpr int SHIFTS_AT = BIAS_AT + BIAS_BYTES, STAGE_BYTES = SHIFTS_AT + SUMMARY_BYTES;
STATIC_ASSERT(OWN == THREADS / 2 * BANDS, "warps cover the tile");

// The products of the warp's rows of one tile, from `line`, with all rows of another.
template <class Own, class Other> DEVICE void multiply_rows(f32 (*products)[OTHER / 2], u32 own, int line, u32 other) {
  EACH(band, BANDS)
    EACH(i, OTHER / 2) products[band][i] = 0;
  EACH(slice, Own::SLICES) {
    u32 left[BANDS][4], right[4];
    EACH(band, BANDS) load_matrices<false>(left[band], own + Own::square_down(line, 16 * band, 16 * slice));
    EACH(square, OTHER / 16) {
      load_matrices<false>(right, other + Other::square_across(0, 16 * square, 16 * slice));
      EACH(band, BANDS)
        EACH(side, 2) multiply_add(products[band] + 8 * square + 4 * side, left[band], right + 2 * side);
    }
  }
}

// Adds a tile's rows, by their weights, to the sums.
template <class Other, int COLUMNS>
DEVICE void add_rows(f32 (*sums)[COLUMNS / 2], f32 (*weights)[OTHER / 2], u32 other) {
  u32 left[BANDS][OTHER / 4], right[4];
  EACH(band, BANDS) pack_weights(left[band], weights[band]);
  EACH(square, OTHER / 16)
    EACH(slice, Other::SLICES) {
      load_matrices<true>(right, other + Other::square_down(0, 16 * square, 16 * slice));
      EACH(band, BANDS)
        EACH(side, 2)
          if (16 * slice + 8 * side < COLUMNS)
            multiply_add(sums[band] + 8 * slice + 4 * side, left[band] + 4 * square, right + 2 * side);
    }
}

KERNEL {
  extern __shared__ ALIGNED(128) char shared[];
  const u32 own = shared_address(shared), stages = own + OWN_BYTES;
  const int line = __shfl_sync(~0u, THREAD_ID / 32, 0) * 16 * BANDS;
  const Job job = JOB(2 * BLOCK_ID);
  const int others = other_count(job.e);

  // With the first tensor comes all else that the scores need.
  auto copy_first = [&](Visit visit, u32 stage) {
    First::copy<THREADS>(stage, FIRST_ROWS(visit.head, visit.other), others - visit.other);
#if STAGES_BIAS
    const int i = OWNS_KEYS ? visit.other : job.own, j = OWNS_KEYS ? job.own : visit.other;
    auto row = [&](int line) { return bias + SCORE_AT(bias, job.e.number, visit.head, i + line, j); };
    BiasTile::copy<THREADS>(stage + BIAS_AT, row, job.e.queries.count - i, job.e.keys.count - j);
#endif
    COPY_SUMMARY(THREADS, stage + SHIFTS_AT, visit);
  };
  auto copy_second = [&](Visit visit, u32 stage) {
    Second::copy<THREADS>(stage + SECOND_AT, SECOND_ROWS(visit.head, visit.other), others - visit.other);
  };
  auto await_stage = [] { commit_copies(), await_copies<0>(), BARRIER(); };

  Band bands[BANDS];
  EACH(band, BANDS) bands[band].begin(job, line, band, BANDS, scale);
  Visit visit = job.first_visit();
  if (!job.is_empty()) {
    OwnFirst::copy<THREADS>(own, OWN_FIRST_ROWS(job.head, job.own), own_count(job.e) - job.own);
#if SUMS_FIRST
    OwnSecond::copy<THREADS>(own + OwnFirst::BYTES, OWN_SECOND_ROWS(job.head, job.own), own_count(job.e) - job.own);
#endif
    copy_first(visit, stages);
    if (!IS_FORWARD) copy_second(visit, stages);
#if SUMS_FIRST && !OWNS_KEYS
    EACH(band, BANDS)
      bands[band].recall(job, shifts + SUMMARY_AT(job.e, job.head, 0), deltas + SUMMARY_AT(job.e, job.head, 0));
#endif
  }

  f32 first_sums[BANDS][WIDTH / 2] = {}, second_sums[BANDS][VALUE_WIDTH / 2] = {};
  Draws draws = DRAWS(job.e, job.head);
  ROLLED_FOR(int at = 0; job.has(visit); at = (STAGES - 1) * STAGE_BYTES - at) {
    const Visit next = job.after(visit);
    const u32 stage = stages + at, next_stage = stages + (STAGES - 1) * STAGE_BYTES - at;
    const f32* summary = (const f32*)(shared + OWN_BYTES + at + SHIFTS_AT);
    await_stage();
    if (IS_FORWARD) copy_second(visit, stage);
    else if (job.has(next)) copy_first(next, next_stage), copy_second(next, next_stage);
    if (OWNS_KEYS && key_sharing.value > 1) draws = DRAWS(job.e, visit.head);

    f32 scores[BANDS][OTHER / 2], gradients[BANDS][OTHER / 2];
    multiply_rows<OwnFirst, First>(scores, own, line, stage);
    EACH(band, BANDS) ADD_BIAS(bands[band], scores[band], visit, stage + BIAS_AT);
    if (IS_FORWARD) {
      await_stage();
      if (job.has(next)) copy_first(next, stage);
    }
    f32 factors[BANDS];
    EACH(band, BANDS) factors[band] = bands[band].mask(scores[band], job.e, visit.other, scale);
    if (SUMS_FIRST) multiply_rows<OwnSecond, Second>(gradients, own + OwnFirst::BYTES, line, stage + SECOND_AT);
    EACH(band, BANDS) {
      if (IS_FORWARD) {
        f32 fading[2];
        bands[band].weigh(scores[band], factors[band], fading), fade<VALUE_WIDTH / 2>(second_sums[band], fading);
      } else bands[band].reweigh(scores[band], factors[band], summary);
      bands[band].differentiate(scores[band], gradients[band], draws, visit.other, summary);
    }
    if (SUMS_SECOND) add_rows<Second, VALUE_WIDTH>(second_sums, scores, stage + SECOND_AT);
    if (SUMS_FIRST) add_rows<First, WIDTH>(first_sums, gradients, stage);
    visit = next;
  }

  EACH(band, BANDS) {
    STORE_FIRST(bands[band], first_sums[band]);
    STORE_SECOND(bands[band], second_sums[band]);
  }
}
