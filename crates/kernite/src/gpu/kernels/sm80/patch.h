// Boxes of pixels of a channels-last image, and copying them into shared memory with zeros for their padding.
//
// Axes count from the innermost: width, height, depth and the batch. A position in a box has a byte for each, under
// 127.

struct Box {
  Divisor sizes[4];

  // A number past the box's end runs on into further images.
  DEVICE u32 position_of(index_t number) const {
    u32 position = 0;
    EACH(axis, 3) position |= (u32)take_digit(&number, sizes[axis]) << 8 * axis;
    return position | (u32)MIN(number, 126) << 24;
  }

  DEVICE bool holds(u32 position) const { return position >> 24 < sizes[3].value; }
};

DEVICE int digit_of(u32 position, int axis) { return position >> 8 * axis & 255; }

// A pixel has WIDTH vectors. `limits` are the image's sizes. `pitches` has 16 bits for each axis, and counts vectors.
template <int WIDTH> struct Patch {
  Box box;
  index_t pixels, limits[4], strides[4];
  u64 pitches;
  // Each pixel's offset in global memory, and its position.
  uint2* sites;

  // A pixel's offset in shared memory.
  DEVICE u32 place_of(u32 position) const {
    u32 vectors;
    asm("{ .reg .u32 t; dp2a.lo.u32.u32 t, %1, %3, 0; dp2a.hi.u32.u32 %0, %2, %3, t; }"
        : "=r"(vectors)
        : "r"((u32)pitches), "r"((u32)(pitches >> 32)), "r"(position));
    return 16 * vectors;
  }

  // A barrier must come between this and the first copy.
  DEVICE void list_sites() const {
    for (int i = THREAD_ID; i < pixels; i += THREADS) {
      uint2 site = {0, box.position_of(i)};
      EACH(axis, 4) site.x += digit_of(site.y, axis) * (u32)strides[axis];
      sites[i] = site;
    }
  }

  // Starts copying the box at `corner`. Only the first `live` vectors of a pixel exist.
  template <class Element>
  DEVICE void copy(u32 to, const Element* image, const index_t* corner, index_t live = WIDTH) const {
    // Added to a position, these set a byte's top bit from the image's start on, and from its end on.
    constexpr u32 TOP_BITS = 0x80808080;
    u32 started = TOP_BITS, ended = TOP_BITS;
    EACH(axis, 4) {
      image += corner[axis] * strides[axis];
      started -= (u32)CLAMP(-corner[axis], 0, 127) << 8 * axis;
      ended -= (u32)CLAMP(limits[axis] - corner[axis], 0, box.sizes[axis].value) << 8 * axis;
    }
    constexpr int AT_ONCE = THREADS / WIDTH, AHEAD = 4;
    const u32 vector = (u32)THREAD_ID % WIDTH, own = (u32)THREAD_ID / WIDTH;
    image += vector * (16 / sizeof(Element));
    if (vector >= live) ended = TOP_BITS;
    if (THREADS % WIDTH != 0 && own == AT_ONCE) return;
    ROLLED_FOR(int first = own; first < pixels; first += AHEAD * AT_ONCE) {
      // No read of shared memory can move past a copy.
      uint2 held[AHEAD];
      EACH(i, AHEAD) held[i] = sites[MIN(first + i * AT_ONCE, (int)pixels - 1)];
      EACH(i, AHEAD) {
        const bool exists = ((held[i].y + started) & ~(held[i].y + ended) & TOP_BITS) == TOP_BITS;
        if (first + i * AT_ONCE < pixels)
          start_copy(to + 16 * vector + place_of(held[i].y), image + held[i].x, exists ? 16 : 0);
      }
    }
  }
};

// clang-format off
#define AXES_OF(name) {name##0, name##1, name##2, name##3}
#define BOX_OF(name) {AXES_OF(name)}
#define PATCH_OF(p, sites) {BOX_OF(p##_size), p##_pixels, AXES_OF(p##_limit), AXES_OF(p##_stride), p##_pitches, sites}
// clang-format on

// Gives the first pixel of the tile numbered `*number`, and leaves the number's further digits there.
DEVICE void take_corner(index_t* number, const Box& tiles, const Box& tile, index_t* corner) {
  EACH(axis, 4) corner[axis] = take_digit(number, tiles.sizes[axis]) * tile.sizes[axis].value;
}
