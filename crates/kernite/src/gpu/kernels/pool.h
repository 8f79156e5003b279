// What the pooling kernels share. A guide names the winner of each window by its mark.

// Whether `value` takes the place of an earlier `best`.
DEVICE bool beats(real value, real best) { return !(value <= best) && (KEEPS_NAN ? best == best : value == value); }

// The one that wins, when it does not matter which of two equals that is.
DEVICE real winner(real best, real value) {
#if KEEPS_NAN && __CUDA_ARCH__ >= 800 && !REAL_IS_F64
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(value));
  return best;
#else
  return beats(value, best) ? value : best;
#endif
}

// The row-major position in the image, or one byte that tells apart the pixels of a window up to 16 by 16.
#if SHORT_MARKS
#define MARK(slice, row, column) ((int)((row) & 15) * 16 + (int)((column) & 15))
#else
#define MARK(slice, row, column) (((slice) * size_h + (row)) * size_w + (column))
#endif

// How many positions of window `o` an average divides by, along one axis.
DEVICE index_t counted(index_t o, index_t window, index_t stride, index_t pad, index_t size, index_t margin) {
  const index_t first = o * stride - pad;
  return MIN(first + window, size + margin) - MAX(first, -margin);
}

#define COUNTED(axis, o) \
  ((real)counted(o, window_##axis, stride_##axis, pad_##axis, size_##axis, counts_padding * pad_##axis))
