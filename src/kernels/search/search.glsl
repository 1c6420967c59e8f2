// A binary search for one value.
// Generated: load_0 gives an entry of the sequence, load_1 the value, and finish runs the epilogue.

void main() {
  int element = GROUP * THREADS + THREAD;
  int row = DIVIDE(element, COLUMNS), column = DIVIDE_REST(element, COLUMNS);
  if (row >= ROWS) return;
  ELEMENT value = load_1(0, row, column);
  int low = 0, high = DEPTH;
  while (low < high) {
    int middle = low + ((high - low) >> 1);
    ELEMENT entry = load_0(0, row, middle);
    if (op_less(value, entry) || (!RIGHT && op_equal(value, entry))) high = middle;
    else low = middle + 1;
  }
  finish(0, row, column, uvec2[1](to_int64(low)));
}
