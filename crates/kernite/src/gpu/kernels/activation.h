// The activations. An entry has the name of its `ActivationKind`, and with `k` as the coefficient: its value at `x`,
// its slope at `x`, and its slope where its value is `y`, or 0 if `y` does not tell.

#if REAL_IS_F64
#define REAL(literal) literal
#else
#define REAL(literal) literal##f
#endif
#define ROOT_OF_HALF REAL(0.70710678118654752440)
#define NORMAL_PEAK REAL(0.39894228040143267794)
#define GELU_CUBIC REAL(0.044715)

#if IS_CUDA && IS_ROUGH && !REAL_IS_F64
// These take a third of the instructions. Their error is about that of a few more roundings of `x`.
DEVICE real power_of_two(real x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE real reciprocal(real x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#define LOG2_E 1.44269504f

DEVICE real logistic(real k, real x) { return reciprocal(1 + power_of_two(k * -LOG2_E * x)); }

// The polynomial is a minimax fit to the tail over the Gaussian, with a relative error of 1.7e-7 out to 14.5.
DEVICE real normal_below(real x) {
  const real u = reciprocal(1 + 0.3f * fabs(x));
  const real terms[8] = {0.0354245078f, -0.156161545f, 0.204561916f, -0.0520385526f,
                         0.127694071f,  0.100175283f,  0.120712237f, 0.119632001f};
  real ratio = terms[0];
  EACH(i, 7) ratio = ratio * u + terms[i + 1];
  const real tail = ratio * u * power_of_two(x * x * (-LOG2_E / 2));
  return x > 0 ? 1 - tail : tail;
}
#else
DEVICE real logistic(real k, real x) { return 1 / (1 + exp(-k * x)); }
DEVICE real normal_below(real x) { return erfc(-x * ROOT_OF_HALF) / 2; }
#endif

// A gradient times a slope. Where the slope is 0 nothing gets through, not even a NaN.
DEVICE real through_slope(real gradient, real slope) { return slope == 0 ? 0 : gradient * slope; }

DEVICE real logistic_slope(real y) { return y * (1 - y); }
DEVICE real tanh_slope(real y) { return 1 - y * y; }
DEVICE real rectified(real x, bool keeps_nan) { return keeps_nan ? (x <= 0 ? 0 : x) : (x > 0 ? x : 0); }
DEVICE real at_most(real x, real most) { return x > most ? most : x; }
DEVICE real roughly_normal_below(real x) { return logistic(4 * NORMAL_PEAK, x + GELU_CUBIC * x * x * x); }
DEVICE real ramp(real x) { return (x < -0.5f ? -0.5f : at_most(x, 0.5f)) + 0.5f; }

// tanh(ln(1 + exp(x))), which is 1 to the last bit well before the square overflows.
DEVICE real tanh_of_softplus(real x) {
  const real e = exp(at_most(x, 20)), n = e * (e + 2);
  return n / (n + 2);
}

#define ACTIVATION(kind, value, slope, slope_from_value) \
  DEVICE real value_of_##kind(real x, real k, bool keeps_nan) { return value; } \
  DEVICE real slope_of_##kind(real x, real k) { return slope; } \
  DEVICE real slope_from_value_of_##kind(real y, real k) { return slope_from_value; }

// clang-format off
ACTIVATION(Identity, x, 1, 1)
ACTIVATION(Relu, rectified(x, keeps_nan), x > 0 ? 1 : 0, y > 0 ? 1 : 0)
ACTIVATION(ClippedRelu, at_most(rectified(x, keeps_nan), k), x > 0 && x < k ? 1 : 0, y > 0 && y < k ? 1 : 0)
ACTIVATION(LeakyRelu, x > 0 ? x : k * x, x > 0 ? 1 : k, y > 0 ? 1 : k)
ACTIVATION(Elu, x > 0 ? x : k * expm1(x), x > 0 ? 1 : k * exp(x), y > 0 ? 1 : y + k)
ACTIVATION(Sigmoid, logistic(1, x), logistic_slope(logistic(1, x)), logistic_slope(y))
ACTIVATION(Tanh, tanh(x), tanh_slope(tanh(x)), tanh_slope(y))
ACTIVATION(Gelu, x * normal_below(x), normal_below(x) + x * NORMAL_PEAK * exp(-x * x / 2), 0)
ACTIVATION(GeluTanh, x * roughly_normal_below(x),
           roughly_normal_below(x) + through_slope(4 * NORMAL_PEAK * x * (1 + 3 * GELU_CUBIC * x * x),
                                                   logistic_slope(roughly_normal_below(x))), 0)
ACTIVATION(Swish, x * logistic(k, x), logistic(k, x) * (1 + k * x * (1 - logistic(k, x))), 0)
ACTIVATION(Mish, x * tanh_of_softplus(x), tanh_of_softplus(x) + x * tanh_slope(tanh_of_softplus(x)) * logistic(1, x), 0)
ACTIVATION(Softplus, rectified(x, true) + log1p(exp(-fabs(x))), logistic(1, x), -expm1(-y))
ACTIVATION(HardSigmoid, ramp(k * x), fabs(k * x) < 0.5f ? k : 0, y > 0 && y < 1 ? k : 0)
ACTIVATION(HardSwish, x * ramp(x * (1 / (real)6)), x <= -3 ? 0 : x >= 3 ? 1 : x * (1 / (real)3) + 0.5f, 0)
// clang-format on
