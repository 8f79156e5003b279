// The gradients of any norm's bias and scale. The statistics have `statistics_lanes` values for a vector.

KERNEL {
  BEGIN_FOLD;
#if GATHERS
  EACH_BATCH {
    RAW_VECTOR(x, LANES) xs[BATCH], dys[BATCH];
    EACH(u, BATCH) {
      LOCATE_ITEM(u);
      LOAD_RAW(x, AT(x), xs[u]);
      LOAD_RAW(dy, AT(dy), dys[u]);
    }
    EACH(u, BATCH)
      if (EXISTS(u)) {
        LOCATE_ITEM(u);
        real centres[statistics_lanes] = {0}, gains[statistics_lanes];
        if (IS_CENTERED) LOAD_VECTOR(mean, AT(statistics), statistics_lanes, centres);
        LOAD_VECTOR(inverse, AT(statistics), statistics_lanes, gains);
        EACH(l, LANES) {
          const real normal = (DECODE(x, xs[u].lane[l]) - centres[l % statistics_lanes]) * gains[l % statistics_lanes];
          states[STATE_OF(l)].plain += DECODE(dy, dys[u].lane[l]);
          states[STATE_OF(l)].weighted += DECODE(dy, dys[u].lane[l]) * normal;
        }
      }
  }
#endif
  EXCHANGE_STATES;
  if (FINISHES && is_leader)
    EACH(s, STATES) {
#if HAS_DBIAS
      BLEND(dbias, parameters_kept + s * parameters_lane, states[s].plain);
#endif
#if HAS_DSCALE
      BLEND(dscale, parameters_kept + s * parameters_lane, states[s].weighted);
#endif
    }
}
