// Attention's forward pass on wgmma, in persistent blocks. A visit's weights are added during the next visit's
// exponentials, even if that is another job's, so the tensor cores have no pause between jobs.

constexpr int SUMS = VALUE_WIDTH / 2;

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared);
  BEGIN_FEEDS(buffers);
  const int warpgroup = own_warpgroup(), warp = __shfl_sync(~0u, THREAD_ID / 32, 0);

  if (warpgroup == CONSUMERS) {
    become_producer();
    FEED_EACH_JOB(warp);
  } else {
    become_consumer();
    give_first_turn(warpgroup);
    auto store = [&](const Job& job, Band band, const f32* sums) {
      const Draws draws = DRAWS(job.e, job.head);
      STORE_SECOND(band, sums);
    };
    // The job whose last weights are waiting. Before the first there is none, and zeros are added to no purpose.
    Job behind = {};
    Band behind_band = {};
    bool has_weights = false;
    u32 weights[OTHER / 4] = {};
    f32 sums[SUMS] = {};

    EACH_JOB(job) {
      Band band;
      band.begin(job, 16 * warp, 0, 1, scale);
      if (job.is_empty()) {
        const f32 zeros[SUMS] = {};
        store(job, band, zeros);
        continue;
      }
      const Draws draws = DRAWS(job.e, job.head);
      own.await();
      u32 queries[OwnFirst::SLICES * 4];
      if (HOLDS_QUERIES) {
        EACH(slice, OwnFirst::SLICES)
          load_matrices<false>(queries + 4 * slice, own.buffer() + OwnFirst::square_down(16 * warp, 0, 16 * slice));
        pin<OwnFirst::SLICES * 4>(queries), own.release_after_loads();
      }
      EACH_VISIT(visit, job) {
        f32 scores[OTHER / 2], fading[2];
        pin<OTHER / 4>(weights), pin<SUMS>(sums);
        first.await(), begin_turn(warpgroup), begin_products();
        if (HOLDS_QUERIES) multiply_rows<First>(scores, queries, first.buffer());
        else multiply_rows<OwnFirst, First>(scores, own.buffer(), warpgroup, first.buffer());
        second.await(), begin_products();
        add_rows<Second>(sums, weights, second.buffer());
        end_turn(warpgroup), await_products<1>(), first.release();
        if (!HOLDS_QUERIES && !job.has(job.after(visit))) own.release();
        band.weigh(scores, MAKE_SCORES(band, scores, visit), fading);
        band.differentiate(scores, nullptr, draws, visit.other, nullptr);
        pin<OTHER / 2>(scores), second.hold_back(), await_products<0>(), pin<SUMS>(sums), pin<OTHER / 2>(scores);
        if (has_weights) second.release();
        pack_weights(weights, scores);
        if (visit.other == job.start) {
          if (has_weights) store(behind, behind_band, sums);
          clear<SUMS>(sums), has_weights = true;
        } else fade<SUMS>(sums, fading);
      }
      behind = job, behind_band = band;
    }
    if (has_weights) {
      pin<OTHER / 4>(weights), pin<SUMS>(sums), second.await(), begin_products();
      add_rows<Second>(sums, weights, second.buffer());
      await_products<0>(), pin<SUMS>(sums), store(behind, behind_band, sums);
    }
    take_last_turn(warpgroup);
  }
}
