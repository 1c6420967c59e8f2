// A running reduction of one row, a workgroup's width at a time.
// Generated: load_0 gives one element, and finish runs the epilogue on one.

shared ELEMENT running[THREADS];

void main() {
  int thread = THREAD;
  ELEMENT carried = IDENTITY;
  for (int first = 0; first < COLUMNS; first += THREADS) {
    int column = first + thread;
    ELEMENT value = column < COLUMNS ? load_0(0, GROUP, column) : IDENTITY;
    running[thread] = value;
    barrier();
    for (int distance = 1; distance < THREADS; distance *= 2) {
      if (thread >= distance) value = COMBINE(running[max(thread - distance, 0)], value);
      barrier();
      running[thread] = value;
      barrier();
    }
    if (column < COLUMNS) finish(0, GROUP, column, ELEMENT[1](COMBINE(carried, value)));
    carried = COMBINE(carried, running[THREADS - 1]);
    barrier();
  }
}
