// The forward pass and the data gradient at stride 1, for a filter that fits in shared memory.
//
// The batch's images stand side by side, `pitch` apart, and a team slides down a strip of them. It multiplies each
// line of the source by every row of the filter, and adds to as many rows of results. One of those is then complete,
// and the rest move up. The team loads its own lines, so the source may have any layout.
//
// A stem's stride phases are folded into channels on the way in (FOLD), or for its data gradient out of them (UNFOLD).

// So many threads share a pixel's vectors.
constexpr int SHARERS = SOURCE_IN_VECTORS ? ROW_VECTORS : MAX(128 / LINE, 1);
constexpr int OWN_PIXELS = LINE * SHARERS / 128, OWN_VECTORS = CHUNKS * ROW_VECTORS / SHARERS;

STATIC_ASSERT(FOLDED == 1 || !SOURCE_IN_VECTORS, "phases are gathered one element at a time");

// The compiler must not know that `one` is 1. It would rename the registers instead, which wgmma cannot follow.
DEVICE void move_up(Sums& sums, f32 one) {
  EACH(m, BLOCKS_M) {
    UNROLLED_FOR(int h = HALO_H; h > 0; --h)
      EACH(i, OWN_N / 2) sums[m][h][i] = one * sums[m][h - 1][i];
    EACH(i, OWN_N / 2) sums[m][0][i] = 0;
  }
}

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const int team = __shfl_sync(~0u, THREAD_ID / 128, 0), member = THREAD_ID % 128;
  const u32 taps = shared_address(shared), line = taps + FILTER_BYTES + team * LINE_BYTES;
  const int own_vector = SOURCE_IN_VECTORS ? member % SHARERS : member / (128 / SHARERS),
            own_pixel = SOURCE_IN_VECTORS ? member / SHARERS : member % (128 / SHARERS);
  const u32 own_place = line + swizzled(own_pixel, own_vector);

  index_t worker = BLOCK_ID;
  const index_t first_column = take_digit(&worker, column_tiles) * TILE_N, group = take_digit(&worker, groups);
  source += group * source_group;
  filter += group * MERGED * filter_group + filter_start;

  copy_filter(taps, {filter, {filter_d, filter_h, filter_w}, filter_column, filter_channel, filter_group}, first_column,
              filter_columns);
  show_to_products();
  BARRIER();

  // Strips' rows are numbered through, and each team takes its `share` of them.
  const Output output = OUTPUT_OF(group, 0);
  index_t next = (worker * TEAMS + team) * share;
  const index_t end = MIN(next + share, all_rows);
  while (next < end) {
    index_t strip = next;
    const index_t top = take_digit(&strip, result_h), count = MIN(result_h.value - top, end - next);
    next += count;
    struct Site {
      index_t n, d, w;
    };
    auto site_of = [&](int pixel) {
      index_t n = strip * advance + pixel;
      const index_t w = take_digit(&n, pitch), d = take_digit(&n, result_d);
      return Site{n, d, w};
    };

    // A bit for each tap of the depth and each phase of the width says whether the pixel has it.
    const source_t* pixels[OWN_PIXELS];
    u32 present[OWN_PIXELS] = {};
    EACH(i, OWN_PIXELS) {
      const Site site = site_of(own_pixel + i * 128 / SHARERS);
      const index_t d = site.d + lower_d, w = site.w * FOLD_W + lower_w;
      pixels[i] = source + (MIN(site.n, batch) * source_n + d * source_d + w * source_w +
                            (FOLDED > 1 ? 0 : own_vector * LANES * source_channel));
      SETTLE(pixels[i]);
      EACH(tap, WINDOW_D)
        EACH(phase, FOLD_W) {
          const bool exists = WITHIN(d + tap * dilation_d, size_d) && WITHIN(w + phase, size_w) && site.n < batch;
          present[i] |= (u32)exists << tap * FOLD_W + phase;
        }
      SETTLE_NUMBER(present[i]);
    }

    Channels<SOURCE_IN_VECTORS> held[OWN_PIXELS][WINDOW_D][OWN_VECTORS];
    auto fetch_from = [&](index_t row, int first_vector) {
      const index_t h = row * FOLD_H + lower_h;
      EACH(i, OWN_PIXELS)
        EACH(tap, WINDOW_D) {
          const source_t* pixel = pixels[i] + (tap * dilation_d * source_d + h * source_h);
          SETTLE(pixel);
          EACH(v, OWN_VECTORS)
            EACH(l, SOURCE_IN_VECTORS ? 1 : LANES) {
              const int further = v * SHARERS * LANES + l, element = first_vector * LANES + further;
              const int phase = FOLDED > 1 ? element / CHANNELS : 0, down = phase / FOLD_W, across = phase % FOLD_W;
              const bool exists = element < FOLDED * CHANNELS &&
                                  present[i] & (INSIDE(h + down, size_h) ? 1u << tap * FOLD_W + across : 0);
              const source_t* from = pixel + ((FOLDED > 1 ? element % CHANNELS : further) * source_channel +
                                              down * source_h + across * source_w);
              if constexpr (SOURCE_IN_VECTORS) held[i][tap][v].load(from, exists);
              else held[i][tap][v].load_lane(l, from, exists);
            }
        }
    };
    auto fetch = [&](index_t row) {
      __builtin_assume(own_vector >= 0 && own_vector < SHARERS);
      if (FOLDED == 1) fetch_from(row, own_vector);
      else if (SHARERS == 1 || own_vector == 0) fetch_from(row, 0);
      else fetch_from(row, 1);
    };
    auto deposit = [&] {
      meet_team();
      EACH(i, OWN_PIXELS)
        EACH(tap, WINDOW_D)
          EACH(v, OWN_VECTORS) {
            const int vector = v * SHARERS, panel = tap * CHUNKS + vector / ROW_VECTORS;
            held[i][tap][v].store((own_place ^ vector % ROW_VECTORS * 16) + panel * PANEL_BYTES +
                                  i * 128 / SHARERS * ROW_BYTES);
          }
      show_to_products();
    };

    Results results;
    EACH(i, OWN_RESULTS) {
      const Site site = site_of(own_result(i));
      const bool exists = own_result(i) < advance && site.w < result_w && site.n < batch;
      results.rows[i] = row_at(&output, site.n, site.d, 0, site.w * UNFOLD_W, exists);
      results.phases[i] = 0;
      EACH(phase, UNFOLD_W)
        results.phases[i] |= (u32)(exists && INSIDE(site.w * UNFOLD_W + phase - skipped_w, row_size3.value)) << phase;
      SETTLE_NUMBER(results.phases[i]);
    }

    // A line waits in registers while the one before it is multiplied. Padding above the image is skipped.
    const index_t first = CLAMP(-lower_h / FOLD_H, top, top + HALO_H), last = top + count + HALO_H - 1;
    ROLLED_FOR(int ahead = 0; ahead < 2; ++ahead) {
      if (ahead) deposit();
      fetch(first + ahead);
    }
    Sums sums = {};
    ROLLED_FOR(index_t row = first; row <= last; ++row) {
      const index_t complete = row - HALO_H;
      const Output lower = moved_by(output, MAX(complete, top) * UNFOLD_H - skipped_h, -skipped_w);
      auto store = begin_line(lower, results, first_column, complete * UNFOLD_H - skipped_h);
      meet_team();
      multiply(sums, line, taps);
      f32 values[RESULT_VALUES];
      take_results(sums, (f32*)(shared + (line - taps)), values);
      if (row < last) deposit();
      if (row + 2 <= last) fetch(row + 2);
      if (complete >= top) store(values);
      move_up(sums, one);
    }
  }
}
