// A thread steps one cell or receptor. `heard` holds what each emitted on the last step, and `emitted` takes this
// step's: the activity as a whole number up to FULL, and the SIGNAL bit.

enum { STABLE, IGNITION, OVERSHOOT, COOLING };

#define ACTIVITY(emission) ((emission) & (SIGNAL - 1))

DEVICE u64 draw(u64 seed, u64 position) {
  u64 bits = seed + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

KERNEL {
  BEGIN_SPIKES;
  const index_t cell = GLOBAL_ID;
  bool has_spiked = false;
  if (cell < cells) {
    const i32 start = offsets[cell], end = offsets[cell + 1], activity = ACTIVITY(heard[cell]), phase = phases[cell];
    real v = potentials[cell], e = energies[cell];
    bool moves_on = false;
    if (phase == STABLE && start < end) {
      real input = 0;
      i32 least = FULL, greatest = 0;
      for (i32 at = start; at < end; ++at) {
        const i32 source = sources[at], emission = heard[source];
        input += weights[at] * (emission & SIGNAL ? 1 : source < cells ? 0 : emission * (1.0f / FULL));
        least = MIN(least, ACTIVITY(emission));
        greatest = MAX(greatest, ACTIVITY(emission));
      }
      v = integration * (v + input);
      has_spiked = moves_on = v > spike_potential && e > spike_energy;
      e += has_spiked ? -spike_cost : rest_energy;
      if (!has_spiked && least < greatest) {
        const real gain = learning_rate * ((FULL - activity) * (1.0f / FULL)) / (greatest - least);
#define LEARNED(at) (weights[at] + gain * (ACTIVITY(heard[sources[at]]) - least))
        real total = 0;
        for (i32 at = start; at < end; ++at) total += LEARNED(at);
        if (total > 0) for (i32 at = start; at < end; ++at) weights[at] = LEARNED(at) / total;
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
    const bool signals = v > signal_potential && start < end;
    emitted[cell] = signals ? MIN(activity + rise, FULL) | SIGNAL : MAX(activity - fall, 0);
  } else if (cell < cells + receptor_count) {
    GLOBAL const i32* signal = receptors + 4 * (i64)(cell - cells);
    const i32 step = now[0] + 1;
    const bool is_on = step % signal[1] < signal[2] && (i32)(draw(draw(seed, step), cell - cells) >> 34) < signal[3];
    emitted[cell] = is_on ? signal[0] : 0;
  }
  END_SPIKES(has_spiked);
}
