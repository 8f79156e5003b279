// What a warp does between attention's products, for a band of 16 of a job's rows. Scores and sums lie as `fragments.h`
// describes. A row past the example's end may come to hold anything, since no other row depends on it.

#define EACH_PAIR(half, at) \
  EACH(at##_eights, OTHER / 8) \
    EACH(half, 2) \
      if (const int at = 4 * at##_eights + 2 * half; true)

// Scores are in powers of 2. With a bias they stay in powers of e, since a mask may hold the least finite number.
constexpr f32 LOG2_E = 1.44269504f, SCORE_UNIT = HAS_BIAS ? 1 : LOG2_E;

// A row's shift follows its greatest score only when that has grown by more than this, so sums seldom need fading.
constexpr f32 SLACK = 4;

// The exponential of `score * factor - shift`. With a bias the factor is 1.
DEVICE f32 weight_of(f32 score, f32 factor, f32 shift) {
  f32 weight = HAS_BIAS ? (score - shift) * LOG2_E : fmaf(score, factor, -shift);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(weight));
  return weight;
}

// From the first of a tile's columns to the first of the pair at `at`.
DEVICE int column_of(int at) { return at / 4 * 8 + threadIdx.x % 4 * 2; }

// Weights as the left operand of a product, four words for every 16 of the other side's rows.
DEVICE void pack_weights(u32* words, const f32* weights) {
  EACH(word, OTHER / 4) words[word] = pack_pair(weights[2 * word], weights[2 * word + 1]);
}

struct Band {
  // The band's first line in the job's tile, and this lane's first row in the example.
  int line, row;
  // A tile within this needs no mask.
  Range whole;
  // For each of the lane's rows. Going forward: nearly its greatest score, and the lane's share of its sum of weights.
  f32 shifts[2], totals[2], deltas[2];

  // Band `number` of the `count` that a warp has from `first_line`. They are all masked or none is.
  DEVICE void begin(const Job& job, int first_line, int number, int count, f32 scale) {
    const int first = MIN(job.own + first_line, own_count(job.e) - 1), end = first + 16 * count;
    line = first_line + 16 * number, row = job.own + line + threadIdx.x % 32 / 4;
    whole = {met_by(job.e, end - 1, end).first, met_by(job.e, first, first + 1).end};
    // The greatest product gives the greatest score only if the scale is positive.
    if (!HAS_BIAS && !(scale > 0)) whole.end = 0;
    EACH(half, 2) shifts[half] = -INFINITY, totals[half] = 0;
  }

  // Takes the rows' numbers from a head's summary, if they are queries.
  DEVICE void recall(const Job& job, const f32* head_shifts, const f32* head_deltas) {
    EACH(half, 2) {
      const int i = MIN(row + 8 * half, job.e.queries.count - 1);
      shifts[half] = head_shifts[i] * SCORE_UNIT, deltas[half] = head_deltas[i];
    }
  }

  // Turns products into scores, with a bias that is in a `tile` of shared memory, or else given by `bias(i, j)`.
  template <class Bias> DEVICE void add_bias(f32* scores, Example e, int other, f32 scale, u32 tile, Bias bias) const {
#if STAGES_BIAS
    EACH(square, OTHER / 16) {
      u32 words[4];
      load_matrices<OWNS_KEYS>(words, tile + (OWNS_KEYS ? BiasTile::square_across(line, 16 * square, 0)
                                                        : BiasTile::square_down(line, 0, 16 * square)));
      EACH(i, 8)
        scores[8 * square + i] = fmaf(scores[8 * square + i], scale, DECODE(bias, (u16)(words[i / 2] >> i % 2 * 16)));
    }
#elif HAS_BIAS
    EACH_PAIR(half, at)
      EACH(i, 2) {
        const int near = MIN(row + 8 * half, own_count(e) - 1),
                  far = MIN(other + column_of(at) + i, other_count(e) - 1);
        scores[at + i] = fmaf(scores[at + i], scale, OWNS_KEYS ? bias(far, near) : bias(near, far));
      }
#endif
  }

  // Hides what is not kept, and gives the factor that the scores still lack.
  DEVICE f32 mask(f32* scores, Example e, int other, f32 scale) const {
    const f32 factor = HAS_BIAS ? 1 : scale * LOG2_E;
    if (other >= whole.first && other + OTHER <= whole.end) return factor;
    EACH(half, 2) {
      const Range kept = met_by(e, row + 8 * half, row + 8 * half + 1);
      const int first = kept.first - other - column_of(0), end = kept.end - other - column_of(0);
      EACH(i, OTHER / 4) {
        const int column = i / 2 * 8 + i % 2;
        f32& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = column < end && (!(WINDOW || (CAUSAL && OWNS_KEYS)) || column >= first) ? score * factor : -INFINITY;
      }
    }
    return 1;
  }

  DEVICE bool survives_at(Draws draws, int other, int at, int i) const {
    const int near = row + at % 4 * 4, far = other + column_of(at) + i;
    return !DROPOUT ||
           survives(draws, row_bits(draws, OWNS_KEYS ? far : near), column_bits(draws, OWNS_KEYS ? near : far));
  }

  // Turns scores into weights, going forward, and gives each row's factor on the sums so far.
  DEVICE void weigh(f32* scores, f32 factor, f32* fading) {
    // Two chains for each row keep the pipeline full.
    f32 chains[4];
    EACH(i, OTHER / 2) chains[i % 4] = i < 4 ? scores[i] : fmaxf(chains[i % 4], scores[i]);
    f32 taken[2];
    EACH(half, 2) {
      f32 greatest = fmaxf(chains[2 * half], chains[2 * half + 1]);
      EACH(round, 2) greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 1 << round));
      greatest = __fmul_rn(greatest, factor), greatest = greatest > shifts[half] + SLACK ? greatest : shifts[half];
      taken[half] = shift_for(greatest);
      fading[half] = weight_of(shifts[half], 1, taken[half]), shifts[half] = greatest;
    }
    EACH(i, OTHER / 2) {
      scores[i] = weight_of(scores[i], factor, taken[i % 4 / 2]);
      chains[i % 4] = i < 4 ? scores[i] : chains[i % 4] + scores[i];
    }
    EACH(half, 2) totals[half] = fmaf(totals[half], fading[half], chains[2 * half] + chains[2 * half + 1]);
  }

  // Turns scores into probabilities, going backward. `summary` is that of the visited queries, if any.
  DEVICE void reweigh(f32* scores, f32 factor, const f32* summary) const {
    EACH_PAIR(half, at) {
      const float2 pair = OWNS_KEYS ? *(const float2*)(summary + column_of(at)) : float2{};
      EACH(i, 2)
        scores[at + i] =
            weight_of(scores[at + i], factor, OWNS_KEYS ? (i ? pair.y : pair.x) * SCORE_UNIT : shifts[half]);
    }
  }

  // Drops weights, and turns the gradients of the probabilities, if there are any, into those of the scores.
  DEVICE void differentiate(f32* weights, f32* gradients, Draws draws, int other, const f32* summary) const {
    EACH_PAIR(half, at) {
      const float2 pair = OWNS_KEYS && SUMS_FIRST ? *(const float2*)(summary + OTHER + column_of(at)) : float2{};
      EACH(i, 2) {
        const bool is_kept = survives_at(draws, other, at, i);
        if constexpr (SUMS_FIRST) {
          const f32 delta = OWNS_KEYS ? (i ? pair.y : pair.x) : deltas[half];
          gradients[at + i] = weights[at + i] * ((is_kept ? gradients[at + i] * draws.kept_scale : 0) - delta);
        }
        if (!is_kept) weights[at + i] = 0;
      }
    }
  }

  // Joins the lanes' shares of each row's sum of weights.
  DEVICE void finish() {
    EACH(half, 2)
      EACH(round, 2) totals[half] += __shfl_xor_sync(~0u, totals[half], 1 << round);
  }

  DEVICE f32 statistic(Example e, int half) const {
    return row + 8 * half < e.queries.count ? shifts[half] * (1 / SCORE_UNIT) + __logf(totals[half]) : -INFINITY;
  }

  // Stores `factor` times the sums at `address(row)`, for the rows before `written`. A lane stores 16 bytes at a time.
  template <int COLUMNS, class Address>
  DEVICE void store(const f32* sums, f32 factor, Example e, int written, Address address) const {
    EACH(half, 2) {
      // Given a condition, the compiler would copy the shuffles into both arms of a branch.
      u32 counts = row + 8 * half < own_count(e) && (!IS_FORWARD || totals[half] != 0) ? ~0u : 0;
      asm("" : "+r"(counts));
      const f32 times = IS_FORWARD ? __fdividef(factor, totals[half]) : factor;
      u32 words[(COLUMNS + 31) / 32][4] = {};
      EACH(i, COLUMNS / 8)
        words[i / 4][i % 4] = pack_pair(sums[4 * i + 2 * half] * times, sums[4 * i + 2 * half + 1] * times) & counts;
      EACH(run, (COLUMNS + 31) / 32) {
        u32* own = words[run];
        exchange(own[0], own[1], 1), exchange(own[2], own[3], 1), exchange(own[0], own[2], 2),
            exchange(own[1], own[3], 2);
      }
      if (row + 8 * half >= written) continue;
      uint4* to = (uint4*)address(row + 8 * half) + threadIdx.x % 4;
      EACH(run, (COLUMNS + 31) / 32)
        if (32 * run + threadIdx.x % 4 * 8 < COLUMNS)
          to[4 * run] = {words[run][0], words[run][1], words[run][2], words[run][3]};
    }
  }
};

template <int COUNT> DEVICE void fade(f32* sums, const f32* fading) {
  if (__any_sync(~0u, fading[0] != 1 || fading[1] != 1))
    EACH(i, COUNT) sums[i] *= fading[i % 4 / 2];
}

// These name the kernel's arguments, its `job` and its `draws`.
#define ADD_BIAS(band, scores, visit, tile) \
  band.add_bias(scores, job.e, visit.other, scale, tile, [&](int i, int j) { return BIAS(job.e, visit.head, i, j); })
#define STORE_QUERIES(band, p, COLUMNS, sums, factor) \
  band.store<COLUMNS>(sums, factor, job.e, WRITTEN_QUERIES(job.e), \
                      [&](int i) { return p + QUERY_AT(p, job.e, job.head, i); })
#define STORE_KEYS(band, p, COLUMNS, sums, factor) \
  band.store<COLUMNS>(sums, factor, job.e, WRITTEN_KEYS(job.e), \
                      [&](int j) { return p + KEY_AT(p, job.e, quotient(job.head, key_sharing), j); })

#if HAS_STATISTICS
#define STORE_STATISTICS(band) \
  EACH(half, 2) \
    if (threadIdx.x % 4 == 0 && band.row + 8 * half < WRITTEN_STATISTICS(job.e)) \
  statistics[STATISTIC_AT(job.e, job.head, band.row + 8 * half)] = band.statistic(job.e, half)
#else
#define STORE_STATISTICS(band)
#endif

#if !SUMS_FIRST
#define STORE_FIRST(band, sums)
#elif OWNS_KEYS
#define STORE_FIRST(band, sums) STORE_KEYS(band, dk, WIDTH, sums, scale)
#else
#define STORE_FIRST(band, sums) STORE_QUERIES(band, dq, WIDTH, sums, scale)
#endif

#if !SUMS_SECOND
#define STORE_SECOND(band, sums)
#elif OWNS_KEYS
#define STORE_SECOND(band, sums) STORE_KEYS(band, dv, VALUE_WIDTH, sums, draws.kept_scale)
#else
#define STORE_SECOND(band, sums) \
  band.finish(); \
  STORE_QUERIES(band, out, VALUE_WIDTH, sums, draws.kept_scale); \
  STORE_STATISTICS(band)
#endif
