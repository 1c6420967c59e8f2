// Running reductions of TILE_ROWS rows. In each step a thread scans TILE_DEPTH neighbouring vectors
// by itself, and the TILE_COLUMNS threads of a row then scan their totals together.
// Generated: load_0 gives the lanes of one vector, and finish runs the epilogue on them.

const int STEP = TILE_COLUMNS * TILE_DEPTH;
// What is carried has two parts, so that a long sum does not round small terms to a large total at
// every step: that of the current run of steps, and that of the runs before.
const int RUN = 256 * STEP;

shared ELEMENT running[THREADS];

void main() {
  // Neighbouring threads take neighbouring memory, so those of one row are ROW_UNITS apart.
  int thread = THREAD, part = DIVIDE_REST(DIVIDE(thread, ROW_UNITS), TILE_COLUMNS);
  int row = GROUP * TILE_ROWS + (ROW_UNITS > 1 ? DIVIDE_REST(thread, ROW_UNITS) : DIVIDE(thread, TILE_COLUMNS));
  int vectors = DIVIDE(COLUMNS, LANES), end = row < ROWS ? vectors : 0;
  ELEMENT earlier = IDENTITY, carried = IDENTITY;
  for (int first = 0; first < vectors; first += STEP) {
    int column = first + part * TILE_DEPTH;
    ELEMENT values[TILE_DEPTH][LANES];
    [[unroll]] for (int i = 0; i < TILE_DEPTH; ++i) {
      [[unroll]] for (int lane = 0; lane < LANES; ++lane) values[i][lane] = IDENTITY;
      if (column + i < end) load_0(0, row, column + i, values[i]);
    }
    ELEMENT total = IDENTITY;
    [[unroll]] for (int i = 0; i < TILE_DEPTH; ++i) {
      [[unroll]] for (int lane = 0; lane < LANES; ++lane) values[i][lane] = total = COMBINE(total, values[i][lane]);
    }
    running[thread] = total;
    barrier();
    for (int distance = 1; distance < TILE_COLUMNS; distance *= 2) {
      if (part >= distance) total = COMBINE(running[max(thread - distance * ROW_UNITS, 0)], total);
      barrier();
      running[thread] = total;
      barrier();
    }
    ELEMENT before = carried;
    if (part > 0) before = COMBINE(before, running[max(thread - ROW_UNITS, 0)]);
    [[unroll]] for (int i = 0; i < TILE_DEPTH; ++i) {
      [[unroll]] for (int lane = 0; lane < LANES; ++lane) {
        values[i][lane] = COMBINE(before, values[i][lane]);
        if (first >= RUN) values[i][lane] = COMBINE(earlier, values[i][lane]);
      }
      if (column + i < end) finish(0, row, column + i, values[i]);
    }
    carried = COMBINE(carried, running[thread + (TILE_COLUMNS - 1 - part) * ROW_UNITS]);
    if (DIVIDE_REST(first + STEP, RUN) == 0) earlier = COMBINE(earlier, carried), carried = IDENTITY;
    barrier();
  }
}
