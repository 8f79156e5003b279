// What attention's consumers share. Each has 64 of a job's rows.

// Starts the products of a warpgroup's rows of one tile with all rows of another.
template <class Own, class Other> DEVICE void multiply_rows(f32* products, u32 own, int warpgroup, u32 other) {
  const u64 left = operand<Own::ROW>(own + warpgroup * 64 * Own::ROW), right = operand<Other::ROW>(other);
  EACH(slice, Own::SLICES)
    wgmma<OTHER>(products, moved(left, Own::at(0, 16 * slice)), moved(right, Other::at(0, 16 * slice)), slice > 0);
  commit_products();
}

// The same for rows that are in registers.
template <class Other> DEVICE void multiply_rows(f32* products, const u32* own, u32 other) {
  const u64 right = operand<Other::ROW>(other);
  EACH(slice, Other::SLICES) wgmma<OTHER>(products, own + 4 * slice, moved(right, Other::at(0, 16 * slice)), slice > 0);
  commit_products();
}

// A tile whose rows are the depth of a product.
template <class T> DEVICE u64 transposed(u32 tile) { return operand<T::ROW>(tile, 8 * T::ROW, T::PANEL_BYTES); }

// Starts adding a tile's rows, by their weights, to the sums.
template <class Other> DEVICE void add_rows(f32* sums, const u32* weights, u32 other) {
  const u64 right = transposed<Other>(other);
  EACH(square, OTHER / 16)
    wgmma<Other::COLUMNS, false, true>(sums, weights + 4 * square, moved(right, 16 * square * Other::ROW));
  commit_products();
}

// The reverse of `load_matrices`.
DEVICE void store_matrices(u32 row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <int COUNT> DEVICE void pin(u32* words) {
  EACH(i, COUNT) asm volatile("" : "+r"(words[i])::"memory");
}

// If consumers TAKE_TURNS at the tensor cores, one's exponentials are sure to fall within another's products.
DEVICE void begin_turn(int warpgroup) {
  if (TAKE_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}
DEVICE void end_turn(int warpgroup) {
  if (TAKE_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1 < CONSUMERS ? 2 + warpgroup : 1) : "memory");
}
DEVICE void give_first_turn(int warpgroup) {
  if (warpgroup == CONSUMERS - 1) end_turn(warpgroup);
}
// No arrival may be left over.
DEVICE void take_last_turn(int warpgroup) {
  if (warpgroup == 0) begin_turn(warpgroup);
}

// Turns a visit's finished products into masked scores, and gives the factor that they still lack.
#define MAKE_SCORES(band, scores, visit) \
  [&] { \
    pin<OTHER / 2>(scores); \
    if (STAGES_BIAS) biases.await(); \
    ADD_BIAS(band, scores, visit, biases.buffer()); \
    if (STAGES_BIAS) biases.release_after_loads(); \
    return band.mask(scores, job.e, visit.other, scale); \
  }()
