// Storing a warp's sums through shared memory and TMA, which goes on writing while the warp multiplies again. A warp
// has BULK_BUFFERS buffers, each of 16 rows of BULK_ROW bytes.

constexpr int BULK_COLUMNS = BULK_ROW / sizeof(out_t), BULK_BYTES = 16 * BULK_ROW;
constexpr int BULK_BLOCK_BYTES = 4 * CONSUMERS * BULK_BUFFERS * BULK_BYTES;

struct BulkStore {
  u32 buffers, turn = 0;

  DEVICE BulkStore(u32 block_buffers) : buffers(block_buffers + THREAD_ID / 32 * BULK_BUFFERS * BULK_BYTES) {}

  // Where the 16 bytes numbered `piece` of a row lie, under the swizzle.
  static DEVICE u32 at(u32 row, u32 piece) {
    return row * BULK_ROW + 16 * (piece ^ row * BULK_ROW / 128 % (BULK_ROW / 16));
  }

  // `row` is the first of the warpgroup's 64.
  DEVICE void store(const TensorMap& map, real alpha, const real* sums, int column, int row, int group, int split) {
    const u32 lane = THREAD_ID % 32;
    UNROLLED_FOR(int first = 0; first < TILE_N; first += BULK_COLUMNS) {
      const u32 buffer = buffers + turn++ % BULK_BUFFERS * BULK_BYTES;
      if (lane == 0) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(BULK_BUFFERS - 1) : "memory");
      __syncwarp();
      // With a constant count this loop is unrolled before the outer one, which nearly halves the time to compile.
      EACH(j, BULK_COLUMNS / 16) {
        if (first + 16 * j >= TILE_N) continue;
        real values[8];
        EACH(i, 8) values[i] = alpha * sums[first / 2 + 8 * j + i];
        if constexpr (sizeof(out_t) == 2) {
          asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                           buffer + at(lane % 16, 2 * j + lane / 16)),
                       "r"(pack_pair(values[0], values[1])), "r"(pack_pair(values[2], values[3])),
                       "r"(pack_pair(values[4], values[5])), "r"(pack_pair(values[6], values[7]))
                       : "memory");
        } else {
          EACH(i, 4) {
            const u32 to = buffer + at(lane / 4 + i % 2 * 8, 4 * j + i / 2 * 2 + lane % 4 / 2) + lane % 2 * 8;
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(values[2 * i]), "f"(values[2 * i + 1])
                         : "memory");
          }
        }
      }
      show_to_products();
      __syncwarp();
      if (lane == 0)
        asm volatile(
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
            "cp.async.bulk.commit_group;" ::"l"(&map),
            "r"(buffer), "r"(column + first), "r"(row + THREAD_ID % 128 / 32 * 16), "r"(group), "r"(split)
            : "memory");
    }
  }

  // Shared memory must outlast the copies.
  DEVICE void finish() const {
    if (THREAD_ID % 32 == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
};
