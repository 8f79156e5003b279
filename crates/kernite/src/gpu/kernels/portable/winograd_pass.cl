// One of the passes around the product of non-fused Winograd. A thread takes one channel of one tile.

KERNEL {
  if (GLOBAL_ID >= point_size) return;
  index_t group = GLOBAL_ID;
  index_t channel = take_digit(&group, inner_channels);
  LOCATE_TILE(first_tile + take_digit(&group, tile_count));
  channel += take_digit(&group, outer_channels);
#if ANALYSES
  ANALYSE(FORTH, in, group, channel, true, top - pad_h, left - pad_w, points);
  EACH(i, FORTH_TO_H)
    EACH(j, FORTH_TO_W) domain[(i * FORTH_TO_W + j) * point_size + GLOBAL_ID] = points[i][j];
#else
  if (image >= out_images) return;
  real points[BACK_FROM_H][BACK_FROM_W];
  EACH(i, BACK_FROM_H)
    EACH(j, BACK_FROM_W) points[i][j] = domain[(i * BACK_FROM_W + j) * point_size + GLOBAL_ID];
  SYNTHESISE(points, group, image, channel, top, left);
#endif
}
