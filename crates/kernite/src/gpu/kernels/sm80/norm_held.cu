// Group and instance norm, or their gradients, with each element read from memory once.
//
// A row is `width` channels of one example, which are whole groups. A team of `members` blocks takes one row after
// another, and divides its points. A thread has one vector of channels, or one channel, and holds its `items` in shared
// memory. As it stores each result, it starts to copy the next row's item into that place.

#define AT(p) (p##_kept + p##_reduced)
#define STATE_OF(l) ((l) % STATES)
#define LOCATE_ITEM(u) LOCATE_reduced(first_point + along + (u) * alongs.value)
#define PLACE(u, which) (own_place + ((u) * TENSORS + (which)) * THREADS * 16)

constexpr int TENSORS = 1 + (HAS_DY || HAS_RESIDUAL), PARTS = THREADS * PARTS_IN_THREAD, AWAITED = 8;

// A state is stored without its count, which follows from its place.
#if HAS_DY
DEVICE float2 packed(State state) { return {state.plain, state.weighted}; }
DEVICE State unpacked(float2 pair, int) { return {pair.x, pair.y}; }
#else
DEVICE float2 packed(State state) { return {state.mean, state.squares}; }
DEVICE State unpacked(float2 pair, int count) { return {(real)count, pair.x, pair.y}; }
#endif

// Gives `put` the combination of the `length` states that `get` has for each of `lines`, in a fixed order.
template <class Get, class Put> DEVICE void fold_lines(int lines, int length, Get get, Put put) {
  const int shift = CLAMP(__clz(lines - 1) - __clz(THREADS - 1), 0, 5), lane = THREAD_ID & (1 << shift) - 1;
  ROLLED_FOR(int first = 0; first < lines; first += THREADS >> shift) {
    const int line = first + (THREAD_ID >> shift);
    union {
      State state;
      real words[sizeof(State) / sizeof(real)];
    } own = {nothing()}, other;
    for (int i = lane; line < lines && i < length; i += 1 << shift) own.state = combine(own.state, get(line, i));
    ROLLED_FOR(int reach = 1 << shift >> 1; reach > 0; reach /= 2) {
      EACH(w, sizeof(State) / sizeof(real)) other.words[w] = __shfl_down_sync(~0u, own.words[w], reach);
      own.state = combine(own.state, other.state);
    }
    if (line < lines && lane == 0) put(line, packed(own.state));
  }
  BARRIER();
}

// Mail starts as zeros, and a pair travels with its bits inverted, so it tells by itself that it has come.
DEVICE void send(u64* to, float2 pair) {
  const u64 word = ~((u64)bits_of_float(pair.y) << 32 | bits_of_float(pair.x));
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word == 0 ? 1 : word));
}

// Waits for the pairs `first`, `first + pace` and so on, below `end`, and combines the states that `unpack` makes.
template <class Unpack> DEVICE State receive(const u64* from, int first, int pace, int end, Unpack unpack) {
  State total = nothing();
  ROLLED_FOR(; first < end; first += AWAITED * pace) {
    u64 words[AWAITED];
    EACH(i, AWAITED) words[i] = first + i * pace >= end;
    for (bool is_waiting = true; is_waiting;) {
      EACH(i, AWAITED)
        if (words[i] == 0)
          asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(words[i]) : "l"(from + first + i * pace));
      is_waiting = false;
      EACH(i, AWAITED) is_waiting |= words[i] == 0;
    }
    EACH(i, AWAITED)
      if (first + i * pace < end)
        total =
            combine(total, unpack({float_from_bits(~words[i]), float_from_bits(~words[i] >> 32)}, first + i * pace));
  }
  return total;
}

DEVICE void load_held(u32 place, real* values) {
  RAW_VECTOR(x, LANES) raw;
  uint4& words = raw.b16[0];
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(place));
  EACH(l, LANES) values[l] = DECODE(x, raw.lane[l]);
}

KERNEL {
  extern __shared__ uint4 held[];
  SHARED float2 parts[PARTS], of_channels[MOST_WIDTH], of_groups[MOST_WIDTH];
  index_t team = BLOCK_ID, outer_thread = THREAD_ID;
  const index_t member = take_digit(&team, members), inner_thread = take_digit(&outer_thread, inner_threads);
  const int along = STATES > 1 ? outer_thread : inner_thread, across = STATES > 1 ? inner_thread : outer_thread;
  const bool is_live = along < alongs.value && across * STATES < width;
  const int channel = is_live ? across * STATES : 0;
  const u32 own_place = __cvta_generic_to_shared(held + THREAD_ID);

  const index_t first_point = member * block_points;
  const auto points_of = [&](int member) { return (int)MIN(point_count - member * block_points, block_points); };
  const auto items_of = [&](int along) { return (int)quotient(points_of(member) - along + alongs.value - 1, alongs); };
  const int items = is_live ? items_of(along) : 0;

  const auto fetch = [&](index_t row, int u) {
    LOCATE_kept(row * width + channel);
    LOCATE_ITEM(u);
    start_copy(PLACE(u, 0), x + AT(x), 16);
#if HAS_DY
    start_copy(PLACE(u, 1), dy + AT(dy), 16);
#elif HAS_RESIDUAL
    start_copy(PLACE(u, 1), residual + AT(residual), 16);
#endif
  };
  real xs[LANES], seconds[LANES];
  const auto load = [&](int u) {
    load_held(PLACE(u, 0), xs);
    if (TENSORS > 1) load_held(PLACE(u, 1), seconds);
    if (HAS_RESIDUAL)
      EACH(l, LANES) xs[l] += seconds[l];
  };
  // Half of the teams start late, so that memory stays busy with them while the others agree on their sums.
  if (2 * team >= teams) __nanosleep(lateness);
  ROLLED_FOR(int u = 0; u < items; ++u) fetch(team, u);

  ROLLED_FOR(index_t row = team; row < row_count; row += teams) {
    LOCATE_kept(row * width + channel);
    int groups[STATES];
    real centres[STATES], gains[STATES], sums[STATES] = {}, products[STATES] = {};
    EACH(s, STATES) {
      groups[s] = quotient(channel + s, sharers);
#if HAS_DY
      centres[s] = mean[row * row_groups.value + groups[s]];
      gains[s] = inverse[row * row_groups.value + groups[s]];
#else
      // The pivot of a group is its first element.
      LOCATE_kept(row * width + groups[s] * sharers.value);
      centres[s] = LOAD(x, x_kept);
#if HAS_RESIDUAL
      centres[s] += LOAD(residual, residual_kept);
#endif
#endif
    }
    commit_copies();
    await_copies<0>();

#if HAS_DY
#pragma unroll 4
    for (int u = 0; u < items; ++u) {
      load(u);
      EACH(l, LANES) {
        sums[STATE_OF(l)] += seconds[l];
        products[STATE_OF(l)] += seconds[l] * (xs[l] - centres[STATE_OF(l)]);
      }
    }
    if (is_live)
      EACH(s, STATES) parts[along * width + channel + s] = {sums[s], products[s] * gains[s]};
#else
    real firsts[STATES];
    if (items > 0) load(0);
    EACH(s, STATES) firsts[s] = items > 0 ? xs[s] : centres[s];
#pragma unroll 4
    for (int u = 0; u < items; ++u) {
      load(u);
      EACH(l, LANES) {
        const real distance = xs[l] - firsts[STATE_OF(l)];
        sums[STATE_OF(l)] += distance;
        products[STATE_OF(l)] += distance * distance;
      }
    }
    EACH(s, STATES) {
      const real offset = sums[s] * share_of(1, items * (LANES / STATES));
      if (is_live)
        parts[along * width + channel + s] = {firsts[s] - centres[s] + offset, products[s] - sums[s] * offset};
    }
#endif
    BARRIER();

    fold_lines(
        width, alongs.value,
        [&](int c, int i) { return unpacked(parts[i * width + c], items_of(i) * (LANES / STATES)); },
        [&](int c, float2 pair) {
#if HAS_DY
          LOCATE_kept(row * width + c);
#if LEARNS
          const index_t slab = quotient(row * width, parameter_count) * members.value + member;
          partials[slab * parameter_count.value + parameters_kept] = pair.x;
          partials[(slabs + slab) * parameter_count.value + parameters_kept] = pair.y;
#endif
#if HAS_SCALE
          pair.x *= LOAD(scale, parameters_kept), pair.y *= LOAD(scale, parameters_kept);
#endif
#endif
          of_channels[c] = pair;
        });
    u64* const letters = (u64*)mail + row * members.value * row_groups.value;
    fold_lines(
        row_groups.value, sharers.value,
        [&](int g, int i) {
          return unpacked(of_channels[g * sharers.value + i], points_of(member) * (LANES / STATES));
        },
        [&](int g, float2 pair) {
          if (members.value > 1) send(letters + member * row_groups.value + g, pair);
          else of_groups[g] = pair;
        });
    if (members.value > 1) {
      const int readers = MIN(quotient(THREADS, row_groups), members.value), pace = readers * row_groups.value;
      State* const received = (State*)parts;
      received[THREAD_ID] =
          receive(letters, THREAD_ID, pace, THREAD_ID < pace ? members.value * row_groups.value : 0,
                  [&](float2 pair, int place) {
                    return unpacked(pair, points_of(quotient(place, row_groups)) * sharers.value * (LANES / STATES));
                  });
      BARRIER();
      fold_lines(
          row_groups.value, readers, [&](int g, int i) { return received[i * row_groups.value + g]; },
          [&](int g, float2 pair) { of_groups[g] = pair; });
    }

    // A result is `(x - centre) * slope + level`, and going backward also `dy * gain`.
    real slopes[STATES], levels[STATES];
    {
      LOCATE_reduced(0);
      LOAD_SCALES;
      LOAD_BIASES;
      EACH(s, STATES) {
        const float2 total = of_groups[groups[s]];
#if HAS_DY
        levels[s] = -total.x * share * gains[s];
        slopes[s] = -total.y * share * gains[s] * gains[s];
        gains[s] = SCALED(gains[s], s);
#else
        centres[s] += total.x;
        gains[s] = rsqrt(total.y * share + epsilon);
        slopes[s] = SCALED(gains[s], s);
        levels[s] = BIASED((real)0, s);
#if SAVES
        if (is_live && first_point + along == 0 && channel + s == groups[s] * sharers.value) {
          mean[row * row_groups.value + groups[s]] = centres[s];
          inverse[row * row_groups.value + groups[s]] = gains[s];
        }
#endif
#endif
      }
    }
    ROLLED_FOR(int u = 0; u < items; ++u) {
      load(u);
      if (row + teams < row_count) fetch(row + teams, u);
      LOCATE_ITEM(u);
#if HAS_SUM
      STORE_VECTOR(sum, AT(sum), LANES, xs);
#endif
      EACH(l, LANES) xs[l] = (xs[l] - centres[STATE_OF(l)]) * slopes[STATE_OF(l)] + levels[STATE_OF(l)];
#if HAS_DY
      EACH(l, LANES) xs[l] += seconds[l] * gains[STATE_OF(l)];
#else
      const Constants constants = CONSTANTS;
      Fetched fetched;
      EACH_INPUT(FETCH);
      EACH(l, LANES) xs[l] = evaluate(&constants, &fetched, l, xs[l]);
#endif
      BLEND_VECTOR(out, AT(out), LANES, xs);
    }
  }
}
