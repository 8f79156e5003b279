// Runs of output pixels, and the source pixels that one tap takes for them. At a rank of 0 the two are the same.

struct Corner {
  int n, d, h, w;
};

// Where the window of the pixel numbered `number` begins.
#define CORNER_OF(number, rank) \
  [&] { \
    index_t n = number; \
    if (rank == 0) return Corner{0, 0, 0, (int)n}; \
    const int w = take_digit(&n, grid_w), h = take_digit(&n, grid_h), d = take_digit(&n, grid_d); \
    return Corner{(int)n, (int)(d * stride_d + lower_d), (int)(h * stride_h + lower_h), \
                  (int)(w * stride_w + lower_w)}; \
  }()

// How far the tap numbered `tap` is into the window, along each axis.
#define OFFSETS_OF(tap) \
  offset_d + quotient(quotient(tap, window_w), window_h) * source_step_d, \
      offset_h + remainder_of(quotient(tap, window_w), window_h) * source_step_h, \
      offset_w + remainder_of(tap, window_w) * source_step_w

DEVICE index_t remainder_of(index_t n, Divisor by) { return take_digit(&n, by); }

DEVICE void load_pixels(u32 to, const TensorMap& map, u32 barrier, int rank, Corner at, int channel, int group,
                        int group_channels, u16 d, u16 h, u16 w) {
  if (rank == 0) load_tile(to, map, barrier, channel, at.w, group);
  else if (rank == 2)
    asm volatile(
        TMA_LOAD("4d.shared::cluster.global.im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(group * group_channels + channel), "r"(at.w), "r"(at.h), "r"(at.n), "h"(w), "h"(h)
        : "memory");
  else
    asm volatile(
        TMA_LOAD("5d.shared::cluster.global.im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(
            to),
        "l"(&map), "r"(barrier), "r"(group * group_channels + channel), "r"(at.w), "r"(at.h), "r"(at.d), "r"(at.n),
        "h"(w), "h"(h), "h"(d)
        : "memory");
}
