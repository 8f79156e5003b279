// The state of a fold for a norm's gradients.

// The sums of the gradient, and of the gradient times the centred or the normalised `x`.
typedef struct {
  real plain, weighted;
} State;

DEVICE State nothing() {
  const State state = {0, 0};
  return state;
}

DEVICE State combine(State a, State b) {
  const State both = {a.plain + b.plain, a.weighted + b.weighted};
  return both;
}
