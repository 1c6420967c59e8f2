// After its product, a workgroup runs the rows of a Rows kernel that read the tile's columns. Those are
// SEQUEL_OWN of every SEQUEL_ACROSS.
//
// Generated: sequel_turn runs SEQUEL_TURN of them.

shared uvec4 kept[KEPT_VECTORS];

void sequel_turn(int first_column, int first);

// One past the last, for a thread that has none.
int sequel_row(int first_column, int own) {
  int column = DIVIDE(first_column, SEQUEL_LANES) + DIVIDE_REST(own, SEQUEL_OWN);
  return column < SEQUEL_ACROSS ? DIVIDE(own, SEQUEL_OWN) * SEQUEL_ACROSS + column : SEQUEL_ROWS;
}

void run_sequel(int first_column) {
  barrier();
  [[dont_unroll]] for (int first = 0; first < SEQUEL_ROWS / SEQUEL_ACROSS * SEQUEL_OWN; first += SEQUEL_TURN) sequel_turn(first_column, first);
}
