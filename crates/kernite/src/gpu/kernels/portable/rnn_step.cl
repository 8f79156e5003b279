// What lies between the products of one step, with a thread for each unit of each example and direction.
//
// `state` and `carried` are the hidden and the cell state, or their gradients. `fed` is the left matrix of the next
// product, and `sums` the result of the last. Backward, the state's product adds straight to `state`.

#define STAGE_CELL 0
#define STAGE_RESET 1
#define STAGE_OUTPUT 2

KERNEL {
  index_t direction = GLOBAL_ID;
  if (direction >= count) return;
  const index_t unit = take_digit(&direction, units), example = take_digit(&direction, examples);
  const index_t length = LENGTH_OF(example), step = IS_BACKWARD ? steps - 1 - turn : turn;

#if IS_BACKWARD
  if (step >= length) {
    EACH(g, STAGE == STAGE_CELL ? GATES : 1) SET(fed, example, g, (real)0);
    if (IS_PACKED) return;
    if (STAGE == STAGE_OUTPUT) SET(middle, ROW_AT(step), 0, (real)0);
    else SAVE_GRADIENTS(ROW_AT(step), (real)0, (real)0);
    return;
  }
  const index_t time = TIME_OF(step), row = ROW_AT(time);
  const bool follows_projection = PROJECTS && STAGE == STAGE_CELL;
  const real dh = follows_projection ? GET(sums, example, 0) : GET(state, example, 0) + DROPPED(time, GET(out, row, 0));
#if STAGE == STAGE_OUTPUT
  SET(state, example, 0, (real)0);
  SET(middle, row, 0, dh);
  SET(fed, example, 0, dh);
#else
  Saved saved;
  LOAD_SAVED(row, saved);
  real dc = CELL == LSTM ? GET(carried, example, 0) : 0, of_input[GATES], of_state[GATES];
  const real bypass = backward_cell(&saved, dh, &dc, of_input, of_state);
  if (!PROJECTS) SET(state, example, 0, bypass);
  if (CELL == LSTM) SET(carried, example, 0, dc);
  SAVE_GRADIENTS(row, of_input[g], of_state[g]);
  EACH(g, GATES) SET(fed, example, g, of_state[g]);
#endif

#else
  const bool ends_step = STAGE == (PROJECTS ? STAGE_OUTPUT : STAGE_CELL);
  if (step >= length) {
    if (IS_PACKED) return;
    if (ends_step) PUT_OUT(ROW_AT(step), step, (real)0, (real)0);
    if (!ends_step && SAVES) SET(middle, ROW_AT(step), 0, (real)0);
    return;
  }
  const index_t time = TIME_OF(step), row = ROW_AT(time);
  const real before = PROJECTS && STAGE == STAGE_CELL ? 0 : GET(state, example, 0);
#if STAGE == STAGE_OUTPUT
  const real h = GET(sums, example, 0);
#else
  Biases biases;
  LOAD_BIASES(biases);
  real gate[GATES], sum[GATES];
  EACH(g, GATES) {
    gate[g] = GET(gates, row, g);
    sum[g] = CELL != GRURESETFIRST || g < (STAGE == STAGE_RESET ? 2 : 1) ? GET(sums, example, g) : 0;
  }
#if STAGE == STAGE_RESET
  const real h = before * sigmoid_of(gate[0] + biases.joined[0] + sum[0]);
  SET(gates, row, 1, sigmoid_of(gate[1] + biases.joined[1] + sum[1]));
#else
  real c = CELL == LSTM ? GET(carried, example, 0) : 0, kept;
  const real h = forward_cell(gate, sum, &biases, before, &c, &kept);
  if (CELL == LSTM) SET(carried, example, 0, c);
  SAVE_CELL(row, gate, kept);
#endif
#endif
  SET(fed, example, 0, h);
  if (ends_step) {
    SET(state, example, 0, h);
    PUT_OUT(row, time, h, before);
  } else if (SAVES) {
    SET(middle, row, 0, h);
  }
#endif
}
