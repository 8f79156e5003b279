// A thread steps one cell, and then its block delivers the spikes of its cells. They are summed as whole multiples of
// `quantum`, so their order does not matter, and reach ge and gi at the start of the next step.

DEVICE real flushed(real value) { return fabs(value) < tiny_conductance ? 0 : value; }

// How many of the ascending `bounds` the drawn number reaches, as in poisson.rs.
DEVICE index_t poisson_count(GLOBAL const i64* bounds, index_t end, u64 bits) {
  const i64 drawn = (i64)(bits >> (64 - DRAWN_BITS));
  index_t count = 0;
  while (count < end) {
    const index_t middle = (count + end) / 2;
    if (bounds[middle] <= drawn) count = middle + 1;
    else end = middle;
  }
  return count;
}

KERNEL {
  BEGIN_SPIKES;
  const index_t cell = GLOBAL_ID;
  bool has_spiked = false;
  if (cell < cells) {
    real ge = conductances[cell] + quantum * arrived[cell];
    real gi = conductances[cells + cell] + quantum * arrived[cells + cell];
    if (bound_count > 0) {
      const real outside = outside_weight * poisson_count(bounds, bound_count, draw(draw(seed, now[0]), cell));
      if (outside_weight < 0) gi += outside;
      else ge += outside;
    }
    arrived[cell] = arrived[cells + cell] = 0;
    conductances[cell] = flushed(ge * excitation_kept);
    conductances[cells + cell] = flushed(gi * inhibition_kept);
    if (now[0] >= free_from[cell]) {
      const real v = rest + (potentials[cell] - rest) * potential_kept + ge * excitation_gain + gi * inhibition_gain;
      has_spiked = v > threshold;
      potentials[cell] = has_spiked ? reset : v;
      if (has_spiked) free_from[cell] = now[0] + 1 + hold;
    }
  }
  END_SPIKES(has_spiked);

  for (int word = 0; word < WORDS; ++word) {
    index_t source = BLOCK_ID * THREADS + word * 32;
    for (u32 bits = words[word]; bits != 0; bits >>= 1, ++source) {
      if (!(bits & 1)) continue;
      for (i64 at = (i64)offsets[source] + THREAD_ID; at < offsets[source + 1]; at += THREADS)
        atomic_add(sent + targets[at], weights[at]);
    }
  }
}
