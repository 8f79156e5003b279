// A few rows by a wide matrix on mma.sync, straight from global memory. The wide matrix's lines are the instruction's
// 16 rows, and the few are its 8 columns. The order of the depth is free, as long as both agree on it, so a lane takes
// a RUN of neighbouring depths of OWN lines as it finds them. Each warp has its own share of the depth.

constexpr int WARPS = THREADS / 32, OWN = TILE / 8, RUN = ALONG_DEPTH ? 8 : 4, LOADS = ALONG_DEPTH ? OWN : RUN;
STATIC_ASSERT(sizeof(wide_t) == 2 && ROWS <= 8 && OWN % 2 == 0,
              "an instruction is 16 lines by 8 rows of a 16-bit type");
STATIC_ASSERT(VECTOR == (ALONG_DEPTH ? RUN : OWN) && THIN_VECTOR == RUN, "a lane loads whole vectors");

template <class Raw> DEVICE u32 word(const Raw& raw, int i) {
  return i == 0 ? raw.b16[0].x : i == 1 ? raw.b16[0].y : i == 2 ? raw.b16[0].z : raw.b16[0].w;
}

KERNEL {
  SHARED real shares[WARPS][ROWS * TILE];
  const int warp = THREAD_ID / 32, across = THREAD_ID % 32 / 4, quarter = THREAD_ID % 4;
  BEGIN_FEW_ROWS;
  const index_t thin_at = THIN_AT(across);
  auto depth_of = [&](int round) { return ((warp * ROUNDS + round) * 4 + quarter) * RUN; };
  auto wide_at = [&](int load, index_t k) {
    return ALONG_DEPTH ? WIDE_AT(across * OWN + load, 1) + k
                       : WIDE_AT(across * OWN, OWN) + (k + load) * wide_depth_step;
  };

  real sums[OWN / 2][4] = {};
  ROLLED_FOR(index_t first = split * split_depth; first < end; first += WARPS * ROUNDS * 4 * RUN) {
    RAW_VECTOR(wide, VECTOR) lines[ROUNDS][LOADS];
    RAW_VECTOR(thin, RUN) factors[ROUNDS];
    EACH(round, ROUNDS) {
      const index_t k = first + depth_of(round);
      EACH(load, LOADS) FETCH_WIDE(wide_at(load, k), k < end, lines[round][load]);
      FETCH_OR_ZERO(thin, thin_at + k, k < end, factors[round]);
    }
    ISSUE_LOADS();
    EACH(round, ROUNDS)
      UNROLLED_FOR(int pair = 0; pair < RUN / 2; pair += 2)
        EACH(product, OWN / 2) {
          // Two neighbouring depths of one of the product's two lines.
          auto left = [&](int line, int pair) {
            const auto* own = lines[round];
            if constexpr (ALONG_DEPTH) return word(own[2 * product + line], pair);
            else
              return __byte_perm(word(own[2 * pair], product), word(own[2 * pair + 1], product),
                                 line ? 0x7632 : 0x5410);
          };
          real* c = sums[product];
          asm("mma.sync.aligned." MMA_FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
              : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
              : "r"(left(0, pair)), "r"(left(1, pair)), "r"(left(0, pair + 1)), "r"(left(1, pair + 1)),
                "r"(word(factors[round], pair)), "r"(word(factors[round], pair + 1)));
        }
  }

  EACH(line, OWN)
    EACH(i, 2)
      if (2 * quarter + i < ROWS)
        shares[warp][(2 * quarter + i) * TILE + across * OWN + line] = sums[line / 2][line % 2 * 2 + i];
  BARRIER();
  STORE_SHARES(shares, WARPS, 0, ROWS);
}
