// A warp's sums as tensor cores leave them. Of 16 rows, a lane holds rows lane / 4 and lane / 4 + 8; of each
// 8 columns, the pair from 2 * (lane % 4). So sums[4 * j + 2 * half + i] is at that half's row and column 8 * j + i.

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Of two lanes `distance` apart, the lower ends with both `first` values and the upper with both `second` values.
template <class Word> DEVICE void exchange(Word& first, Word& second, int distance) {
  const bool is_upper = THREAD_ID & distance;
  const Word received = __shfl_xor_sync(~0u, is_upper ? first : second, distance);
  first = is_upper ? received : first;
  second = is_upper ? second : received;
}

// The column of a lane's value number `i` in one row.
DEVICE index_t column_at(index_t first, int i) { return first + i / 2 * 8 + THREAD_ID % 4 * 2 + i % 2; }

struct Place {
  Row row;
  index_t column;
};

#define EACH_VECTOR(k, start) UNROLLED_FOR(int k = MAX(start, 0); k < MIN((start) + GROUP, COUNT); ++k)

// Stores COUNT vectors, each at `place_of(number)` if that is before the column `end`.
//
// The compiler moves no load above a store, so inputs are fetched a group ahead. What does not exist reads the first
// row or column, so that no load waits on a branch.
template <int COUNT, class Places>
DEVICE void store_vectors(const Output& o, Places place_of, index_t end, real* values) {
  constexpr int GROUP = MIN(16 / OUT_VECTOR, 8), AHEAD = GROUP;
  out_t* out = o.out;
  auto exists = [&](int k) { return place_of(k).row.out >= 0 && place_of(k).column < end; };
  auto at = [&](int k) {
    return place_of(k).row.out + place_of(k).column * (!OUT_ALONG_ROWS && OUT_VECTOR > 1 ? 1 : o.column_stride);
  };
  Fetched fetched[COUNT];
  UNROLLED_FOR(int start = -AHEAD; start < COUNT; start += GROUP) {
    EACH_VECTOR(k, start + AHEAD) {
      const Place place = place_of(k);
      fetch_inputs(&o, place.row, place.column < end ? place.column : 0, &fetched[k]);
    }
    EACH_VECTOR(k, start)
      EACH(i, OUT_VECTOR) values[k * OUT_VECTOR + i] *= o.alpha;
    if (o.beta != 0) {
      EACH_VECTOR(k, start) {
        real old[OUT_VECTOR] = {};
        if (exists(k)) LOAD_VECTOR(out, at(k), OUT_VECTOR, old);
        EACH(i, OUT_VECTOR) values[k * OUT_VECTOR + i] += o.beta * old[i];
      }
    }
    EACH_VECTOR(k, start) {
      real* vector = values + k * OUT_VECTOR;
      EACH(i, OUT_VECTOR) vector[i] = evaluate(&o.constants, &fetched[k], i, vector[i]);
      if (exists(k)) STORE_VECTOR(out, at(k), OUT_VECTOR, vector);
    }
  }
}
