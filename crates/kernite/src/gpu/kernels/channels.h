// Moves LANES neighbouring channels of an image `p`, in vectors of `p_lanes`: all of them at once, or one at a time.

#define LOAD_CHANNELS(p, at, values) \
  EACH(part_, LANES / p##_lanes) LOAD_VECTOR(p, (at) + part_ * p##_c, p##_lanes, (values) + part_)

#define BLEND_CHANNELS(p, at, values) \
  EACH(part_, LANES / p##_lanes) BLEND_VECTOR(p, (at) + part_ * p##_c, p##_lanes, (values) + part_)
