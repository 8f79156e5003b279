// The greatest logit of a step and the logarithm of its softmax's sum, with a team for each step of each example.

KERNEL {
  SHARED real maxima[THREADS], sums[THREADS];
  LOCATE_ROW;
  real most = -INFINITY, sum = 0;
  for (index_t kind = MEMBER; kind < classes; kind += TEAM) most = fmax(most, LOGIT(time, kind));
  OVER_TEAM(most, fmax, maxima);
  for (index_t kind = MEMBER; kind < classes; kind += TEAM) sum += exp(LOGIT(time, kind) - most);
  OVER_TEAM(sum, PLUS, sums);
  if (MEMBER == 0 && !is_spare) {
    NORMALISER(time, 0) = most;
    NORMALISER(time, 1) = log(sum);
  }
}
