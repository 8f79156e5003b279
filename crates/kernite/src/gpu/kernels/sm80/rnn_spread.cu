// All the steps of a layer in one launch. A group of MEMBERS blocks takes EXAMPLES examples in one direction. Each
// block has the weights and the cells of UNITS hidden units, and of OUTPUT_UNITS of the state that is fed back, which
// without a projection are the same. A thread has some of those cells for one example.

constexpr int LANES = THREADS / EXAMPLES;
constexpr int CELLS = (UNITS + LANES - 1) / LANES, OUTPUT_CELLS = (OUTPUT_UNITS + LANES - 1) / LANES;

#define EACH_OF(i, cells, units, width) \
  EACH(i, cells) \
    if (const int own = THREAD_ID % LANES + i * LANES, unit = member * units + own; own < units && unit < width)
#define EACH_CELL(i) EACH_OF(i, CELLS, UNITS, hidden)
#define EACH_OUTPUT(i) EACH_OF(i, OUTPUT_CELLS, OUTPUT_UNITS, outputs)

#if IS_BACKWARD
using Recurrence = Share<hidden, GATES, OUTPUT_UNITS, RECURRENCE_HELD>;
using Projection = Share<outputs, 1, UNITS, PROJECTION_HELD>;
#else
using Recurrence = Share<outputs, 1, UNITS * GATES, RECURRENCE_HELD>;
using Projection = Share<hidden, 1, OUTPUT_UNITS, PROJECTION_HELD>;
#endif
constexpr int PARTIAL_BYTES = MAX(Recurrence::PARTIAL_BYTES, PROJECTS ? Projection::PARTIAL_BYTES : 0);
constexpr int MAIL_WORDS = Recurrence::Vectors::GLOBAL_WORDS + PROJECTS * Projection::Vectors::GLOBAL_WORDS;
STATIC_ASSERT(PARTIAL_BYTES + Recurrence::SHARED_BYTES + PROJECTS * Projection::SHARED_BYTES == ALL_SHARED_BYTES,
              "the host counts the same shared memory");

// What a step reads besides the product, which is loaded a step ahead.
struct Inputs {
#if IS_BACKWARD
  Saved saved[CELLS];
  real dy[OUTPUT_CELLS];
#else
  real gate[CELLS][GATES];
#endif
};

KERNEL {
  extern __shared__ ALIGNED(16) char room[];
  const int member = blockIdx.x % MEMBERS, column = THREAD_ID / LANES;
  const index_t group = (turn * BLOCKS + BLOCK_ID) / MEMBERS;
  if (group >= groups) return;
  index_t direction = group;
  const index_t first = take_digit(&direction, groups_each_way) * EXAMPLES, example = first + column;
  const auto length_of = [&](int column) {
    return column < EXAMPLES && first + column < batch ? (int)LENGTH_OF(first + column) : 0;
  };
  const int length = length_of(column);
  int lengths[COLUMN_TILES], longest = 0;
  EACH(c, COLUMN_TILES) longest = max(longest, lengths[c] = length_of(8 * c + THREAD_ID % 32 / 4));
  longest = __reduce_max_sync(~0u, longest);

  Recurrence recurrence;
  u32* const own_mail = (u32*)mail + group * MAIL_WORDS;
  recurrence.load(weights, direction * MEMBERS + member, own_mail, room + PARTIAL_BYTES, (real*)room);
#if PROJECTS
  Projection projection;
  projection.load(projection_weights, direction * MEMBERS + member, own_mail + Recurrence::Vectors::GLOBAL_WORDS,
                  room + PARTIAL_BYTES + Recurrence::SHARED_BYTES, (real*)room);
#endif
  real h[OUTPUT_CELLS], c[CELLS];
  EACH_OUTPUT(i) h[i] = example < batch ? GET(state, example, 0) : 0;
  EACH_CELL(i) c[i] = CELL == LSTM && example < batch ? GET(carried, example, 0) : 0;

  Inputs next;
  index_t next_row;
  const auto load_step = [&](int step) {
    if (!WITHIN(step, length)) return;
    next_row = ROW_AT(TIME_OF(step));
#if IS_BACKWARD
    EACH_CELL(i) LOAD_SAVED(next_row, next.saved[i]);
    EACH_OUTPUT(i) next.dy[i] = GET(out, next_row, 0);
#else
    EACH_CELL(i)
    EACH(g, GATES) next.gate[i][g] = GET(gates, next_row, g);
#endif
  };
  load_step(IS_BACKWARD ? longest - 1 : 0);
  meet_members();

#if IS_BACKWARD
  // A turn multiplies the gradients of the step after its own, and the last has no step.
  for (int step = longest - 1;; --step) {
    const Inputs now = next;
    const index_t row = next_row;
    load_step(step - 1);
    if (step + 1 < longest) recurrence.multiply(step + 1, lengths);
    if (step + 1 < length) EACH_OUTPUT(i) {
        real sum;
        recurrence.gather<1>(column, own, &sum);
        h[i] += sum;
      }
    if (step < 0) break;
#if PROJECTS
    if (step < length) EACH_OUTPUT(i) {
        const real dh = h[i] + DROPPED(TIME_OF(step), now.dy[i]);
        projection.send(step, column, unit, &dh);
        SET(middle, row, 0, dh);
        h[i] = 0;
      }
    BARRIER();
    projection.multiply(step, lengths);
#endif
    if (step < length) EACH_CELL(i) {
        real of_input[GATES], of_state[GATES];
#if PROJECTS
        real dh;
        projection.gather<1>(column, own, &dh);
        backward_cell(&now.saved[i], dh, &c[i], of_input, of_state);
#else
        h[i] = backward_cell(&now.saved[i], h[i] + DROPPED(TIME_OF(step), now.dy[i]), &c[i], of_input, of_state);
#endif
        recurrence.send(step, column, unit, of_state);
        SAVE_GRADIENTS(row, of_input[g], of_state[g]);
      }
    BARRIER();
  }
#else
  Biases biases[CELLS];
  EACH_CELL(i) { LOAD_BIASES(biases[i]); }
  if (length > 0) EACH_OUTPUT(i) recurrence.send(0, column, unit, &h[i]);
  for (int step = 0; step < longest; ++step) {
    Inputs now = next;
    const index_t row = next_row;
    const auto feed_back = [&](int i, int unit, real value) {
      if (step + 1 < length) recurrence.send(step + 1, column, unit, &value);
      PUT_OUT(row, TIME_OF(step), value, h[i]);
      h[i] = value;
    };
    load_step(step + 1);
    recurrence.multiply(step, lengths);
    if (step < length) EACH_CELL(i) {
        real sums[GATES], kept;
        recurrence.gather<GATES>(column, own, sums);
        const real value = forward_cell(now.gate[i], sums, &biases[i], PROJECTS ? 0 : h[i], &c[i], &kept);
#if PROJECTS
        projection.send(step, column, unit, &value);
        if (SAVES) SET(middle, row, 0, value);
#else
        feed_back(i, unit, value);
#endif
        SAVE_CELL(row, now.gate[i], kept);
      }
    BARRIER();
#if PROJECTS
    projection.multiply(step, lengths);
    if (step < length) EACH_OUTPUT(i) {
        real value;
        projection.gather<1>(column, own, &value);
        feed_back(i, unit, value);
      }
    BARRIER();
#endif
  }
#endif

  meet_members();
  if (example >= batch) return;
  EACH_OUTPUT(i) SET(state, example, 0, h[i]);
  if (CELL == LSTM) EACH_CELL(i) SET(carried, example, 0, c[i]);
  ROLLED_FOR(index_t time = length; time < steps && !IS_PACKED; ++time) {
#if IS_BACKWARD
    EACH_CELL(i) SAVE_GRADIENTS(ROW_AT(time), (real)0, (real)0);
    if (PROJECTS) EACH_OUTPUT(i) SET(middle, ROW_AT(time), 0, (real)0);
#else
    EACH_OUTPUT(i) PUT_OUT(ROW_AT(time), time, (real)0, (real)0);
    if (PROJECTS && SAVES) EACH_CELL(i) SET(middle, ROW_AT(time), 0, (real)0);
#endif
  }
}
