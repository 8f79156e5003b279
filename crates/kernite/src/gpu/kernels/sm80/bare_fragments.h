// Storing the sums that `fragments.h` describes with no epilogue, so that 16-bit values are packed before they travel.

// Gathers a lane's sums in WIDTH columns of one row, and blends them.
template <int WIDTH>
DEVICE void finish_run(const Output& o, Row row, index_t first, index_t end, const real* sums, real* values) {
  if (row.out < 0) end = 0;
  EACH(i, WIDTH / 4) values[i] = o.alpha * sums[i / 2 * 4 + i % 2];
  if (o.beta != 0) {
    const out_t* old = o.out + row.out;
    const index_t stride = !OUT_ALONG_ROWS && OUT_VECTOR > 1 ? 1 : o.column_stride;
    EACH(i, WIDTH / 4)
      if (column_at(first, i) < end) values[i] += o.beta * DECODE(out, old[column_at(first, i) * stride]);
  }
}

// 16 or 32 columns of one row for each group of four lanes, which trade values so that each stores a long vector.
template <int WIDTH> DEVICE void store_run(const Output& o, Row row, index_t first, index_t end, const real* sums) {
  const int quarter = THREAD_ID % 4;
  real values[WIDTH / 4];
  finish_run<WIDTH>(o, row, first, end, sums, values);
  if (row.out < 0) end = 0;
  auto column_of = [&](int i) { return column_at(first, i); };
  out_t* out = o.out + row.out;
  if constexpr (OUT_ALONG_ROWS || OUT_VECTOR == 1) {
    EACH(i, WIDTH / 4)
      if (column_of(i) < end) STORE(out, column_of(i) * o.column_stride, values[i]);
  } else if constexpr (sizeof(out_t) == 2 && OUT_VECTOR == 8 && WIDTH == 32) {
    uint4 words = {pack_pair(values[0], values[1]), pack_pair(values[2], values[3]), pack_pair(values[4], values[5]),
                   pack_pair(values[6], values[7])};
    exchange(words.x, words.y, 1), exchange(words.z, words.w, 1), exchange(words.x, words.z, 2),
        exchange(words.y, words.w, 2);
    if (first + 8 * quarter < end) *(uint4*)(out + first + 8 * quarter) = words;
  } else if constexpr (sizeof(out_t) == 2 && OUT_VECTOR == 8) {
    uint2 words = {pack_pair(values[0], values[1]), pack_pair(values[2], values[3])};
    exchange(words.x, words.y, 1);
    const index_t column = first + quarter % 2 * 8 + quarter / 2 * 4;
    if (column < end) *(uint2*)(out + column) = words;
  } else if constexpr (sizeof(out_t) == 4 && OUT_VECTOR == 4) {
    UNROLLED_FOR(int i = 0; i < WIDTH / 4; i += 4) {
      exchange(values[i], values[i + 2], 1), exchange(values[i + 1], values[i + 3], 1);
      const index_t column = first + 4 * i + quarter % 2 * 8 + quarter / 2 * 4;
      store_if<4>(column < end, out + column, values + i);
    }
  } else {
    UNROLLED_FOR(int i = 0; i < WIDTH / 4; i += 2)
      if (column_of(i) < end) STORE_VECTOR(out, column_of(i), 2, values + i);
  }
}

// 16 columns of an output that is contiguous along its rows. Lanes trade values so that each stores four rows.
DEVICE void store_columns(const Output& o, const Row* rows, index_t first, index_t end, const real* sums) {
  const int lane = THREAD_ID % 32;
  const index_t upper = __shfl_sync(~0u, rows[0].out, lane & ~12), lower = __shfl_sync(~0u, rows[1].out, lane & ~12);
  const index_t start = lane & 8 ? lower : upper;
  out_t* out = o.out + start;
  real values[2][4];
  EACH(half, 2) finish_run<16>(o, rows[half], first, end, sums + 2 * half, values[half]);
  UNROLLED_FOR(int i = 0; i < 4; i += 2) {
    real run[4] = {values[0][i], values[0][i + 1], values[1][i], values[1][i + 1]};
    exchange(run[0], run[1], 4), exchange(run[2], run[3], 4), exchange(run[0], run[2], 8), exchange(run[1], run[3], 8);
    const index_t column = column_at(first, i) + lane / 4 % 2;
    store_if<4>(start >= 0 && column < end, out + column * o.column_stride, run);
  }
}

// The same where no vector is aligned. Each store covers all 16 rows, since partly written sectors are slow.
DEVICE void store_ragged_columns(const Output& o, const Row* rows, index_t first, index_t end, const real* sums) {
  const int half = THREAD_ID % 2;
  const index_t start = half ? rows[1].out : rows[0].out;
  out_t* out = o.out + start;
  real values[2][4];
  EACH(part, 2) finish_run<16>(o, rows[part], first, end, sums + 2 * part, values[part]);
  EACH(i, 4) {
    exchange(values[0][i], values[1][i], 1);
    EACH(part, 2) {
      const index_t column = column_at(first, i) + 2 * (part - half);
      store_if<1>(start >= 0 && column < end, out + column * o.column_stride, values[part] + i);
    }
  }
}

// WIDTH columns from `first`, a multiple of 16, of which those before `end` exist.
template <int WIDTH>
DEVICE void store_fragments(const Output& o, const Row* rows, index_t first, index_t end, const real* sums) {
  if constexpr (OUT_ALONG_ROWS && OUT_VECTOR == 4) {
    UNROLLED_FOR(int start = 0; start < WIDTH; start += 16)
      store_columns(o, rows, first + start, end, sums + start / 2);
  } else if constexpr (OUT_ALONG_ROWS && sizeof(out_t) <= 4) {
    UNROLLED_FOR(int start = 0; start < WIDTH; start += 16)
      store_ragged_columns(o, rows, first + start, end, sums + start / 2);
  } else {
    EACH(half, 2) {
      UNROLLED_FOR(int start = 0; start + 32 <= WIDTH; start += 32)
        store_run<32>(o, rows[half], first + start, end, sums + start / 2 + 2 * half);
      if constexpr (WIDTH % 32 != 0)
        store_run<16>(o, rows[half], first + WIDTH - 16, end, sums + WIDTH / 2 - 8 + 2 * half);
    }
  }
}

// A function that stores COUNT blocks of such sums. This lane's rows of each are `row_of(block, half)`.
template <int COUNT, int WIDTH, class Rows>
DEVICE auto begin_store(const Output& o, Rows row_of, index_t first, index_t end) {
  return [=, &o](const real* sums) {
    EACH(block, COUNT) {
      const Row rows[2] = {row_of(block, 0), row_of(block, 1)};
      store_fragments<WIDTH>(o, rows, first, end, sums + block * WIDTH / 2);
    }
  };
}
