// A thread steps one cell or receptor. `heard` holds what each emitted on the last step, and `emitted` takes this
// step's: the activity as a whole number up to FULL, and the SIGNAL bit. A block's synapses are jagged diagonals.

enum { STABLE, IGNITION, OVERSHOOT, COOLING };

#define ACTIVITY(emission) ((emission) & (SIGNAL - 1))

// Runs `body` for each input `i` of the cell, fetched GROUP at a time so that the waits for memory overlap.
#define GROUP 5
#define IN_GROUP \
  EACH(i, GROUP) \
    if (HAS_INPUT(i))
#define FOR_INPUTS(body) \
  for (i32 diagonal = first; diagonal < last; diagonal += GROUP) { \
    i32 at[GROUP + 1], source[GROUP], emission[GROUP]; \
    real weight[GROUP]; \
    EACH(i, GROUP + 1) at[i] = starts[diagonal + MIN(i, last - diagonal)]; \
    IN_GROUP source[i] = sources[at[i] + THREAD_ID], weight[i] = weights[at[i] + THREAD_ID]; \
    IN_GROUP emission[i] = heard[source[i]]; \
    IN_GROUP { body; } \
    if (!HAS_INPUT(GROUP - 1)) break; \
  }
#define HAS_INPUT(i) (THREAD_ID < at[(i) + 1] - at[i])

// The synapses that a thread looks at together, to learn whether its block hears anything.
#define GLANCE 6

KERNEL {
  SHARED i32 is_noisy;
  const index_t cell = GLOBAL_ID, own = MIN(cell, cells - 1), tile = own / THREADS;
  const i32 first = firsts[2 * tile], last = firsts[2 * tile + 2], activity = ACTIVITY(heard[own]), phase = phases[own];
  const u32 start = firsts[2 * tile + 1], end = cell - THREAD_ID < cells ? firsts[2 * tile + 3] : 0;
  real v = potentials[own], e = energies[own];
  if (THREAD_ID == 0) is_noisy = 0;
  BEGIN_SPIKES;

  // Most of a large field is silent, and then needs no weight.
  const bool has_inputs = THREAD_ID < starts[MIN(first + 1, last)] - (i32)start;
  i32 noise = 0;
  for (u32 at = start + THREAD_ID; at < end; at += GLANCE * THREADS) {
    i32 source[GLANCE];
    EACH(i, GLANCE) source[i] = sources[MIN(at + i * THREADS, end - 1)];
    EACH(i, GLANCE) noise |= heard[source[i]];
  }
  if (noise) atomic_max(&is_noisy, 1);
  BARRIER();

  bool has_spiked = false;
  if (cell < cells) {
    bool moves_on = false;
    if (phase == STABLE && has_inputs) {
      real input = 0, total = 0;
      i32 least = FULL, greatest = 0, count = 0;
      i64 activities = 0;
      if (is_noisy)
        FOR_INPUTS({
          input += weight[i] * (emission[i] & SIGNAL ? 1 : source[i] < cells ? 0 : emission[i] * (1.0f / FULL));
          least = MIN(least, ACTIVITY(emission[i]));
          greatest = MAX(greatest, ACTIVITY(emission[i]));
          total += weight[i];
          activities += ACTIVITY(emission[i]);
          ++count;
        });
      v = integration * (v + input);
      has_spiked = moves_on = v > spike_potential && e > spike_energy;
      e += has_spiked ? -spike_cost : rest_energy;
      if (!has_spiked && least < greatest) {
        const real gain = learning_rate * ((FULL - activity) * (1.0f / FULL)) / (greatest - least);
        total += gain * (activities - (i64)count * least);
        const real scale = 1 / total;
        if (total > 0)
          FOR_INPUTS(weights[at[i] + THREAD_ID] = (weight[i] + gain * (ACTIVITY(emission[i]) - least)) * scale);
      }
    } else if (phase == IGNITION) {
      v = ignition_gain * v;
      moves_on = v > peak;
    } else if (phase == OVERSHOOT) {
      v = overshoot_gain * (v - overshoot_drop);
      moves_on = v < trough;
    } else if (phase == COOLING) {
      v = cooling_gain * (v + cooling_lift);
      moves_on = v > recovered;
      e += moves_on ? 0 : cooling_energy;
    }
    potentials[cell] = v;
    energies[cell] = e;
    if (moves_on) phases[cell] = (phase + 1) % 4;
    const bool signals = v > signal_potential && has_inputs;
    emitted[cell] = signals ? MIN(activity + rise, FULL) | SIGNAL : MAX(activity - fall, 0);
  } else if (cell < cells + receptor_count) {
    GLOBAL const i32* signal = receptors + 4 * (i64)(cell - cells);
    const i32 step = now[0] + 1;
    const bool is_on = step % signal[1] < signal[2] && (i32)(draw(draw(seed, step), cell - cells) >> 34) < signal[3];
    emitted[cell] = is_on ? signal[0] : 0;
  }
  END_SPIKES(has_spiked);
}
