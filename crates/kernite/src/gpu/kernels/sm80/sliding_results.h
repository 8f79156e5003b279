// Storing the row of results that a line completes: into stride phases, into planes, or with channels last.
//
// Each way says which of the line's pixels a lane stores, and where a filter's column stands in the product.

#if OUT_ALONG_ROWS && !defined(UNFOLDED_CHANNELS)
#define TURNS_RESULTS
// So many lanes store a column.
constexpr int COLUMN_LANES = MIN(LINE / OUT_VECTOR, 32), OWN_RESULTS = LINE / OUT_VECTOR / COLUMN_LANES;
DEVICE int own_result(int i) { return (i * COLUMN_LANES + (u32)THREAD_ID % COLUMN_LANES) * OUT_VECTOR; }
#else
constexpr int OWN_RESULTS = 2 * BLOCKS_M;
DEVICE int own_result(int i) { return first_pixel(i / 2) + THREAD_ID % 32 / 4 + i % 2 * 8; }
#endif

// A lane's pixels in an image's first row, and a bit for each phase of the width that they have.
struct Results {
  Row rows[OWN_RESULTS];
  u32 phases[OWN_RESULTS];
};

#define MOVE_INPUT_DOWN(p) o.p.start += down * o.p.stride[2];

DEVICE Output moved_by(Output o, index_t down, index_t across) {
  o.out += down * o.stride[2] + across * o.stride[3];
  SETTLE(o.out);
  EACH_INPUT(MOVE_INPUT_DOWN)
  return o;
}

#define line_t f32
constexpr int RESULT_VALUES = BLOCKS_M * OWN_N / 2;

// The column of a lane's vector number `k` in planes.
#ifdef TURNS_RESULTS
DEVICE int turned_column(int k) { return k / OWN_RESULTS * (128 / COLUMN_LANES) + (u32)THREAD_ID % 128 / COLUMN_LANES; }
#endif

// Gives a lane the complete sums that it stores. Those for planes pass through the `line`'s buffer, since memory takes
// long runs far quicker than a fragment's short ones.
DEVICE void take_results(const Sums& sums, f32* line, f32* values) {
  EACH(row, 2 * BLOCKS_M)
    EACH(i, OWN_N / 4) values[row * OWN_N / 4 + i] = sums[row / 2][HALO_H][i / 2 * 4 + row % 2 * 2 + i % 2];
#ifdef TURNS_RESULTS
  constexpr int PITCH = LINE + 4;
  STATIC_ASSERT(4 * PITCH * TILE_N <= LINE_BYTES, "a line's buffer holds its results");
  meet_team();
  EACH(row, 2 * BLOCKS_M)
    EACH(i, OWN_N / 4)
      line[column_at(first_own_column(), i) * PITCH + first_pixel(row / 2) + THREAD_ID % 32 / 4 + row % 2 * 8] =
          values[row * OWN_N / 4 + i];
  meet_team();
  EACH(k, RESULT_VALUES / OUT_VECTOR)
    LOAD_VECTOR(line, turned_column(k) * PITCH + own_result(k % OWN_RESULTS), OUT_VECTOR, values + k * OUT_VECTOR);
#endif
}

// Channels-last columns are shuffled, so that each lane sums whole vectors of the output.
DEVICE int product_column(u32 column) {
  if (OUT_ALONG_ROWS || OUT_VECTOR == 1) return column;
  const u32 lane = column / OUT_VECTOR % 4, pair = column % OUT_VECTOR / 2;
  return column / (4 * OUT_VECTOR) * 4 * OUT_VECTOR + 8 * pair + 2 * lane + column % 2;
}

// A function that stores those values. `o` has been moved to the row `h`, and `first` is the tile's first column.
DEVICE auto begin_line(const Output& o, const Results& results, index_t first, index_t h) {
#ifdef UNFOLDED_CHANNELS
  return [=, &o, &results](const f32* values) {
    EACH(i, OWN_N / 4) {
      const u32 column = column_at(first + first_own_column(), i), phase = column / UNFOLDED_CHANNELS;
      const int down = phase / UNFOLD_W, across = phase % UNFOLD_W, channel = column % UNFOLDED_CHANNELS;
      const u32 bit = down < UNFOLD_H && INSIDE(h + down, o.size[1].value) ? 1u << across : 0;
      out_t* out = o.out + (down * o.stride[2] + across * o.stride[3] + channel * o.column_stride);
      SETTLE(out);
      EACH(row, OWN_RESULTS) {
        const bool exists = results.phases[row] & bit;
        f32 value = o.alpha * values[row * OWN_N / 4 + i];
        if (o.beta != 0 && exists) value += o.beta * LOAD(out, results.rows[row].out);
        store_if<1>(exists, out + results.rows[row].out, &value);
      }
    }
  };
#elif defined(TURNS_RESULTS)
  auto place_of = [=, &results](int k) { return Place{results.rows[k % OWN_RESULTS], first + turned_column(k)}; };
  return begin_vectors<RESULT_VALUES / OUT_VECTOR>(o, place_of, o.columns);
#else
  constexpr int VECTORS = OWN_N / 4 / OUT_VECTOR;
  auto place_of = [=, &results](int k) {
    const index_t start = first + first_own_column();
    const index_t column =
        OUT_VECTOR == 1 ? column_at(start, k % VECTORS) : start + (k % VECTORS * 4 + THREAD_ID % 4) * OUT_VECTOR;
    return Place{results.rows[k / VECTORS], column};
  };
  // An end that depends on the row keeps each vector's test inside the loop. Outside, each would hold a register.
  return begin_vectors<RESULT_VALUES / OUT_VECTOR>(o, place_of, h < 0 ? 0 : o.columns);
#endif
}
