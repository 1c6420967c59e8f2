// No query of the tile that starts at `first_row` sees a key from this one on.
int keys_to_visit(int batch, int first_row) {
  int end = CAUSAL ? min(KEYS, first_row + TILE_ROWS) : KEYS;
#if HAS_REACH
  int reach = 0;
  for (int row = first_row; row < min(first_row + TILE_ROWS, ROWS); ++row) reach = max(reach, load_reach(batch, row, 0));
  end = min(end, reach);
#endif
  return end;
}
