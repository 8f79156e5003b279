// The cells of recurrent networks, and the rows that they read and write. The macros expect `direction`, `example`,
// `unit` and `length` in scope. `table` is as rnn_prepare.cl leaves it.

#define RELU 0
#define TANH 1
#define GRU 2
#define GRURESETFIRST 3
#define LSTM 4

#define LENGTH_OF(example) ((index_t)table[1 + (example)])
#define TIME_OF(step) (direction + starts_reversed > 0 ? length - 1 - (step) : (step))
#define ROW_AT(time) ((IS_PACKED ? (index_t)table[1 + batch + (time)] : (time) * batch) + example)
#define AT(p, row, gate) (direction * p##_direction + (row) * p##_pitch + (gate) * hidden + unit)
#define GET(p, row, gate) LOAD(p, AT(p, row, gate))
#define SET(p, row, gate, value) STORE(p, AT(p, row, gate), value)

#if DROPS
#define KEY ((u64)(u32)key[1] << 32 | (u32)key[0])
#define DRAW_INDEX(time) \
  (first_draw + (u64)((time) * batch + example) * draws_in_row + direction * out_direction + unit)
#define DROPPED(time, value) (draw(KEY, DRAW_INDEX(time)) >= threshold ? (value) * kept_scale : 0)
#else
#define DROPPED(time, value) (value)
#endif

DEVICE real sigmoid_of(real x) { return fast_divide((real)1, 1 + fast_exp(-x)); }

// Forward.

typedef struct {
  real joined[GATES];
  // A GRU's reset gate comes between the two biases of `n`.
  real recalled;
} Biases;

#define LOAD_BIASES(biases) \
  (biases).recalled = 0; \
  EACH(g, GATES) { \
    const real second = HAS_STATE_BIAS ? GET(state_bias, 0, g) : 0; \
    (biases).joined[g] = (HAS_INPUT_BIAS ? GET(input_bias, 0, g) : 0) + (CELL == GRU && g == 2 ? 0 : second); \
    if (CELL == GRU && g == 2) (biases).recalled = second; \
  }

// Turns the input's products into the gates, and gives the new hidden state. `kept` is what the reserve's `cells` hold.
DEVICE real forward_cell(real* gate, const real* sum, const Biases* biases, real h, real* c, real* kept) {
  *kept = *c;
#if CELL == LSTM
  EACH(g, 4) {
    const real total = gate[g] + biases->joined[g] + sum[g];
    gate[g] = g == 2 ? tanh(total) : sigmoid_of(total);
  }
  *c = gate[1] * *c + gate[0] * gate[2];
  return gate[3] * tanh(*c);
#elif CELL == GRU
  EACH(g, 2) gate[g] = sigmoid_of(gate[g] + biases->joined[g] + sum[g]);
  *kept = sum[2] + biases->recalled;
  gate[2] = tanh(gate[2] + biases->joined[2] + gate[0] * *kept);
  return gate[2] + gate[1] * (h - gate[2]);
#elif CELL == GRURESETFIRST
  gate[2] = tanh(gate[2] + biases->joined[2] + sum[0]);
  return gate[2] + gate[1] * (h - gate[2]);
#else
  const real total = gate[0] + biases->joined[0] + sum[0];
  return gate[0] = CELL == TANH ? tanh(total) : total < 0 ? 0 : total;
#endif
}

#define SAVE_CELL(row, gate, kept) \
  if (SAVES) { \
    EACH(g, GATES) SET(gates, row, g, (gate)[g]); \
    if (GATES > 1) SET(cells, row, 0, kept); \
  }

#define PUT_OUT(row, time, h, before) \
  { \
    SET(out, row, 0, DROPPED(time, h)); \
    if (SAVES) SET(previous, row, 0, before); \
  }

// Backward.

typedef struct {
  real gate[GATES], kept, previous;
} Saved;

#define LOAD_SAVED(row, saved) \
  { \
    EACH(g, GATES) (saved).gate[g] = GET(gates, row, g); \
    (saved).kept = GATES > 1 ? GET(cells, row, 0) : 0; \
    (saved).previous = CELL == GRU ? GET(previous, row, 0) : 0; \
  }

// Fills in the gradients of the input's products and of the state's, and gives the part of `dh` that bypasses those.
DEVICE real backward_cell(const Saved* saved, real dh, real* dc, real* of_input, real* of_state) {
#if CELL == LSTM
  const real i = saved->gate[0], f = saved->gate[1], g = saved->gate[2], o = saved->gate[3];
  const real squashed = tanh(f * saved->kept + i * g), total = *dc + dh * o * (1 - squashed * squashed);
  *dc = total * f;
  of_input[0] = total * g * i * (1 - i);
  of_input[1] = total * saved->kept * f * (1 - f);
  of_input[2] = total * i * (1 - g * g);
  of_input[3] = dh * squashed * o * (1 - o);
#elif GATES == 3
  const real r = saved->gate[0], z = saved->gate[1], n = saved->gate[2];
  of_input[2] = dh * (1 - z) * (1 - n * n);
  of_input[0] = of_input[2] * saved->kept * r * (1 - r);
  of_input[1] = dh * (saved->previous - n) * z * (1 - z);
#else
  const real h = saved->gate[0];
  of_input[0] = CELL == TANH ? dh * (1 - h * h) : h <= 0 ? 0 : dh;
#endif
  EACH(gate, GATES) of_state[gate] = of_input[gate];
#if GATES == 3
  of_state[2] *= r;
  return dh * z;
#else
  return 0;
#endif
}

#define SAVE_GRADIENTS(row, of_input, of_state) \
  EACH(g, GATES) { \
    SET(gate_gradients, row, g, of_input); \
    if (CELL == GRU) SET(state_gradients, row, g, of_state); \
  }
