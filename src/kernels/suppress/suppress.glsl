// Goes through the boxes THREADS at a time. A box is kept unless it overlaps an earlier one that is.
// Within one step, all decide at once and again until none changes. Each round settles at least the
// first that was open, and chains of overlaps are short.
//
// Generated: load_0 gives a word of a box's overlaps, and KEPT is a word of the boxes kept so far.

const int WORDS = THREADS / 32;
shared uint kept[WORDS];
shared uint changes;

void main() {
  uint own_bit = 1u << (THREAD & 31);
  [[dont_unroll]] for (int first = 0; first < COLUMNS; first += THREADS) {
    int box = min(first + THREAD, COLUMNS - 1), before = first >> 5;
    uint earlier = uint(first + THREAD >= COLUMNS), overlaps[WORDS];
    [[unroll]] for (int word = 0; word < WORDS; ++word) {
      overlaps[word] = before + word < DEPTH ? uint(load_0(0, before + word, box)) : 0u;
    }
    for (int run = 0; run < before; run += WORDS) {
      [[unroll]] for (int word = 0; word < WORDS; ++word) earlier |= uint(load_0(0, run + word, box)) & KEPT(run + word);
    }
    if (THREAD < WORDS) kept[THREAD] = 0u;
    bool is_kept = false;
    [[dont_unroll]] for (bool is_open = true; is_open;) {
      barrier();
      if (THREAD == 0) changes = 0u;
      uint rivals = earlier;
      [[unroll]] for (int word = 0; word < WORDS; ++word) rivals |= overlaps[word] & kept[word];
      barrier();
      if (is_kept != (rivals == 0u)) atomicXor(kept[THREAD >> 5], own_bit), atomicOr(changes, 1u);
      is_kept = rivals == 0u;
      barrier();
      is_open = changes != 0u;
    }
    if (first + THREAD < COLUMNS) finish(0, 0, box, bool[](is_kept));
    if (THREAD < WORDS && before + THREAD < DEPTH) KEPT(before + THREAD) = kept[THREAD];
    memoryBarrierBuffer();
    barrier();
  }
}
