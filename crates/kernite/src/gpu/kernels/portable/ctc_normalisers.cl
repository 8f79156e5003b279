// The greatest logit of a step and the logarithm of its softmax's sum, with a block for each step of each example.

KERNEL {
  SHARED real exchange[THREADS];
  const index_t time = BLOCK_ID / batch, example = BLOCK_ID % batch;
  real most = -INFINITY, sum = 0;
  for (index_t kind = THREAD_ID; kind < classes; kind += THREADS) most = fmax(most, LOGIT(time, kind));
  OVER_BLOCK(most, fmax);
  for (index_t kind = THREAD_ID; kind < classes; kind += THREADS) sum += exp(LOGIT(time, kind) - most);
  OVER_BLOCK(sum, PLUS);
  if (THREAD_ID == 0) {
    NORMALISER(time, 0) = most;
    NORMALISER(time, 1) = log(sum);
  }
}
