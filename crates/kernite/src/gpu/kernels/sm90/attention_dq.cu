// Makes dq from the sums that `attention_fused.cu` leaves, which lie as a warpgroup held them. A block takes 64
// queries.

KERNEL {
  index_t rest = BLOCK_ID;
  const int tile = take_digit(&rest, places);
  const index_t head = take_digit(&rest, own_heads);
  const Job job = job_of(EXAMPLE(rest), head, 1, tile);
  const index_t at = SUMMARY_AT(job.e, head, job.own);
  f32 sums[WIDTH / 2] = {};
  if (marks[at / OTHER * 2] != 0) {
    const float4* from = (const float4*)(dq_sums + (i64)at * (OTHER == 64 ? 2 : 1) * PIECE_COLUMNS) + THREAD_ID;
    EACH(i, WIDTH / 8) {
      const float4 four = from[128 * i];
      sums[4 * i] = four.x, sums[4 * i + 1] = four.y, sums[4 * i + 2] = four.z, sums[4 * i + 3] = four.w;
    }
  }
  Band band;
  band.begin(job, THREAD_ID / 32 * 16, 0, 1, scale);
  STORE_FIRST(band, sums);
}
