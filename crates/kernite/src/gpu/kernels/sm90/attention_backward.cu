// One of attention's backward passes on wgmma, in persistent blocks: for dq, or for dk, dv or both.

constexpr int FIRST_SUMS = SUMS_FIRST * WIDTH / 2, SECOND_SUMS = SUMS_SECOND * VALUE_WIDTH / 2;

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
    EACH_JOB(job) {
      Band band;
      band.begin(job, 16 * warp, 0, 1, scale);
      Draws draws = DRAWS(job.e, job.head);
      f32 first_sums[WIDTH / 2], second_sums[VALUE_WIDTH / 2];
      clear<FIRST_SUMS>(first_sums), clear<SECOND_SUMS>(second_sums);
      if (!job.is_empty()) {
#if !OWNS_KEYS
        band.recall(job, shifts + SUMMARY_AT(job.e, job.head, 0), deltas + SUMMARY_AT(job.e, job.head, 0));
#endif
        own.await();
      }
      EACH_VISIT(visit, job) {
        const f32* summary = (const f32*)(shared + SUMMARY_OFFSET);
        if (OWNS_KEYS && key_sharing.value > 1) draws = DRAWS(job.e, visit.head);
        f32 scores[OTHER / 2], gradients[OTHER / 2];
        first.await(), second.await(), begin_turn(warpgroup), begin_products();
        multiply_rows<OwnFirst, First>(scores, own.buffer(), warpgroup, first.buffer());
        if (SUMS_FIRST)
          multiply_rows<OwnSecond, Second>(gradients, own.buffer() + OwnFirst::BYTES, warpgroup, second.buffer());
        end_turn(warpgroup), await_products<SUMS_FIRST>();
        band.reweigh(scores, MAKE_SCORES(band, scores, visit), summary), pin<OTHER / 2>(scores);
        if (SUMS_FIRST) second.hold_back(), await_products<0>(), pin<OTHER / 2>(gradients);
        if (!SUMS_SECOND) second.release();
        if (!job.has(job.after(visit))) own.release();
        band.differentiate(scores, gradients, draws, visit.other, summary);

        u32 first_weights[OTHER / 4], second_weights[OTHER / 4];
        if (SUMS_FIRST) pack_weights(first_weights, gradients), pin<OTHER / 4>(first_weights);
        if (SUMS_SECOND) pack_weights(second_weights, scores), pin<OTHER / 4>(second_weights);
        begin_turn(warpgroup), begin_products();
        if (SUMS_FIRST) add_rows<First>(first_sums, first_weights, first.buffer());
        if (SUMS_SECOND) add_rows<Second>(second_sums, second_weights, second.buffer());
        end_turn(warpgroup), await_products<0>();
        pin<FIRST_SUMS>(first_sums), pin<SECOND_SUMS>(second_sums), first.release();
        if (SUMS_SECOND) second.release();
      }
      STORE_FIRST(band, first_sums);
      STORE_SECOND(band, second_sums);
    }
    take_last_turn(warpgroup);
  }
}
