// One pass of a 2-D Fourier transform: LINES transforms of N = FIRST x SECOND points in each block, side by side
// across channels. Each thread does a FIRST-point transform in registers, and after an exchange a SECOND-point one.
//
// A pass ALONG_ROWS takes two real rows as one complex line and keeps the N / 2 + 1 points of each that differ. They
// lie as `[row][point][plane]`, so the pass down the columns sees nothing but neighbouring lines.

#define N (FIRST * SECOND)
#define KEPT (N / 2 + 1)

typedef struct ALIGNED(2 * sizeof(real)) { real re, im; } Complex;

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
#define FOURIER(n, z) do { \
    Complex next[n]; \
    EACH(level, 5) if ((n) % (2 << level) == 0) { \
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
        next[i] = plus(next[i], turned(z[i % width + (t + 1) * width], (t + 1) * (i / width) % ODD_PART(n) * (N / ODD_PART(n)))); \
    } \
    EACH(i, n) z[i] = next[i]; \
  } while (0)

#define from_points ((GLOBAL const Complex*)from)
#define to_points ((GLOBAL Complex*)to)

// On the picture's side of a pass along rows, neighbouring threads may take neighbouring pixels.
#define LINE_OF(along_line) ((along_line) ? THREAD_ID / SECOND : THREAD_ID % LINES)
#define PLACE_OF(along_line) ((along_line) ? THREAD_ID % SECOND : THREAD_ID / LINES)
#define LOCATE_PLANE(plane) \
  index_t group = (plane); \
  const index_t channel = take_digit(&group, channels); \
  LOCATE_TILE(first_tile + take_digit(&group, tile_count))

// A matrix for a complex number takes two rows of `channels` each.
#define DOUBLED_AT(point, line) (2 * (point) * line_count + (line) + quotient(line, channels) * channels.value)

KERNEL {
  SHARED Complex exchange[N][LINES + 1];
  index_t row = BLOCK_ID;
  const index_t first_line = take_digit(&row, line_blocks) * LINES;
  row *= 2;

  {
    const bool along_line = ALONG_ROWS && !INVERSE && pixels_are_inner;
    const int own = LINE_OF(along_line), place = PLACE_OF(along_line);
    const index_t line = MIN(first_line + own, line_count - 1);
    Complex z[FIRST];
#if ALONG_ROWS && !INVERSE
    LOCATE_PLANE(line);
    EACH(i, FIRST) {
      real parts[2];
      EACH(part, 2) {
        const index_t j = i * SECOND + place;
        const index_t h = top - pad_h + (row + part) * dilation_h.value, w = left - pad_w + j * dilation_w.value;
        const bool exists = (image < in_images) & (row + part < span_h) & (j < span_w) & INSIDE(h, in_rows) & INSIDE(w, in_columns);
        parts[part] = exists ? LOAD(in, ORIGIN(in, group, image, channel) + h * in_h + w * in_w) : 0;
      }
      z[i] = pair(parts[0], parts[1]);
    }
#elif ALONG_ROWS
    EACH(i, FIRST) {
      const int j = i * SECOND + place, kept = MIN(j, N - j);
      const Complex a = from_points[(row * KEPT + kept) * line_count + line];
      const Complex b = from_points[(MIN(row + 1, span_h - 1) * KEPT + kept) * line_count + line];
      z[i] = j == kept ? pair(a.re - b.im, a.im + b.re) : pair(a.re + b.im, b.re - a.im);
    }
#else
    EACH(i, FIRST) {
      const int j = i * SECOND + place;
      if (INVERSE && DOUBLED) {
        const Complex a = from_points[DOUBLED_AT(j, line)], b = from_points[DOUBLED_AT(j, line) + channels.value];
        z[i] = pair(a.re + b.im, a.im - b.re);
      } else {
        z[i] = from_points[(INVERSE ? j : MIN(j, span_h - 1)) * line_count + line];
        if (!INVERSE && j >= span_h) z[i] = pair(0, 0);
      }
    }
#endif
    FOURIER(FIRST, z);
    EACH(i, FIRST) exchange[i * SECOND + place][own] = i == 0 ? z[i] : times(z[i], roots[i * place]);
  }
  BARRIER();

  const bool along_line = ALONG_ROWS && INVERSE && pixels_are_inner;
  const int own = LINE_OF(along_line), place = PLACE_OF(along_line);
  const index_t line = first_line + own;
  if (place < FIRST && line < line_count) {
    Complex z[SECOND];
    EACH(i, SECOND) z[i] = exchange[place * SECOND + i][own];
    FOURIER(SECOND, z);
#if ALONG_ROWS && !INVERSE
    EACH(i, SECOND) exchange[place * SECOND + i][own] = z[i];
#elif ALONG_ROWS
    LOCATE_PLANE(line);
    EACH(i, SECOND) EACH(part, 2) {
      const index_t j = i * FIRST + place;
      real result[1] = {(part ? z[i].im : z[i].re) * scale};
      if (image < out_images && row + part < span_h && j < span_w)
        STORE_RESULTS(group, image, channel, top + (row + part) * dilation_h.value, left + j * dilation_w.value, result);
    }
#else
    EACH(i, SECOND) {
      const int j = i * FIRST + place;
      if (!INVERSE && DOUBLED) {
        to_points[DOUBLED_AT(j, line)] = pair(z[i].re, -z[i].im);
        to_points[DOUBLED_AT(j, line) + channels.value] = pair(z[i].im, z[i].re);
      } else if (!INVERSE || j < span_h) {
        to_points[j * line_count + line] = z[i];
      }
    }
#endif
  }

#if ALONG_ROWS && !INVERSE
  // The two rows are the even and the odd part of the line's transform.
  BARRIER();
  EACH(i, (KEPT + SECOND - 1) / SECOND) {
    const int j = i * SECOND + place, mirror = (N - j) % N;
    if (j < KEPT && line < line_count) {
      const Complex a = exchange[j % FIRST * SECOND + j / FIRST][own], b = exchange[mirror % FIRST * SECOND + mirror / FIRST][own];
      to_points[(row * KEPT + j) * line_count + line] = pair((a.re + b.re) / 2, (a.im - b.im) / 2);
      if (row + 1 < span_h) to_points[((row + 1) * KEPT + j) * line_count + line] = pair((a.im + b.im) / 2, (b.re - a.re) / 2);
    }
  }
#endif
}
