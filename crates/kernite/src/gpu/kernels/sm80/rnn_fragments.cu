// Lays a recurrent matrix out as rnn_share.h holds it: [direction, member, fragment, half, tile, thread], in pieces of
// 16 bytes, with zeros past its edges. A unit's gates are neighbours there, among the rows and along the depth.

KERNEL {
  constexpr int HALVES = sizeof(from_t) / 2, PAIR = 2 / HALVES;
  index_t direction = BLOCK_ID;
  const index_t tile = take_digit(&direction, tiles), half = direction % HALVES;
  direction /= HALVES;
  const index_t fragment = THREAD_ID / 32 * span.value + take_digit(&direction, span);
  const index_t member = take_digit(&direction, members);
  RAW_VECTOR(to, 4 * PAIR) piece;
  EACH(i, 4 * PAIR) {
    index_t own = 16 * tile + i / PAIR % 2 * 8 + THREAD_ID % 32 / 4;
    index_t sender = 16 * fragment + THREAD_ID % 4 * 4 + 2 * half + i / PAIR / 2 * PAIR + i % PAIR;
    const index_t gate = take_digit(&own, gates), value = take_digit(&sender, values), unit = member * own_units + own;
    const index_t at = (value * width + sender) * depth_step + (gate * units + unit) * unit_step;
    piece.lane[i] = own < own_units && unit < units && sender < width ? from[direction * from_direction + at] : 0;
  }
  if (HALVES == 2)
    EACH(i, 4) asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(((u32*)piece.b16)[i]));
  STORE_RAW(to, GLOBAL_ID * 4 * PAIR, piece);
}
