// A running reduction of one row, a workgroup's width at a time.
// Generated: load_0 gives one element, and finish runs the epilogue on one.

// What is carried has two parts, so that a long sum does not round small terms to a large total at
// every step: that of the current run of steps, and that of the runs before.
const int RUN = 256 * THREADS;

shared ELEMENT running[THREADS];

void main() {
  int thread = THREAD;
  ELEMENT earlier = IDENTITY, carried = IDENTITY;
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
    value = COMBINE(carried, value);
    if (first >= RUN) value = COMBINE(earlier, value);
    if (column < COLUMNS) finish(0, GROUP, column, ELEMENT[1](value));
    carried = COMBINE(carried, running[THREADS - 1]);
    if (DIVIDE_REST(first + THREADS, RUN) == 0) earlier = COMBINE(earlier, carried), carried = IDENTITY;
    barrier();
  }
}
