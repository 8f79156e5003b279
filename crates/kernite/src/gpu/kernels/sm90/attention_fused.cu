// All of attention's gradients on wgmma, in five products. A job owns keys, and each visit also gives its share of dq.
//
// The two consumers pass the gradients of the scores through shared memory, and each makes a piece of that share: 64
// queries by PIECE_COLUMNS. A warp of the producer adds each one's pieces to `dq_sums`, in f32 and in the order of the
// keys, so that a run repeats. For that each piece of the sums has a mark: one more than the last tile that was added.
//
// Blocks draw jobs from a counter, and a job waits only for earlier ones. So the earliest that is unfinished can always
// go on, however few blocks are resident.

STATIC_ASSERT(CONSUMERS == 2 && (OTHER == 64 || OTHER == 128), "two pieces cover a visit's queries");
typedef Tile<OWN, OTHER> Gradients;
constexpr int PIECE_SUMS = PIECE_COLUMNS / 2, PIECE_BYTES = 64 * PIECE_COLUMNS * 4;
constexpr int PIECES_AT = 2 * Gradients::BYTES, FEEDS_AT = PIECES_AT + 2 * PIECE_BYTES;

// A warp has stored its part of a buffer, for products or TMA to read.
template <int SIZE> DEVICE void publish_warp(const Ring<SIZE>& ring) {
  show_to_products(), __syncwarp();
  if (THREAD_ID % 32 == 0) arrive(ring.full());
}

// Without these orders, an addition was seen to overtake the store that it should follow.
DEVICE void await_mark(const i32* mark, int value) {
  int seen;
  do asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(mark) : "memory");
  while (seen != value);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

DEVICE void set_mark(i32* mark, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(mark), "r"(value) : "memory");
}

// Starts storing a piece from shared memory, or adding it, and waits until it has been read.
DEVICE void send_piece(f32* to, u32 from, bool adds) {
  if (adds)
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "n"(PIECE_BYTES)
                 : "memory");
  else
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "n"(PIECE_BYTES)
                 : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void await_pieces_sent() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// The numbers of a block's jobs, which one warp draws for all.
struct Tickets : Feed<2, 0> {
  volatile int* numbers;

  DEVICE int draw(i32* counter) {
    int number;
    if (THREAD_ID % 32 == 0) {
      await_phase(full() + 8, parity ^ 1);
      numbers[stage] = number = atomicAdd(counter, 1), arrive(full());
    }
    advance();
    return __shfl_sync(~0u, number, 0);
  }

  DEVICE int take() {
    await();
    const int number = __shfl_sync(~0u, THREAD_ID % 32 == 0 ? numbers[stage] : 0, 0);
    release();
    return number;
  }
};

struct Ticket {
  index_t example, key_head;
  int tile;
};

// Jobs go through a group of heads tile by tile, so that each starts well after the one whose sums it adds to. The last
// group may reach past the last example.
DEVICE Ticket ticket_numbered(index_t number, Divisor group_heads, Divisor tiles, Divisor key_heads) {
  const index_t member = take_digit(&number, group_heads);
  const int tile = take_digit(&number, tiles);
  index_t example = number * group_heads.value + member;
  const index_t key_head = take_digit(&example, key_heads);
  return {example, key_head, tile};
}

#define EACH_TICKET(job, next_number) \
  ROLLED_FOR(index_t number; (number = next_number) < all_jobs;) \
    if (const Ticket ticket = ticket_numbered(number, group_heads, places, own_heads); ticket.example < batch) \
      if (const Job job = job_of(EXAMPLE(ticket.example), ticket.key_head, key_sharing.value, ticket.tile); true)

KERNEL {
  extern __shared__ ALIGNED(1024) char shared[];
  const u32 start = shared_address(shared), buffers = start + FEEDS_AT, barriers = buffers + FREE_BARRIERS_AT;
  Tickets tickets = {{{barriers}}, (int*)(shared + FEEDS_AT + FREE_BARRIERS_AT + 128)};
  Ring<2> written = {barriers + 32};
  const Ring<2> both_pieces = {barriers + 64};
  tickets.create(4 * CONSUMERS + 2), written.create(1, 4 * CONSUMERS), both_pieces.create(1, 4);
  BEGIN_FEEDS(buffers);
  const int warpgroup = own_warpgroup(), warp = __shfl_sync(~0u, THREAD_ID / 32, 0);
  const int side = warpgroup == CONSUMERS ? warp % 2 : warpgroup;
  Ring<1> piece = {both_pieces.barriers + 16 * side};

  if (warpgroup == CONSUMERS) {
    become_producer();
    if (warp % 4 == 2) {
      EACH_TICKET(job, tickets.draw(counter)) {
        bool has_keys = false;
        EACH_VISIT(visit, job) {
          FILL_FIRST(visit), FILL_SECOND(visit);
          // Their buffer is the last to come free.
          if (!has_keys) FILL_OWN(), has_keys = true;
          FILL_BIAS(visit);
        }
      }
    } else if (warp % 4 < 2) {
      EACH_TICKET(job, tickets.take()) {
        const int tile = job.own / OWN, begun = tile > 0 ? job_of(job.e, 0, 1, tile - 1).end : 0;
        if (THREAD_ID % 32 == 0)
          EACH_VISIT(visit, job) {
            const index_t at = SUMMARY_AT(job.e, visit.head, visit.other) / OTHER * 2 + side;
            if (visit.other < begun) await_mark(marks + at, tile);
            piece.await();
            send_piece(dq_sums + (i64)at * (PIECE_BYTES / 4), start + PIECES_AT + side * PIECE_BYTES,
                       visit.other < begun);
            arrive(piece.full() + 8), piece.advance();
            await_pieces_sent(), set_mark(marks + at, tile + 1);
          }
        __syncwarp();
      }
    }
  } else {
    become_consumer();
    give_first_turn(warpgroup);
    EACH_TICKET(job, tickets.take()) {
      Band band;
      band.begin(job, 16 * warp, 0, 1, scale);
      // Here dq depends on the rows past the example's end, so they are masked.
      if (job.own + 16 * warp + 16 > job.e.keys.count) band.whole.end = 0;
      Draws draws = DRAWS(job.e, job.head);
      f32 dk_sums[WIDTH / 2], dv_sums[VALUE_WIDTH / 2];
      clear<WIDTH / 2>(dk_sums), clear<VALUE_WIDTH / 2>(dv_sums);
      if (!job.is_empty()) own.await();
      EACH_VISIT(visit, job) {
        const f32* summary = (const f32*)(shared + FEEDS_AT + SUMMARY_OFFSET);
        if (key_sharing.value > 1) draws = DRAWS(job.e, visit.head);
        f32 scores[OTHER / 2], gradients[OTHER / 2];
        first.await(), second.await(), begin_turn(warpgroup), begin_products();
        multiply_rows<OwnFirst, First>(scores, own.buffer(), warpgroup, first.buffer());
        multiply_rows<OwnSecond, Second>(gradients, own.buffer() + OwnFirst::BYTES, warpgroup, second.buffer());
        end_turn(warpgroup), await_products<1>();
        band.reweigh(scores, MAKE_SCORES(band, scores, visit), summary), pin<OTHER / 2>(scores);
        second.hold_back(), await_products<0>(), pin<OTHER / 2>(gradients);
        band.differentiate(scores, gradients, draws, visit.other, summary);

        // A warp that writes a buffer has seen all write the other, which they did after they had read this one.
        u32 dk_weights[OTHER / 4], dv_weights[OTHER / 4];
        const u32 tile = start + written.stage * Gradients::BYTES;
        pack_weights(dk_weights, gradients), pack_weights(dv_weights, scores);
        pin<OTHER / 4>(dk_weights), pin<OTHER / 4>(dv_weights);
        EACH(square, OTHER / 16)
          store_matrices(tile + Gradients::square_down(16 * warp, 0, 16 * square), dk_weights + 4 * square);
        publish_warp(written);
        begin_products(), add_rows<Second>(dv_sums, dv_weights, second.buffer());

        f32 share[PIECE_SUMS];
        const u64 left = transposed<Gradients>(tile + (OTHER == 128 ? side * Gradients::PANEL_BYTES : 0));
        const u64 right = transposed<OwnFirst>(own.buffer() + (OTHER == 128 ? 0 : side * OwnFirst::PANEL_BYTES));
        written.await(), written.advance(), begin_products();
        EACH(square, OWN / 16)
          wgmma<PIECE_COLUMNS, true, true>(share, moved(left, 16 * square * Gradients::ROW),
                                           moved(right, 16 * square * OwnFirst::ROW), square > 0);
        commit_products();
        add_rows<First>(dk_sums, dk_weights, first.buffer());
        await_phase(piece.full() + 8, piece.parity ^ 1);
        await_products<1>(), pin<PIECE_SUMS>(share), pin<VALUE_WIDTH / 2>(dv_sums), second.release();
        if (!job.has(job.after(visit))) own.release();

        float4* to = (float4*)(shared + PIECES_AT + side * PIECE_BYTES) + THREAD_ID % 128;
        EACH(i, PIECE_SUMS / 4) to[128 * i] = {share[4 * i], share[4 * i + 1], share[4 * i + 2], share[4 * i + 3]};
        publish_warp(piece), piece.advance();
        await_products<0>(), pin<WIDTH / 2>(dk_sums), first.release();
      }
      STORE_FIRST(band, dk_sums);
      STORE_SECOND(band, dv_sums);
    }
    take_last_turn(warpgroup);
  }
}
