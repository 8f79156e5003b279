// One step of an optimiser. A thread takes one vector of weights.

#define PLAIN 0
#define MOMENTUM 1
#define ADAM 2
#define ADAMW 3
#define AMSGRAD 4
#define ADADELTA 5

KERNEL {
  if (GLOBAL_ID >= len / LANES) return;
  const index_t at = GLOBAL_ID * LANES;
  real w[LANES], g[LANES], moments[3][LANES];
  LOAD_VECTOR(weights, at, LANES, w);
  LOAD_VECTOR(gradient, at, LANES, g);
#if STATE_ROWS > 0
  EACH(row, STATE_ROWS) LOAD_VECTOR(state, row * len + at, LANES, moments[row]);
#endif
  const real rate = schedule[0], number = schedule[1], factor = schedule[2];
  // `1 - decay^number`, without the cancellation of the early steps.
  const real first_fill = -expm1(number * first_log), second_fill = -expm1(number * second_log);
  EACH(l, LANES) {
    real pull = g[l] * factor;
    if (RULE == ADAMW) w[l] *= 1 - rate * weight_decay;
    else if (weight_decay != 0) pull += weight_decay * w[l];
#if RULE == MOMENTUM
    pull = moments[0][l] = first_decay * moments[0][l] + pull;
#elif RULE == ADADELTA
    moments[0][l] = first_decay * moments[0][l] + first_rest * pull * pull;
    pull *= sqrt(moments[1][l] + epsilon) / sqrt(moments[0][l] + epsilon);
    moments[1][l] = first_decay * moments[1][l] + first_rest * pull * pull;
#elif RULE != PLAIN
    moments[0][l] = first_decay * moments[0][l] + first_rest * pull;
    moments[1][l] = second_decay * moments[1][l] + second_rest * pull * pull;
    if (RULE == AMSGRAD && !(moments[1][l] <= moments[2][l])) moments[2][l] = moments[1][l];
    pull = moments[0][l] / (first_fill * (sqrt(moments[STATE_ROWS - 1][l] / second_fill) + epsilon));
#endif
    w[l] -= rate * pull;
  }
  STORE_VECTOR(weights, at, LANES, w);
#if STATE_ROWS > 0
  EACH(row, STATE_ROWS) STORE_VECTOR(state, row * len + at, LANES, moments[row]);
#endif
#if HAS_COPY
  STORE_VECTOR(copy, at, LANES, w);
#endif
}
