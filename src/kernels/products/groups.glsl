// Where each run of rows has a matrix of its own, a tile lies within one run. Its `batch` is then
// the run, which only the second operand depends on.
//
// Generated: load_end gives where a run ends. Whatever that says, no row is outside the result.

int end_row;
#define END_ROW end_row
#define HAS_WHOLE_ROW_TILES false
// Each run has one more than its whole tiles, so it is known where they start with no sum.
#define ROW_TILES (DIVIDE(ROWS, TILE_ROWS) + RUNS)

int start_of(int run) { return run == 0 ? 0 : run == RUNS ? ROWS : clamp(load_end(run - 1, 0, 0), 0, ROWS); }

// The last run that starts by `place`, in rows or in tiles.
int run_at(int place, bool in_tiles) {
  int low = 0, high = RUNS - 1;
  while (low < high) {
    int middle = (low + high + 1) >> 1, start = start_of(middle);
    if ((in_tiles ? DIVIDE(start, TILE_ROWS) + middle : start) <= place) low = middle;
    else high = middle - 1;
  }
  return low;
}

// Moves a tile from its place in the grid to its run. False for one that no run needs.
bool find_rows(inout int batch, inout int first_row) {
  int tile = DIVIDE(first_row, TILE_ROWS);
  batch = run_at(tile, true);
  int start = start_of(batch);
  end_row = start_of(batch + 1);
  first_row = start + (tile - DIVIDE(start, TILE_ROWS) - batch) * TILE_ROWS;
  return first_row < end_row;
}
