// A row times a few columns, in plain arithmetic. DEPTH_UNITS threads share the depth of each eight
// columns.
//
// Generated: load_weights reads the bits of OPERAND_LANES elements of a column of B, which decode turns
// into floats, or into codes of CODE_BITS with their step and base. Bytes stay as they are.

const int SHUFFLED = min(UNIT_THREADS, DEPTH_UNITS);
const int PARTS = DEPTH_UNITS / SHUFFLED;
const int ROUND = DEPTH_UNITS * PREFETCH;
shared Sum partials[8][THREADS / SHUFFLED + 1];

int own_column;
Weights fetched[PREFETCH][8];
Sum sums[8] = Sum[](0, 0, 0, 0, 0, 0, 0, 0);

int column_at(int j) { return COLUMNS % TILE_COLUMNS == 0 ? own_column + j : min(own_column + j, COLUMNS - 1); }
int vector_at(int first, int step) { return first + step * DEPTH_UNITS + DIVIDE_REST(THREAD, DEPTH_UNITS); }

void fetch(int first, int step) {
  int vector = VECTORS % ROUND == 0 ? vector_at(first, step) : min(vector_at(first, step), VECTORS - 1);
  [[unroll]] for (int j = 0; j < 8; ++j) fetched[step][j] = load_weights(batch, column_at(j), vector);
}

#if CODE_BITS
// A code is masked where it lies, which makes it a power of two too large, and A's element smaller
// to match. As a subnormal half, two codes take one integer instruction.
#define CODE_MASK ((1u << CODE_BITS) - 1u)
#define SHIFT(k) ((k) % 4 * 8 + (k) / 4 * CODE_BITS % 8)
#if KEEPS_SUBNORMALS
float code_at(int word, int shift) {
  return unpackHalf2x16(uint(word) >> (shift & 8) & CODE_MASK * 0x10001u << (shift & 7))[shift >> 4];
}
float unit_at(int shift) { return float(1 << 24 - (shift & 7)); }
#else
float code_at(int word, int shift) { return float(int(uint(word) >> (shift & 16) & CODE_MASK << (shift & 15))); }
float unit_at(int shift) { return 1.0 / float(1 << (shift & 15)); }
#endif

// The step and base are applied once, to the sum.
float times_weights(float a[OPERAND_LANES], int column, int vector, Weights weights) {
  int words[OPERAND_LANES];
  float step, base, with_codes = 0.0, alone = 0.0;
  decode(batch, column, vector, weights, words, step, base);
  [[unroll]] for (int k = 0; k < OPERAND_LANES; ++k) {
    with_codes = fma(a[k] * unit_at(SHIFT(k)), code_at(words[k], SHIFT(k)), with_codes);
    alone += a[k];
  }
  return with_codes * step + alone * base;
}
#elif INTEGER_OPERANDS
#define times_weights(a, column, vector, weights) add_products(a, ivec4(decode(batch, column, vector, weights)), 0)
#else
float times_weights(float a[OPERAND_LANES], int column, int vector, Weights weights) {
  float b[OPERAND_LANES], sum = 0.0;
  decode(batch, column, vector, weights, b);
  [[unroll]] for (int k = 0; k < OPERAND_LANES; ++k) sum = fma(a[k], b[k], sum);
  return sum;
}
#endif

void multiply(int first, int step) {
  int vector = vector_at(first, step);
  if (VECTORS % ROUND != 0 && vector >= VECTORS) return;
  Row part = fetch_lanes_0(batch, row, vector);
#if INTEGER_OPERANDS
  int bytes[OPERAND_LANES];
  lanes_0(batch, row, vector, part, bytes);
  ivec4 a = ivec4(0);
  [[unroll]] for (int k = 0; k < OPERAND_LANES; ++k) a[k / 4] |= (bytes[k] & 255) << k % 4 * 8;
#else
  float a[OPERAND_LANES];
  lanes_0(batch, row, vector, part, a);
#endif
  [[unroll]] for (int j = 0; j < 8; ++j) sums[j] += times_weights(a, column_at(j), vector, fetched[step][j]);
}

void share_sums() {
#if UNIT_THREADS >= 8
  // Each thread keeps half of its columns and hands over the rest, until it has one.
  [[unroll]] for (int kept = 4; kept >= 1; kept /= 2) {
    bool is_upper = (THREAD & kept) != 0;
    [[unroll]] for (int j = 0; j < kept; ++j) {
      sums[j] = (is_upper ? sums[j + kept] : sums[j]) + subgroupShuffleXor(is_upper ? sums[j] : sums[j + kept], kept);
    }
  }
  [[unroll]] for (int distance = 8; distance < SHUFFLED; distance *= 2) sums[0] += subgroupShuffleXor(sums[0], distance);
  if (DIVIDE_REST(THREAD, SHUFFLED) < 8) partials[THREAD & 7][DIVIDE(THREAD, SHUFFLED)] = sums[0];
#else
  [[unroll]] for (int j = 0; j < 8; ++j) {
    ADD_ACROSS(SHUFFLED, sums[j]);
    if (DIVIDE_REST(THREAD, SHUFFLED) == 0) partials[j][DIVIDE(THREAD, SHUFFLED)] = sums[j];
  }
#endif
  barrier();
}

void start_fetching(int first_column) {
  own_column = first_column + DIVIDE(THREAD, DEPTH_UNITS) * 8;
  [[unroll]] for (int step = 0; step < PREFETCH; ++step) fetch(0, step);
}

void multiply_all() {
  [[dont_unroll]] for (int first = 0; first < VECTORS; first += ROUND) {
    [[unroll]] for (int step = 0; step < PREFETCH; ++step) {
      multiply(first, step);
      if (first + ROUND < VECTORS) fetch(first + ROUND, step);
    }
  }
}

Sum total_of(int column) {
  Sum total = Sum(0);
  for (int part = 0; part < PARTS; ++part) total += partials[column & 7][DIVIDE(column, 8) * PARTS + part];
  return total;
}
