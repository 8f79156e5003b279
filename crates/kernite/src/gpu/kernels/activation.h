// The activation that the host names in ACTIVATION, and its slope.

#define ACTIVATION_NONE 0
#define ACTIVATION_RELU 1
#define ACTIVATION_CLIPPEDRELU 2
#define ACTIVATION_LEAKYRELU 3
#define ACTIVATION_ELU 4
#define ACTIVATION_SIGMOID 5
#define ACTIVATION_TANH 6
#define ACTIVATION_GELU 7
#define ACTIVATION_SWISH 8
#define ACTIVATION_MISH 9

#define ACTIVATE(x) activate(x, activation_coefficient)
#define SLOPE(x) slope_at_input(x, activation_coefficient)
#define SLOPE_FROM_OUTPUT(y) slope_at_output(y, activation_coefficient)

#if REAL_IS_F64
#define ROOT_OF_HALF 0.70710678118654752440
#define NORMAL_PEAK 0.39894228040143267794
#else
#define ROOT_OF_HALF 0.70710678f
#define NORMAL_PEAK 0.39894228f
#endif

DEVICE real logistic(real x) { return 1 / (1 + exp(-x)); }

// tanh(ln(1 + exp(x))), which is 1 to the last bit well before the square overflows.
DEVICE real tanh_of_softplus(real x) {
  const real e = exp(x > 20 ? (real)20 : x), n = e * (e + 2);
  return n / (n + 2);
}

DEVICE real activate(real x, real coefficient) {
#if ACTIVATION == ACTIVATION_RELU || ACTIVATION == ACTIVATION_CLIPPEDRELU
  x = ACTIVATION_KEEPS_NAN ? (x <= 0 ? 0 : x) : (x > 0 ? x : 0);
  return ACTIVATION == ACTIVATION_CLIPPEDRELU && x > coefficient ? coefficient : x;
#elif ACTIVATION == ACTIVATION_LEAKYRELU
  return x > 0 ? x : coefficient * x;
#elif ACTIVATION == ACTIVATION_ELU
  return x > 0 ? x : coefficient * expm1(x);
#elif ACTIVATION == ACTIVATION_SIGMOID
  return logistic(x);
#elif ACTIVATION == ACTIVATION_TANH
  return tanh(x);
#elif ACTIVATION == ACTIVATION_GELU
  return x * erfc(-x * ROOT_OF_HALF) / 2;
#elif ACTIVATION == ACTIVATION_SWISH
  return x * logistic(coefficient * x);
#elif ACTIVATION == ACTIVATION_MISH
  return x * tanh_of_softplus(x);
#else
  return x;
#endif
}

DEVICE real slope_at_output(real y, real coefficient) {
#if ACTIVATION == ACTIVATION_RELU
  return y > 0 ? 1 : 0;
#elif ACTIVATION == ACTIVATION_CLIPPEDRELU
  return y > 0 && y < coefficient ? 1 : 0;
#elif ACTIVATION == ACTIVATION_LEAKYRELU
  return y > 0 ? 1 : coefficient;
#elif ACTIVATION == ACTIVATION_ELU
  return y > 0 ? 1 : y + coefficient;
#elif ACTIVATION == ACTIVATION_SIGMOID
  return y * (1 - y);
#elif ACTIVATION == ACTIVATION_TANH
  return 1 - y * y;
#else
  return 1;
#endif
}

DEVICE real slope_at_input(real x, real coefficient) {
#if ACTIVATION == ACTIVATION_ELU
  return x > 0 ? 1 : coefficient * exp(x);
#elif ACTIVATION == ACTIVATION_SIGMOID || ACTIVATION == ACTIVATION_TANH
  return slope_at_output(activate(x, coefficient), coefficient);
#elif ACTIVATION == ACTIVATION_GELU
  return erfc(-x * ROOT_OF_HALF) / 2 + x * NORMAL_PEAK * exp(-x * x / 2);
#elif ACTIVATION == ACTIVATION_SWISH
  const real s = logistic(coefficient * x);
  return s * (1 + coefficient * x * (1 - s));
#elif ACTIVATION == ACTIVATION_MISH
  const real t = tanh_of_softplus(x);
  return t + x * (1 - t * t) * logistic(x);
#else
  return slope_at_output(x, coefficient);
#endif
}

// A gradient times a slope. Where the slope is 0 nothing gets through, not even a NaN.
DEVICE real through_slope(real gradient, real slope) { return slope == 0 ? 0 : gradient * slope; }
