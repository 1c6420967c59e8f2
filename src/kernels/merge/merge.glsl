// A key's place in its span is the number of keys that come before it, which a binary search finds
// in each sorted run. No thread waits for another, and neighbours take nearly the same path.
// Generated: load_0 gives a key, and finish stores a position.

void main() {
  int element = GROUP * THREADS + THREAD;
  int row = DIVIDE(element, DEPTH), own = DIVIDE_REST(element, DEPTH);
  if (row >= ROWS) return;
  ELEMENT key = load_0(0, row, own);
  int span = DIVIDE(own, SPAN), start = span * SPAN, end = start + min(SPAN, DEPTH - start);
  int place = 0;
  while (start < end && place < KEPT) {
    int stop = start + min(SORTED_RUN, end - start);
    bool is_own = start <= own && own < stop;
    int low = is_own ? own : start, high = is_own ? own : stop;
    while (low < high) {
      int middle = low + ((high - low) >> 1);
      if (comes_before(load_0(0, row, middle), middle, key, own)) low = middle + 1;
      else high = middle;
    }
    place += low - start;
    start = stop;
  }
  if (place < KEPT) finish(0, row, span * KEPT + place, uvec2[1](to_int64(own)));
}
