// A bitonic sort of a few spans in shared memory, with WIDTH slots for each. Every exchange puts
// the lesser first, so the empty slots at the end of a span never have to move.
// Generated: load_0 gives a key, and finish stores a position.

const int SLOTS = SPANS_AT_ONCE * WIDTH;
const int EMPTY = -1;

shared ELEMENT keys[SLOTS];
shared int positions[SLOTS];

void main() {
  for (int slot = THREAD; slot < SLOTS; slot += THREADS) {
    int span = GROUP * SPANS_AT_ONCE + DIVIDE(slot, WIDTH), place = DIVIDE_REST(slot, WIDTH);
    int row = DIVIDE(span, SPANS_IN_ROW), first = DIVIDE_REST(span, SPANS_IN_ROW) * SPAN;
    bool is_filled = row < ROWS && place < min(SPAN, DEPTH - first);
    positions[slot] = is_filled ? first + place : EMPTY;
    if (is_filled) keys[slot] = load_0(0, row, first + place);
  }
  for (int run = 1; run < min(SPAN, DEPTH); run *= 2) {
    for (int distance = run; distance > 0; distance /= 2) {
      barrier();
      for (int pair = THREAD; pair < SLOTS / 2; pair += THREADS) {
        int low = 2 * pair - (pair & (distance - 1));
        int high = low ^ (distance == run ? 2 * run - 1 : distance);
        int first = positions[low], second = positions[high];
        if (second == EMPTY) continue;
        ELEMENT a = keys[low], b = keys[high];
        if (comes_before(a, first, b, second)) continue;
        keys[low] = b, keys[high] = a;
        positions[low] = second, positions[high] = first;
      }
    }
  }
  barrier();
  for (int slot = THREAD; slot < SLOTS; slot += THREADS) {
    int span = GROUP * SPANS_AT_ONCE + DIVIDE(slot, WIDTH), place = DIVIDE_REST(slot, WIDTH);
    if (positions[slot] == EMPTY || place >= KEPT) continue;
    int column = DIVIDE_REST(span, SPANS_IN_ROW) * KEPT + place;
    finish(0, DIVIDE(span, SPANS_IN_ROW), column, uvec2[1](to_int64(positions[slot])));
  }
}
