// The frame of a kernel that folds the reduced axes of a tensor into one `State` for each kept point.
//
// A block's threads stand `acrosses` over the kept points and `alongs` over the reduced ones. A launch does any of
// three steps: it GATHERS states from the elements, FINISHES them, and APPLIES them to the elements again. When the
// reduced axes are split among blocks, each step is a launch. States always combine in the same order.
//
// The kernel defines `State`, `State nothing()` and `State combine(State, State)`.

// A vector lies along the kept axes, with a state for each lane, or along the reduced axes, with one for all.
#define STATE_OF(l) ((l) % STATES)

// OpenCL takes this only in a kernel's outermost scope.
#define MEETING SHARED State meeting[STATES][THREADS]
#define BEGIN_FOLD \
  MEETING; \
  BEGIN_GROUP

// An applying launch goes through memory backwards, since what was read last is still in the cache.
#define BEGIN_GROUP \
  index_t split = GATHERS ? BLOCK_ID : BLOCKS - 1 - BLOCK_ID, outer_thread = THREAD_ID; \
  const index_t group = take_digit(&split, groups), inner_thread = take_digit(&outer_thread, inner_threads); \
  const index_t across = kept_is_inner ? inner_thread : outer_thread; \
  const index_t along = kept_is_inner ? outer_thread : inner_thread; \
  const bool is_live = across < acrosses && along < alongs && group * acrosses + across < kept_count; \
  const index_t kept = is_live ? group * acrosses + across : 0, end = is_live ? reduced_count : 0; \
  const index_t start = split * alongs * BATCH + along, pace = alongs, stride = splits * alongs * BATCH; \
  const bool is_leader = is_live && along == 0; \
  LOCATE_kept(kept); \
  State states[STATES]; \
  EACH(s, STATES) states[s] = nothing()

#define EACH_BATCH for (index_t first = start, turn = 0; first < end; first += stride, ++turn)
#define EACH_BATCH_BACKWARDS \
  for (index_t turn = rounds - 1, first = start + turn * stride; first >= 0; first -= stride, --turn) \
    if (first < end)

// Past the end, a thread loads its batch's first vector again, so that no load waits on a branch.
#define EXISTS(u) (first + (u) * pace < end)
#define LOCATE_ITEM(u) LOCATE_reduced(EXISTS(u) ? first + (u) * pace : first)
#define AT(p) (p##_kept + p##_reduced)

// sm80/resident_fold.h has a block take many groups, and keep what it gathers.
#define EACH_GROUP MEETING;
#define KEEP(p, which, u, raw)
#define LOAD_AGAIN(p, which, u, raw) LOAD_RAW(p, AT(p), raw)

// Leaves the block's result in every thread.
#define COMBINE_IN_BLOCK \
  const int spacing = kept_is_inner ? acrosses : 1; \
  EACH(s, STATES) meeting[s][THREAD_ID] = states[s]; \
  BARRIER(); \
  for (int reach = first_reach; reach > 0; reach /= 2) { \
    if (is_live && along < reach && along + reach < alongs) \
      EACH(s, STATES) meeting[s][THREAD_ID] = states[s] = combine(states[s], meeting[s][THREAD_ID + reach * spacing]); \
    BARRIER(); \
  } \
  if (APPLIES) \
    EACH(s, STATES) states[s] = meeting[s][THREAD_ID - along * spacing]

// Turns what each thread gathered into the totals, or hands it to the next launch.
#if GATHERS && FINISHES
#define EXCHANGE_STATES COMBINE_IN_BLOCK
#elif GATHERS
#define EXCHANGE_STATES \
  COMBINE_IN_BLOCK; \
  if (is_leader) \
    EACH(s, STATES) ((GLOBAL State*)partials)[(split * kept_count + kept) * STATES + s] = states[s]
#elif FINISHES
#define EXCHANGE_STATES \
  EACH_BATCH { \
    State parts[BATCH]; \
    EACH(u, BATCH) parts[u] = ((GLOBAL State*)partials)[(EXISTS(u) ? first + u * alongs : first) * kept_count + kept]; \
    EACH(u, BATCH) \
      if (EXISTS(u)) states[0] = combine(states[0], parts[u]); \
  } \
  COMBINE_IN_BLOCK; \
  if (is_leader) ((GLOBAL State*)totals)[kept] = states[0]
#elif HAS_STATES
#define EXCHANGE_STATES \
  EACH(s, STATES) states[s] = ((GLOBAL State*)totals)[kept * STATES + s]
#else
#define EXCHANGE_STATES
#endif
