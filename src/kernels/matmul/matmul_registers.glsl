// One tile of A B with no shared memory, for GPUs where that is no faster than the cache. Each
// thread reads its own operands and keeps a block of sums in registers.

const int THREAD_ROWS = TILE_ROWS / ROW_UNITS;
const int THREAD_COLUMNS = TILE_COLUMNS / COLUMN_UNITS;

void main() {
  int across = DIVIDE(COLUMNS + TILE_COLUMNS - 1, TILE_COLUMNS), down = ROW_TILES;
  int batch = DIVIDE(GROUP, across * down);
  int first_row = DIVIDE_REST(DIVIDE(GROUP, across), down) * TILE_ROWS;
#if GROUPED
  if (!find_rows(batch, first_row)) return;
#endif
  int row = first_row + DIVIDE(THREAD, COLUMN_UNITS) * THREAD_ROWS;
  int column = DIVIDE_REST(GROUP, across) * TILE_COLUMNS + DIVIDE_REST(THREAD, COLUMN_UNITS) * THREAD_COLUMNS;
  if (row >= END_ROW || column >= COLUMNS) return;

  Sum sums[THREAD_ROWS][THREAD_COLUMNS];
  [[unroll]] for (int i = 0; i < THREAD_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < THREAD_COLUMNS; ++j) sums[i][j] = Sum(0);
  }
  [[dont_unroll]] for (int vector = 0; vector * OPERAND_LANES < DEPTH; ++vector) {
    Four a[THREAD_ROWS];
    [[unroll]] for (int i = 0; i < THREAD_ROWS; ++i) {
      a[i] = AS_FOUR(load_0(batch, min(row + i, END_ROW - 1), vector));
    }
    [[unroll]] for (int j = 0; j < THREAD_COLUMNS; ++j) {
      Four b = AS_FOUR(load_1(batch, min(column + j, COLUMNS - 1), vector));
      [[unroll]] for (int i = 0; i < THREAD_ROWS; ++i) {
        sums[i][j] = add_products(a[i], b, sums[i][j]);
      }
    }
  }
  [[unroll]] for (int i = 0; i < THREAD_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < THREAD_COLUMNS; j += LANES) {
      Sum results[LANES];
      [[unroll]] for (int lane = 0; lane < LANES; ++lane) results[lane] = sums[i][j + lane];
      if (row + i < END_ROW && column + j < COLUMNS) finish(batch, row + i, DIVIDE(column + j, LANES), results);
    }
  }
}
