// The gradient of an affine grid's matrices: for each of their rows, a fold over the points.

typedef struct {
  real terms[3];
} State;

DEVICE State nothing() {
  const State state = {{0, 0, 0}};
  return state;
}

DEVICE State combine(State a, State b) {
  EACH(i, 3) a.terms[i] += b.terms[i];
  return a;
}

KERNEL {
  BEGIN_FOLD;
#if GATHERS
  EACH_BATCH {
    RAW_VECTOR(grid, LANES) gradients[BATCH];
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_RAW(grid, AT(grid), gradients[u]);
    }
    EACH(u, BATCH)
      if (EXISTS(u)) {
        LOCATE_ITEM(u);
        EACH(l, LANES) {
          const real gradient = DECODE(grid, gradients[u].lane[l]);
          states[STATE_OF(l)].terms[0] += gradient * ((column_reduced + l * column_lane - middle_w) * spacing_w);
          states[STATE_OF(l)].terms[1] += gradient * ((row_reduced + l * row_lane - middle_h) * spacing_h);
          states[STATE_OF(l)].terms[2] += gradient;
        }
      }
  }
#endif
  EXCHANGE_STATES;
  if (FINISHES && is_leader)
    EACH(s, STATES)
      EACH(i, 3) BLEND(theta, theta_kept + s * theta_lane + i * theta_step, states[s].terms[i]);
}
