// One pass of a 2-D Fourier transform: LINES transforms of N = FIRST x SECOND points in each block, side by side
// across channels. Each thread does a FIRST-point transform in registers, and after an exchange a SECOND-point one.
//
// A pass ALONG_ROWS takes two real rows as one complex line and keeps the N / 2 + 1 points of each that differ. They
// lie as `[row][point][plane]`, so the pass down the columns sees nothing but neighbouring lines.

// On the images' side of a pass along rows, neighbouring threads may take neighbouring pixels.
#define LINE_OF(along_line) ((along_line) ? THREAD_ID / SECOND : THREAD_ID % LINES)
#define PLACE_OF(along_line) ((along_line) ? THREAD_ID % SECOND : THREAD_ID / LINES)

STATIC_ASSERT(THREADS == LINES * SECOND && FIRST <= SECOND, "each line has a thread for each of its short transforms");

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
    EACH(i, FIRST) z[i] = pair(LOAD_PIXEL(row, i * SECOND + place), LOAD_PIXEL(row + 1, i * SECOND + place));
#elif ALONG_ROWS
    EACH(i, FIRST) {
      const int j = i * SECOND + place, kept = MIN(j, N - j);
      const Complex a = from_points[(row * KEPT + kept) * line_count + line];
      const Complex b = from_points[(MIN(row + 1, span_h - 1) * KEPT + kept) * line_count + line];
      z[i] = both_rows(a, b, j != kept);
    }
#else
    EACH(i, FIRST) {
      const int j = i * SECOND + place;
      z[i] = INVERSE ? LOAD_POINT(j, line) : from_points[MIN(j, span_h - 1) * line_count + line];
      if (!INVERSE && j >= span_h) z[i] = pair(0, 0);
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
    EACH(i, SECOND)
      EACH(part, 2) STORE_PIXEL(row + part, i * FIRST + place, part ? z[i].im : z[i].re);
#else
    EACH(i, SECOND) {
      const int j = i * FIRST + place;
      if (!INVERSE) STORE_POINT(j, line, z[i]);
      else if (j < span_h) to_points[j * line_count + line] = z[i];
    }
#endif
  }

#if ALONG_ROWS && !INVERSE
  // The two rows are the even and the odd part of the line's transform.
  BARRIER();
  EACH(i, (KEPT + SECOND - 1) / SECOND) {
    const int j = i * SECOND + place, mirror = (N - j) % N;
    if (j < KEPT && line < line_count) {
      const Complex a = exchange[j % FIRST * SECOND + j / FIRST][own],
                    b = exchange[mirror % FIRST * SECOND + mirror / FIRST][own];
      to_points[(row * KEPT + j) * line_count + line] = first_row(a, b);
      if (row + 1 < span_h) to_points[((row + 1) * KEPT + j) * line_count + line] = second_row(a, b);
    }
  }
#endif
}
