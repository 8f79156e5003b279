// Lists the points of a grid by their first pixel, so that the image's gradient is a gather in a fixed order.
//
// One launch links each list from `heads` through `links`, in whatever order its threads come. A second SORTS it, from
// `firsts` through `successors`. An example's points are numbered from 1, and 0 ends a list.

#if IS_CUDA
#define atomic_xchg atomicExch
#endif

KERNEL {
  index_t n = GLOBAL_ID;
  if (n >= batch * point_count) return;
  const index_t cell_w = take_digit(&n, columns), cell_h = take_digit(&n, rows);
  LOCATE_POINT;
  if (row.first < -1 || column.first < -1) return;
  const index_t list = LIST(row.first, column.first), before = n * point_count - 1;
  const i32 own = (i32)(GLOBAL_ID - before);
#if SORTS
  i32 least = own, successor = 0;
  for (i32 other = heads[list]; other != 0; other = links[before + other]) {
    least = MIN(least, other);
    if (other > own && (successor == 0 || other < successor)) successor = other;
  }
  if (least == own) firsts[list] = own;
  successors[before + own] = successor;
  pasts[2 * (before + own)] = row.past;
  pasts[2 * (before + own) + 1] = column.past;
#else
  links[before + own] = atomic_xchg(heads + list, own);
#endif
}
