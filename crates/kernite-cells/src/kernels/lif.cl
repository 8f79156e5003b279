// A thread steps one cell, and then its block delivers the spikes of its cells. They are summed as whole multiples of
// `quantum`, so their order does not matter, and reach ge and gi at the start of the next step.

DEVICE real flushed(real value) { return fabs(value) < tiny_conductance ? 0 : value; }

KERNEL {
  BEGIN_SPIKES;
  const index_t cell = GLOBAL_ID;
  bool has_spiked = false;
  if (cell < cells) {
    const real ge = conductances[cell] + quantum * arrived[cell];
    const real gi = conductances[cells + cell] + quantum * arrived[cells + cell];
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
