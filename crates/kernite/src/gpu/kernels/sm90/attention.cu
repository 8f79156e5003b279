// A pass of attention on wgmma. Blocks are persistent, and each consumer has 64 of a job's rows. If they TAKE_TURNS at
// the tensor cores, one's exponentials are sure to fall within another's products.

STATIC_ASSERT(OWN == 64 * CONSUMERS, "consumers cover the tile");
constexpr bool CUTS_OWN = OWNS_KEYS ? CUTS_KEYS : CUTS_QUERIES, CUTS_OTHER = OWNS_KEYS ? CUTS_QUERIES : CUTS_KEYS;

// Starts the products of a warpgroup's rows of one tile with all rows of another.
template <class Own, class Other> DEVICE void multiply_rows(f32* products, u32 own, int warpgroup, u32 other) {
  const u64 left = operand<Own::ROW>(own + warpgroup * 64 * Own::ROW), right = operand<Other::ROW>(other);
  EACH(slice, Own::SLICES)
    wgmma<OTHER>(products, moved(left, Own::at(0, 16 * slice)), moved(right, Other::at(0, 16 * slice)), slice > 0);
  commit_products();
}

// Starts adding a tile's rows, by their weights, to the sums.
template <class Other> DEVICE void add_rows(f32* sums, const u32* weights, u32 other) {
  const u64 right = operand<Other::ROW>(other, 8 * Other::ROW, Other::PANEL_BYTES);
  EACH(square, OTHER / 16)
    wgmma<Other::PADDED, false, true>(sums, weights + 4 * square, moved(right, 16 * square * Other::ROW));
  commit_products();
}

template <int COUNT> DEVICE void pin(u32* words) {
  EACH(i, COUNT) asm volatile("" : "+r"(words[i])::"memory");
}

DEVICE void begin_turn(int warpgroup) {
  if (TAKE_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}
DEVICE void end_turn(int warpgroup) {
  if (TAKE_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1 < CONSUMERS ? 2 + warpgroup : 1) : "memory");
}

#define EACH_JOB(job) \
  ROLLED_FOR(index_t number = 2 * BLOCK_ID; number < 2 * all_places;) \
    if (const Job job = JOB(number); number = job.next_number, true)
#define EACH_VISIT(visit, job) ROLLED_FOR(Visit visit = job.first_visit(); job.has(visit); visit = job.after(visit))

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 buffers = shared_address(shared), barriers = buffers + BARRIERS_AT;
  OwnFeed own = {{barriers}, buffers};
  FirstFeed first = {{barriers + 128}, buffers + FIRST_AT};
  SecondFeed second = {{barriers + 256}, buffers + SECOND_AT};
  BiasFeed biases = {{barriers + 384}, buffers + BIAS_AT};
  first.create(4 * CONSUMERS), second.create(4 * CONSUMERS), biases.create(4 * CONSUMERS);
  if (THREAD_ID == 0) prefetch_map(v_map);
  begin_block<OWN_STAGES>(own.barriers, 4 * CONSUMERS, q_map, k_map);
  const int warpgroup = own_warpgroup(), warp = __shfl_sync(~0u, THREAD_ID / 32, 0);

  if (warpgroup == CONSUMERS) {
    become_producer();
    if (warp % 4 == 0) {
      EACH_JOB(job) {
        if (job.is_empty()) continue;
        const u32 to = own.buffer();
        const int lines = own_count(job.e) - job.own;
        auto load = [&](u32 barrier) {
          LOAD_OWN_FIRST(OwnFirst, to, job.head, job.own);
#if SUMS_FIRST
          LOAD_OWN_SECOND(OwnSecond, to + OwnFirst::BYTES, job.head, job.own);
#endif
        };
        own.fill(OWN_BYTES, CUTS_OWN && lines < OWN, load, [&] {
          OwnFirst::copy<32>(to, OWN_FIRST_ROWS(job.head, job.own), lines);
#if SUMS_FIRST
          OwnSecond::copy<32>(to + OwnFirst::BYTES, OWN_SECOND_ROWS(job.head, job.own), lines);
#endif
        });
      }
    } else if (warp % 4 == 1) {
      EACH_JOB(job)
        EACH_VISIT(visit, job) {
          const u32 to = first.buffer(), summary = buffers + SUMMARIES_AT + first.stage * SUMMARY_BYTES;
          const int lines = other_count(job.e) - visit.other;
          auto load = [&](u32 barrier) {
            LOAD_FIRST(First, to, visit.head, visit.other);
#if OWNS_KEYS
            const index_t at = SUMMARY_AT(job.e, visit.head, visit.other);
            EACH(part, 2) load_bytes(summary + part * OTHER * 4, (part ? deltas : shifts) + at, OTHER * 4, barrier);
#endif
          };
          first.fill(First::BYTES + SUMMARY_BYTES, CUTS_OTHER && lines < OTHER, load, [&] {
            First::copy<32>(to, FIRST_ROWS(visit.head, visit.other), lines);
            COPY_SUMMARY(32, summary, visit);
          });
        }
    } else if (warp % 4 == 2) {
      EACH_JOB(job)
        EACH_VISIT(visit, job) {
          const u32 to = second.buffer();
          const int lines = other_count(job.e) - visit.other;
          auto load = [&](u32 barrier) { LOAD_SECOND(Second, to, visit.head, visit.other); };
          auto copy = [&] { Second::copy<32>(to, SECOND_ROWS(visit.head, visit.other), lines); };
          second.fill(Second::BYTES, CUTS_OTHER && lines < OTHER, load, copy);
        }
    } else {
#if STAGES_BIAS
      EACH_JOB(job)
        EACH_VISIT(visit, job) {
          const int i = OWNS_KEYS ? visit.other : job.own, j = OWNS_KEYS ? job.own : visit.other;
          auto load = [&](u32 barrier) { LOAD_PANELS(BiasTile, biases.buffer(), bias, j, i, visit.head); };
          biases.fill(BIAS_BYTES, false, load, [] {});
        }
#endif
    }
  } else {
    become_consumer();
    if (warpgroup == CONSUMERS - 1) end_turn(warpgroup);
    EACH_JOB(job) {
      Band band;
      band.begin(job, 16 * warp, 0, 1, scale);
      Draws draws = DRAWS(job.e, job.head);
      constexpr int FIRST_SUMS = SUMS_FIRST * First::PADDED / 2, SECOND_SUMS = SUMS_SECOND * Second::PADDED / 2;
      f32 first_sums[First::PADDED / 2], second_sums[Second::PADDED / 2];
      clear<FIRST_SUMS>(first_sums), clear<SECOND_SUMS>(second_sums);

      // From the finished products to masked scores, and the factor that they still lack.
      auto score = [&](f32* scores, Visit visit) {
        pin<OTHER / 2>(scores);
        if (STAGES_BIAS) biases.await();
        ADD_BIAS(band, scores, visit, biases.buffer());
        if (STAGES_BIAS) biases.release();
        return band.mask(scores, job.e, visit.other, scale);
      };

      if (!job.is_empty()) {
        Visit visit = job.first_visit();
#if SUMS_SECOND && !OWNS_KEYS
        // A visit's weights are added during the next one's exponentials.
        u32 weights[OTHER / 4];
        f32 fading[2];
        auto weigh = [&](f32* scores) {
          first.release();
          if (!job.has(job.after(visit))) own.release();
          band.weigh(scores, score(scores, visit), fading);
          band.differentiate(scores, nullptr, draws, visit.other, nullptr);
          pin<OTHER / 2>(scores), visit = job.after(visit);
        };
        {
          f32 scores[OTHER / 2];
          own.await(), first.await(), begin_products();
          multiply_rows<OwnFirst, First>(scores, own.buffer(), warpgroup, first.buffer());
          await_products<0>(), weigh(scores), pack_weights(weights, scores), pin<OTHER / 4>(weights);
        }
        ROLLED_FOR(; job.has(visit);) {
          f32 scores[OTHER / 2];
          first.await(), begin_turn(warpgroup), begin_products();
          multiply_rows<OwnFirst, First>(scores, own.buffer(), warpgroup, first.buffer());
          second.await(), begin_products();
          add_rows<Second>(second_sums, weights, second.buffer());
          end_turn(warpgroup), await_products<1>(), weigh(scores);
          second.hold_back(), await_products<0>();
          pin<SECOND_SUMS>(second_sums), pin<OTHER / 2>(scores), second.release();
          pack_weights(weights, scores), fade<SECOND_SUMS>(second_sums, fading);
          pin<OTHER / 4>(weights), pin<SECOND_SUMS>(second_sums);
        }
        second.await(), begin_products();
        add_rows<Second>(second_sums, weights, second.buffer());
        await_products<0>(), pin<SECOND_SUMS>(second_sums), second.release();
#else
#if !OWNS_KEYS
        band.recall(job, shifts + SUMMARY_AT(job.e, job.head, 0), deltas + SUMMARY_AT(job.e, job.head, 0));
#endif
        own.await();
        ROLLED_FOR(; job.has(visit); visit = job.after(visit)) {
          const f32* summary = (const f32*)(shared + SUMMARIES_AT + first.stage * SUMMARY_BYTES);
          if (OWNS_KEYS && visit.other == job.start) draws = DRAWS(job.e, visit.head);
          f32 scores[OTHER / 2], gradients[OTHER / 2];
          first.await(), second.await(), begin_turn(warpgroup), begin_products();
          multiply_rows<OwnFirst, First>(scores, own.buffer(), warpgroup, first.buffer());
          if (SUMS_FIRST)
            multiply_rows<OwnSecond, Second>(gradients, own.buffer() + OwnFirst::BYTES, warpgroup, second.buffer());
          end_turn(warpgroup), await_products<SUMS_FIRST>();
          band.reweigh(scores, score(scores, visit), summary), pin<OTHER / 2>(scores);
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
#endif
      }
      STORE_FIRST(band, first_sums);
      STORE_SECOND(band, second_sums);
    }
    // No arrival may be left over.
    if (warpgroup == 0) begin_turn(warpgroup);
  }
}
