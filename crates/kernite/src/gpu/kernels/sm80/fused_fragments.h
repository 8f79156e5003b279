// Storing a warp's sums through an epilogue. Lanes first trade the sums that `fragments.h` describes, until each holds
// whole vectors of the output. Inputs are then read in the same vectors.

constexpr bool IS_RAGGED = OUT_ALONG_ROWS && OUT_VECTOR == 1;

// Afterwards `values` holds this lane's vectors in turn.
template <int WIDTH> DEVICE void arrange(const real* sums, real* values) {
  EACH(k, WIDTH / 2 / OUT_VECTOR) {
    real* v = values + k * OUT_VECTOR;
    if constexpr (OUT_VECTOR == 8) {
      // Of 32 columns a vector takes one row's pairs, and of a last 16 it takes both rows'.
      const bool is_last = k >= WIDTH / 32 * 2;
      EACH(i, 8) v[i] = is_last ? sums[8 * k + i] : sums[k / 2 * 16 + k % 2 * 2 + i / 2 * 4 + i % 2];
      EACH(i, 2) exchange(v[i], v[2 + i], 1), exchange(v[4 + i], v[6 + i], 1);
      EACH(i, 4) exchange(v[i], v[4 + i], 2);
    } else if constexpr (OUT_VECTOR == 4 && OUT_ALONG_ROWS) {
      EACH(i, 4) v[i] = sums[4 * k + i];
      exchange(v[0], v[1], 4), exchange(v[2], v[3], 4), exchange(v[0], v[2], 8), exchange(v[1], v[3], 8);
    } else if constexpr (OUT_VECTOR == 4) {
      EACH(i, 4) v[i] = sums[k / 2 * 8 + k % 2 * 2 + i / 2 * 4 + i % 2];
      EACH(i, 2) exchange(v[i], v[2 + i], 1);
    } else {
      EACH(i, OUT_VECTOR) v[i] = sums[k * OUT_VECTOR + i];
    }
  }
  // Each store then covers all 16 rows, since partly written sectors are slow.
  if constexpr (IS_RAGGED) {
    EACH(i, WIDTH / 4) exchange(values[i / 2 * 4 + i % 2], values[i / 2 * 4 + i % 2 + 2], 1);
  }
}

#define CHOSEN_OFFSET(p) , is_lower ? rows[1].p : rows[0].p
#define SHARED_OFFSET(p) , __shfl_sync(~0u, row.p, lane)

DEVICE Row either(const Row* rows, bool is_lower) {
  return {is_lower ? rows[1].out : rows[0].out EACH_INPUT(CHOSEN_OFFSET)};
}

DEVICE Row row_of_lane(Row row, int lane) { return {__shfl_sync(~0u, row.out, lane) EACH_INPUT(SHARED_OFFSET)}; }

// What a lane knows of one block of sums.
struct Block {
  // Its own two rows, and the one that it stores if the trade gives it a row to itself.
  Row rows[2], traded;
  index_t first;
};

// The place of the vector that `arrange` numbers `k`.
template <int WIDTH> DEVICE Place place_in(const Block& block, int k) {
  const int lane = THREAD_ID % 32, quarter = lane % 4;
  const index_t first = block.first;
  if (OUT_VECTOR == 8 && k >= WIDTH / 32 * 2) return {block.traded, first + 16 * k + quarter / 2 * 8};
  if (OUT_VECTOR == 8) return {block.rows[k % 2], first + k / 2 * 32 + 8 * quarter};
  if (OUT_VECTOR == 4 && OUT_ALONG_ROWS) return {block.traded, column_at(first, 2 * k) + lane / 4 % 2};
  if (OUT_VECTOR == 4) return {block.rows[k % 2], first + k / 2 * 16 + quarter % 2 * 8 + quarter / 2 * 4};
  if (OUT_VECTOR == 2) return {block.rows[k % 2], column_at(first, k / 2 * 2)};
  const index_t column = column_at(first, k / 4 * 2 + k % 2);
  return IS_RAGGED ? Place{block.traded, column + 2 * (k / 2 % 2 - lane % 2)} : Place{block.rows[k / 2 % 2], column};
}

// A function that stores COUNT blocks of WIDTH columns from `first`, a multiple of 16, of which those before `end`
// exist. This lane's rows of each are `row_of(block, half)`. Called before the sums are made, it hides the wait for the
// inputs.
template <int COUNT, int WIDTH, class Rows>
DEVICE auto begin_store(const Output& o, Rows row_of, index_t first, index_t end) {
  constexpr int VECTORS = WIDTH / 2 / OUT_VECTOR;
  const int lane = THREAD_ID % 32;
  Block blocks[COUNT];
  EACH(number, COUNT) {
    Block& block = blocks[number];
    EACH(half, 2) block.rows[half] = row_of(number, half);
    block.traded = either(block.rows, lane % 2);
    if constexpr (OUT_VECTOR == 4 && OUT_ALONG_ROWS) {
      const Row firsts[2] = {row_of_lane(block.rows[0], lane & ~12), row_of_lane(block.rows[1], lane & ~12)};
      block.traded = either(firsts, lane & 8);
    }
    // This adds 0. A compiler that knew would keep every column's addresses in registers from one tile to the next.
    block.first = first + (block.rows[0].out < -1);
  }
  auto place_of = [=](int k) { return place_in<WIDTH>(blocks[k / VECTORS], k % VECTORS); };
  return [store = begin_vectors<COUNT * VECTORS>(o, place_of, end)](const real* sums) mutable {
    real values[COUNT * WIDTH / 2];
    EACH(number, COUNT) arrange<WIDTH>(sums + number * WIDTH / 2, values + number * WIDTH / 2);
    store(values);
  };
}

template <int WIDTH>
DEVICE void store_fragments(const Output& o, const Row* rows, index_t first, index_t end, const real* sums) {
  begin_store<1, WIDTH>(o, [&](int, int half) { return rows[half]; }, first, end)(sums);
}
