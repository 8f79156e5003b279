// Storing all of a thread's vectors through any epilogue, with the loads of its inputs well ahead of their use.

struct Place {
  Row row;
  index_t column;
};

// Stores COUNT neighbours with no branch, which would keep the next store's work from starting.
template <int COUNT> DEVICE void store_if(bool exists, out_t* to, const real* values) {
#define STORE_IF(form, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global." form "; }" ::"l"(to), "r"((u32)exists), \
               __VA_ARGS__)
  constexpr int WORDS = COUNT * sizeof(out_t) / 4;
  if constexpr (sizeof(out_t) == 8) {
    out_t* out = to;
    if (exists) STORE_VECTOR(out, 0, COUNT, values);
  } else if constexpr (WORDS == 0) {
    STORE_IF("b16 [%0], %2", "h"((u16)ENCODE(out, values[0])));
  } else {
    u32 words[WORDS];
    EACH(i, WORDS) words[i] = WORDS == COUNT ? bits_of_float(values[i]) : pack_pair(values[2 * i], values[2 * i + 1]);
    if constexpr (WORDS == 1) STORE_IF("b32 [%0], %2", "r"(words[0]));
    else if constexpr (WORDS == 2) STORE_IF("v2.b32 [%0], {%2, %3}", "r"(words[0]), "r"(words[1]));
    else STORE_IF("v4.b32 [%0], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
}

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
      store_if<OUT_VECTOR>(exists(k), out + at(k), vector);
    }
  };
}
