// What the LRN kernels share. The base of channel `c` is `k + weight * (the sum of squares in its window)`.

// `base^-beta`. The usual exponent has a shorter way, which matters in f64.
DEVICE real damping(real base, real beta) {
#if IS_THREE_QUARTERS
  const real root = rsqrt(base);
  return root * rsqrt(base * root);
#elif IS_CUDA && !REAL_IS_F64
  return fast_exp2(-beta * fast_log2(base));
#else
  return pow(base, -beta);
#endif
}

// Shares the root that `damping` takes, if it takes one.
DEVICE real reciprocal(real base) { return IS_THREE_QUARTERS ? rsqrt(base) * rsqrt(base) : fast_divide((real)1, base); }
