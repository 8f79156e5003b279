// A warp's sums as tensor cores leave them. Of 16 rows, a lane holds rows lane / 4 and lane / 4 + 8; of each
// 8 columns, the pair from 2 * (lane % 4). So sums[4 * j + 2 * half + i] is at that half's row and column 8 * j + i.

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE u32 pack_pair(real low, real high) {
  u32 pair;
  if (OUT_IS_BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"((f32)high), "f"((f32)low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"((f32)high), "f"((f32)low));
  return pair;
}

// Of two lanes `distance` apart, the lower ends with both `first` values and the upper with both `second` values.
template <class Word> DEVICE void exchange(Word& first, Word& second, int distance) {
  const bool is_upper = THREAD_ID & distance;
  const Word received = __shfl_xor_sync(~0u, is_upper ? first : second, distance);
  first = is_upper ? received : first;
  second = is_upper ? second : received;
}

// The column of a lane's value number `i` in one row.
DEVICE index_t column_at(index_t first, int i) { return first + i / 2 * 8 + THREAD_ID % 4 * 2 + i % 2; }
