// Counts the digits of one span of keys, or moves its keys to their places.
// Generated: load_0 gives a key or an item, load_1 the first place of a digit and span, and finish
// stores a count or an item.

const int WORDS = THREADS / 32;

// A position, and a key whose order is that of unsigned integers.
uvec2 item_of(uvec2 item, int position) { return item; }
uvec2 item_of(int key, int position) { return uvec2(position, uint(DESCENDING ? ~key : key) ^ 0x80000000u); }
uvec2 item_of(float key, int position) {
  int bits = floatBitsToInt(key), size = bits & 0x7fffffff;
  return item_of(size > 0x7f800000 ? 0x7fc00000 : bits < 0 ? -size : size, position);
}

shared int counts[DIGITS];  // of the keys so far, from the digit's first place if they move

#if MOVES
shared uint holders[DIGITS * WORDS];  // a bit for each thread whose key has the digit

// The threads take neighbouring keys, so equal digits stay in order.
void take(int row, uvec2 item, int digit, bool is_key) {
  uint own_bit = 1u << (THREAD & 31);
  if (is_key) atomicOr(holders[digit * WORDS + (THREAD >> 5)], own_bit);
  barrier();
  int before = 0, all = 0;
  [[unroll]] for (int word = 0; word < WORDS; ++word) {
    uint bits = holders[digit * WORDS + word];
    before += bitCount(word < THREAD >> 5 ? bits : word == THREAD >> 5 ? bits & own_bit - 1u : 0u);
    all += bitCount(bits);
  }
  int place = counts[digit] + before;
  barrier();
  if (is_key && before == all - 1) {
    counts[digit] = place + 1;
    [[unroll]] for (int word = 0; word < WORDS; ++word) holders[digit * WORDS + word] = 0u;
  }
  if (is_key && uint(place) < uint(DEPTH)) finish(0, row, place, uvec2[1](item));
  barrier();
}
#else
void take(int row, uvec2 item, int digit, bool is_key) {
  if (is_key) atomicAdd(counts[digit], 1);
}
#endif

void main() {
  int spans = DIVIDE(DEPTH + SPAN - 1, SPAN);
  int row = DIVIDE(GROUP, spans), span = DIVIDE_REST(GROUP, spans), end = min(span * SPAN + SPAN, DEPTH);
#if MOVES
  for (int digit = THREAD; digit < DIGITS; digit += THREADS) counts[digit] = load_1(0, row, digit * spans + span);
  for (int word = THREAD; word < DIGITS * WORDS; word += THREADS) holders[word] = 0u;
#else
  for (int digit = THREAD; digit < DIGITS; digit += THREADS) counts[digit] = 0;
#endif
  barrier();
  [[dont_unroll]] for (int first = span * SPAN; first < end; first += AT_ONCE * THREADS) {
    uvec2 items[AT_ONCE];
    [[unroll]] for (int i = 0; i < AT_ONCE; ++i) {
      int position = min(first + i * THREADS + THREAD, end - 1);
      items[i] = item_of(load_0(0, row, position), position);
    }
    [[unroll]] for (int i = 0; i < AT_ONCE; ++i) {
      take(row, items[i], int(items[i].y >> SHIFT) & DIGITS - 1, first + i * THREADS + THREAD < end);
    }
  }
#if !MOVES
  barrier();
  for (int digit = THREAD; digit < DIGITS; digit += THREADS) finish(0, row, digit * spans + span, int[1](counts[digit]));
#endif
}
