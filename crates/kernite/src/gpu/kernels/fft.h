// What the Fourier kernels share: transforms of N points in registers, and where spectra lie.

#define N (FIRST * SECOND)
#define KEPT (N / 2 + 1)

typedef struct ALIGNED(2 * sizeof(real)) {
  real re, im;
} Complex;

// The powers of the N-th root of unity, which turns the other way for the INVERSE.
CONSTANT Complex roots[N] = ROOTS;

DEVICE Complex pair(real re, real im) {
  const Complex z = {re, im};
  return z;
}

DEVICE Complex plus(Complex a, Complex b) { return pair(a.re + b.re, a.im + b.im); }
DEVICE Complex minus(Complex a, Complex b) { return pair(a.re - b.re, a.im - b.im); }
DEVICE Complex times(Complex a, Complex b) { return pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }

// `z` times a root whose power is known when compiling.
DEVICE Complex turned(Complex z, int power) {
  if (4 * power == N) return INVERSE ? pair(-z.im, z.re) : pair(z.im, -z.re);
  return power == 0 ? z : 2 * power == N ? pair(-z.re, -z.im) : times(z, roots[power]);
}

// Transforms `n` values in place: by Stockham's radix-2 steps while `n` is even, and then by the definition.
#define ODD_PART(n) ((n) / ((n) & -(n)))
#define FOURIER(n, z) \
  do { \
    Complex next[n]; \
    EACH(level, 5) \
      if ((n) % (2 << level) == 0) { \
        EACH(i, (n) / 2) { \
          const int width = 1 << level, start = i / width * width; \
          next[i + start] = plus(z[i], z[i + (n) / 2]); \
          next[i + start + width] = turned(minus(z[i], z[i + (n) / 2]), start * (N / (n))); \
        } \
        EACH(i, n) z[i] = next[i]; \
      } \
    EACH(i, n) { \
      const int width = (n) / ODD_PART(n); \
      next[i] = z[i % width]; \
      EACH(t, ODD_PART(n) - 1) \
        next[i] = plus( \
            next[i], turned(z[i % width + (t + 1) * width], (t + 1) * (i / width) % ODD_PART(n) * (N / ODD_PART(n)))); \
    } \
    EACH(i, n) z[i] = next[i]; \
  } while (0)

#define from_points ((GLOBAL const Complex*)from)
#define to_points ((GLOBAL Complex*)to)

#define LOCATE_PLANE(plane) \
  index_t group = (plane); \
  const index_t channel = take_digit(&group, channels); \
  LOCATE_TILE(first_tile + take_digit(&group, tile_count))

// A matrix for a complex number takes two rows of `channels` each.
#define DOUBLED_AT(point, line) (2 * (point) * line_count + (line) + quotient(line, channels) * channels.value)

// Point `j` of a transform down the columns. A doubled spectrum is stored conjugated.
#define LOAD_POINT(j, line) \
  (DOUBLED ? undoubled(from_points[DOUBLED_AT(j, line)], from_points[DOUBLED_AT(j, line) + channels.value]) \
           : from_points[(j) * line_count + (line)])
#define STORE_POINT(j, line, z) \
  do { \
    if (DOUBLED) { \
      to_points[DOUBLED_AT(j, line)] = pair((z).re, -(z).im); \
      to_points[DOUBLED_AT(j, line) + channels.value] = pair((z).im, (z).re); \
    } else { \
      to_points[(j) * line_count + (line)] = (z); \
    } \
  } while (0)

DEVICE Complex undoubled(Complex a, Complex b) { return pair(a.re + b.im, a.im - b.re); }

// Two real rows share a complex line. These take its points `j` and `N - j` to each row's point `j`, and back.
DEVICE Complex first_row(Complex a, Complex b) { return pair((a.re + b.re) / 2, (a.im - b.im) / 2); }
DEVICE Complex second_row(Complex a, Complex b) { return pair((a.im + b.im) / 2, (b.re - a.re) / 2); }
DEVICE Complex both_rows(Complex a, Complex b, bool is_mirror) {
  return is_mirror ? pair(a.re + b.im, b.re - a.im) : pair(a.re - b.im, a.im + b.re);
}

// These follow LOCATE_PLANE, and take a row and a column of the tile.
#define PIXEL_ROW(y) (top - pad_h + (y) * dilation_h.value)
#define PIXEL_COLUMN(x) (left - pad_w + (x) * dilation_w.value)
#define LOAD_PIXEL(y, x) \
  ((image < in_images) & ((y) < span_h) & ((x) < span_w) & INSIDE(PIXEL_ROW(y), in_rows) & \
           INSIDE(PIXEL_COLUMN(x), in_columns) \
       ? LOAD(in, ORIGIN(in, group, image, channel) + PIXEL_ROW(y) * in_h + PIXEL_COLUMN(x) * in_w) \
       : 0)
#define STORE_PIXEL(y, x, sum) \
  do { \
    real result[1] = {(sum) * scale}; \
    if (image < out_images && (y) < span_h && (x) < span_w) { \
      const index_t h_ = top + (y) * dilation_h.value, w_ = left + (x) * dilation_w.value; \
      Fetched fetched_; \
      FETCH_INPUTS(group, image, channel, h_, w_, fetched_); \
      STORE_RESULTS(group, image, channel, h_, w_, result, fetched_); \
    } \
  } while (0)
