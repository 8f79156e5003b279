// Where the points of a grid lie in an image.

#define CORNERS (IS_NEAREST ? 1 : 4)

// A coordinate is `past` the pixel `first`, and moves by `slope` for each unit of the grid's. Far outside, `first` is
// -2.
typedef struct {
  index_t first;
  real past, slope;
} Coordinate;

DEVICE Coordinate locate(real value, index_t size) {
  const real last = size - 1, reach = (ALIGNS_CORNERS ? last : last + 1) / 2;
  real slope = reach;
  if (REFLECTS && fabs(value) > 1) {
    const real phase = value + 1 - 4 * floor((value + 1) / 4);
    value = phase < 2 ? phase - 1 : 3 - phase;
    slope = phase < 2 ? slope : -slope;
  }
  real at = fma(value, reach, last / 2);
  if (CLAMPS && (at <= 0 || at >= last)) {
    at = CLAMP(at, 0, last);
    slope = 0;
  }
  if (IS_NEAREST) at = rint(at);
  const bool is_near = at >= -1 && at < last + 1;
  const Coordinate found = {is_near ? (index_t)floor(at) : -2, is_near ? at - floor(at) : 0,
                            is_near && !IS_NEAREST ? slope : 0};
  return found;
}

// Declares the `row` and the `column` of the thread's point.
#define LOCATE_POINT \
  const index_t pair = n * grid_n + cell_h * grid_h + cell_w * grid_w; \
  const Coordinate row = locate(LOAD(grid, pair + grid_c), height), column = locate(LOAD(grid, pair), width)

// The weight of one of the four pixels around a point, in row-major order.
#define WEIGHT(corner, down, across) (((corner) / 2 ? (down) : 1 - (down)) * ((corner) % 2 ? (across) : 1 - (across)))

// Declares the `values` of LANES channels from `channel`, at each pixel around the point.
#define LOAD_CORNERS(channel) \
  real values[4][LANES] = {{0}}; \
  EACH(corner, CORNERS) { \
    const index_t h = row.first + corner / 2, w = column.first + corner % 2; \
    if (WITHIN(h, height) && WITHIN(w, width)) \
      LOAD_CHANNELS(x, n * x_n + (channel) * x_c + h * x_h + w * x_w, values[corner]); \
  }

// The list of the points whose first pixel is at row `h` and column `w`, each from -1 on.
#define LIST(h, w) ((n * (height + 1) + (h) + 1) * (width + 1) + (w) + 1)
