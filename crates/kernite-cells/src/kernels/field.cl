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

// The synapses of a block's cells lie together. All its threads fetch a batch of them, and each then sums its own.
#define ROUNDS 6
#define BATCH (ROUNDS * THREADS)

typedef struct ALIGNED(8) { real input; i32 activity; } Term;

KERNEL {
  SHARED Term terms[BATCH];
  const index_t cell = GLOBAL_ID, own = MIN(cell, cells - 1);
  const i32 first = offsets[MIN(BLOCK_ID * THREADS, cells)], last = offsets[MIN((BLOCK_ID + 1) * THREADS, cells)];
  const i32 start = offsets[own], end = offsets[own + 1], activity = ACTIVITY(heard[own]), phase = phases[own];
  real v = potentials[own], e = energies[own], input = 0;
  i32 least = FULL, greatest = 0;
  BEGIN_SPIKES;
  for (i32 base = first, count; base < last; base += count) {
    count = MIN(last - base, BATCH);
    i32 from[ROUNDS];
    real weight[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const i32 at = base + MIN(round * THREADS + (i32)THREAD_ID, count - 1);
      from[round] = sources[at], weight[round] = weights[at];
    }
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const i32 emission = heard[from[round]];
      const real signal = emission & SIGNAL ? 1 : from[round] < cells ? 0 : emission * (1.0f / FULL);
      const Term term = {weight[round] * signal, ACTIVITY(emission)};
      terms[round * THREADS + THREAD_ID] = term;
    }
    BARRIER();
    for (i32 at = MAX(start - base, 0); at < MIN(end - base, count); ++at) {
      const Term term = terms[at];
      input += term.input, least = MIN(least, term.activity), greatest = MAX(greatest, term.activity);
    }
    BARRIER();
  }

  bool has_spiked = false;
  if (cell < cells) {
    bool moves_on = false;
    if (phase == STABLE && start < end) {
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
