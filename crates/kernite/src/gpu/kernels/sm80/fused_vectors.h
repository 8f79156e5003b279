// Storing all of a thread's vectors through an epilogue, with the loads of its inputs well ahead of their use.

struct Place {
  Row row;
  index_t column;
};

// The registers that one vector's inputs take, of those that differ from row to row.
#define REGISTERS_OF(p) \
  if (p##_has_rows) count += p##_is_whole ? (p##_lanes * sizeof(p##_t) + 3) / 4 : p##_lanes;

DEVICE constexpr int row_registers() {
  int count = 0;
  EACH_INPUT(REGISTERS_OF);
  return count;
}

// What a thread has beyond its sums and 64 for everything else. Only the kernels on wgmma know their limit.
DEVICE constexpr int spare_registers(int sums) {
#ifdef CONSUMERS
  return CLAMP((CONSUMER_REGISTERS ? CONSUMER_REGISTERS : MIN(65536 / THREADS, 255)) - sums - 64, 16, 64);
#else
  return 16;
#endif
}

#define FETCH_OF_KIND(p) \
  if (p##_has_rows == HAS_ROWS) FETCH_AT_ROW(p)
#define PREFETCH(p) \
  if (p##_has_rows) asm volatile("prefetch.global.L2 [%0];" ::"l"(INPUT_AT(o, p, row, column)));

template <bool HAS_ROWS> DEVICE void fetch_of_kind(const Output* o, Row row, index_t column, Fetched* fetched) {
  EACH_INPUT(FETCH_OF_KIND);
}

DEVICE void prefetch_inputs(const Output* o, Row row, index_t column) { EACH_INPUT(PREFETCH); }

// A function that stores COUNT vectors, each at `place_of(number)` if that is before the column `end`.
//
// The compiler moves no load above a store, so inputs are fetched as many vectors ahead as there are registers for, and
// the first of them now. What does not exist reads the first row or column, so that no load needs a branch.
template <int COUNT, class Places> DEVICE auto begin_vectors(const Output& o, Places place_of, index_t end) {
  constexpr int SPARE = OUT_VECTOR == 1 ? 8 : spare_registers(COUNT * OUT_VECTOR);
  constexpr int AHEAD = MIN(SPARE / MAX(row_registers(), 1), COUNT);
  // Inputs that all rows share, such as a bias, come from the cache.
  constexpr int SHARED_AHEAD = MIN(MIN(16 / OUT_VECTOR, 4), COUNT);
  auto column_of = [=](int k) { return place_of(k).column < end ? place_of(k).column : 0; };
  struct {
    Fetched of[COUNT];
  } fetched;
  EACH(k, AHEAD) fetch_of_kind<true>(&o, place_of(k).row, column_of(k), &fetched.of[k]);
  // The cache is asked for each later line. In wider types that costs as much as it saves.
  if constexpr (OUT_VECTOR == 8) {
    UNROLLED_FOR(int k = AHEAD; k < COUNT; ++k)
      if (k % 4 < 2) prefetch_inputs(&o, place_of(k).row, column_of(k));
  }

  return [=, &o](real* values) mutable {
    out_t* out = o.out;
    auto exists = [&](int k) { return place_of(k).row.out >= 0 && place_of(k).column < end; };
    auto at = [&](int k) {
      return place_of(k).row.out + place_of(k).column * (!OUT_ALONG_ROWS && OUT_VECTOR > 1 ? 1 : o.column_stride);
    };
    EACH(k, SHARED_AHEAD) fetch_of_kind<false>(&o, place_of(k).row, column_of(k), &fetched.of[k]);
    EACH(i, COUNT * OUT_VECTOR) values[i] *= o.alpha;
    if (o.beta != 0) {
      EACH(k, COUNT) {
        real old[OUT_VECTOR] = {};
        if (exists(k)) LOAD_VECTOR(out, at(k), OUT_VECTOR, old);
        EACH(i, OUT_VECTOR) values[k * OUT_VECTOR + i] += o.beta * old[i];
      }
    }
    EACH(k, COUNT) {
      // Neighbouring vectors may have their column in common, and then share a load if no store comes between.
      EACH(i, 2) {
        const int next = k + SHARED_AHEAD + i;
        if (k % 2 == 0 && next < COUNT)
          fetch_of_kind<false>(&o, place_of(next).row, column_of(next), &fetched.of[next]);
      }
      if (const int next = k + AHEAD; next < COUNT)
        fetch_of_kind<true>(&o, place_of(next).row, column_of(next), &fetched.of[next]);
      real* vector = values + k * OUT_VECTOR;
      EACH(i, OUT_VECTOR) vector[i] = evaluate(&o.constants, &fetched.of[k], i, vector[i]);
      if constexpr (OUT_VECTOR == 8) {
        const uint4 words = {pack_pair(vector[0], vector[1]), pack_pair(vector[2], vector[3]),
                             pack_pair(vector[4], vector[5]), pack_pair(vector[6], vector[7])};
        if (exists(k)) *(uint4*)(out + at(k)) = words;
      } else if (exists(k)) {
        STORE_VECTOR(out, at(k), OUT_VECTOR, vector);
      }
    }
  };
}
