// How the kernels of layer, RMS, group and instance norm read one vector. Their frame defines `AT`.

#if HAS_RESIDUAL
#define DECLARE_TERMS(count) RAW_VECTOR(x, LANES) xs[count], residuals[count]
#define LOAD_TERMS(u) \
  LOAD_RAW(x, AT(x), xs[u]); \
  LOAD_RAW(residual, AT(residual), residuals[u])
#define SUMMED(u, l) (DECODE(x, xs[u].lane[l]) + DECODE(x, residuals[u].lane[l]))
#else
#define DECLARE_TERMS(count) RAW_VECTOR(x, LANES) xs[count]
#define LOAD_TERMS(u) LOAD_RAW(x, AT(x), xs[u])
#define SUMMED(u, l) DECODE(x, xs[u].lane[l])
#endif

// A parameter has `parameters_lanes` values for a vector, which is 1 if it repeats.
#if HAS_SCALE
#define LOAD_SCALES \
  real scales[parameters_lanes]; \
  LOAD_VECTOR(scale, AT(parameters), parameters_lanes, scales)
#define SCALED(value, l) ((value) * scales[(l) % parameters_lanes])
#else
#define LOAD_SCALES
#define SCALED(value, l) (value)
#endif

#if HAS_BIAS
#define LOAD_BIASES \
  real biases[parameters_lanes]; \
  LOAD_VECTOR(bias, AT(parameters), parameters_lanes, biases)
#define BIASED(value, l) ((value) + biases[(l) % parameters_lanes])
#else
#define LOAD_BIASES
#define BIASED(value, l) (value)
#endif

#define FETCH(p) FETCH_INPUT(p, p##_kept + p##_reduced, 0, fetched)

// Takes the vector `values`, which is normalised, through the parameters and the epilogue to the output.
#define STORE_RESULTS(values) \
  do { \
    Fetched fetched; \
    EACH_INPUT(FETCH); \
    LOAD_SCALES; \
    LOAD_BIASES; \
    EACH(l, LANES) (values)[l] = evaluate(&constants, &fetched, l, BIASED(SCALED((values)[l], l), l)); \
    BLEND_VECTOR(out, AT(out), LANES, values); \
  } while (0)
