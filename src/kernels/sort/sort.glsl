// A bitonic sort of the positions of one row, in the result itself. Every exchange puts the lesser
// first, so the missing end of a row whose length is no power of two never has to move.
// Generated: load_0 gives a key, load_1 a position so far, and finish stores a position.

// Ties go by position, which makes the sort stable. NaN, which is unequal to itself, is largest.
bool comes_before(int first, int second) {
  ELEMENT a = load_0(0, GROUP, DESCENDING ? second : first);
  ELEMENT b = load_0(0, GROUP, DESCENDING ? first : second);
  bool a_is_number = op_equal(a, a), b_is_number = op_equal(b, b);
  if (a_is_number != b_is_number) return a_is_number;
  return a_is_number && !op_equal(a, b) ? op_less(a, b) : first < second;
}

void main() {
  for (int column = THREAD; column < COLUMNS; column += THREADS) finish(0, GROUP, column, uvec2[1](to_int64(column)));
  for (int run = 1; run < COLUMNS; run *= 2) {
    for (int distance = run; distance > 0; distance /= 2) {
      memoryBarrierBuffer();
      barrier();
      for (int low = THREAD; low < COLUMNS; low += THREADS) {
        int high = low ^ (distance == run ? 2 * run - 1 : distance);
        if (high <= low || high >= COLUMNS) continue;
        uvec2 first = load_1(0, GROUP, low), second = load_1(0, GROUP, high);
        if (comes_before(int(first.x), int(second.x))) continue;
        finish(0, GROUP, low, uvec2[1](second));
        finish(0, GROUP, high, uvec2[1](first));
      }
    }
  }
}
