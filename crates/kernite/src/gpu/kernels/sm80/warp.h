// A warp's instructions for matrices in shared memory, and the copies that bring them there.

// Four matrices of 8 x 8. Each lane gives the address of one of their rows.
template <bool TRANSPOSES> DEVICE void load_matrices(u32* words, u32 row) {
  if (TRANSPOSES)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
}

// The tensor core cuts f32 to TF32. Half a step more, on average, removes the bias at a third of a rounding's cost.
DEVICE void unbias_tf32(u32* words) {
  EACH(i, 4) words[i] = bits_of_float(float_from_bits(words[i]) * 1.000345f);
}

DEVICE u32 rounded_to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(float_from_bits(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(float_from_bits(bits)));
#endif
  return bits;
}

// Starts filling 16 bytes of shared memory with `bytes` of global memory, and then zeros.
DEVICE void start_copy(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

#ifdef MMA_FORM
// Adds a product in f32, of four registers by two.
DEVICE void multiply_add(f32* c, const u32* a, const u32* b) {
  asm("mma.sync.aligned." MMA_FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
