// Each unit loads its own operands, so the loop has no barrier.
//
// Generated: load_0 gives 16 bytes of a row of A.

uvec4 a[PREFETCH][A_LOADS];
Weights b[PREFETCH / JOINED][B_LOADS];

void fetch(int round, int step) {
  int vector = vector_at(round, step);
  if (step % JOINED == JOINED - 1) [[unroll]] for (int j = 0; j < B_LOADS; ++j) b[step / JOINED][j] = fetch_b(round, step, j);
  [[unroll]] for (int i = 0; i < A_LOADS; ++i) {
    a[step][i] = is_inside(vector) ? load_0(batch, last_row_for(first_row + row_unit * UNIT_ROWS + QUAD + i * 8), vector) : uvec4(0);
  }
}

void multiply(int round, int step) {
  uvec4 rows[A_LOADS], columns[B_LOADS];
  [[unroll]] for (int i = 0; i < A_LOADS; ++i) rows[i] = in_order_of_b(a[step][i]);
  [[unroll]] for (int j = 0; j < B_LOADS; ++j) columns[j] = ready_b(round, step, j, b[step / JOINED][j]);
  UNROLL for (int i = 0; i < A_LOADS / 2; ++i) {
    UNROLL for (int j = 0; j < B_LOADS; j += 2) MULTIPLY_TWO(rows, i, columns[j], columns[j + 1], sums[i][j], sums[i][j + 1]);
  }
}

void multiply_all() {
  int rounds = ROUNDS;
#if COPIES == 1
  // Other workgroups on the core work while this one waits. Where many share an operand, each starts
  // at another place in the depth, and finds most of it in the cache already.
  int round = ROWS >= 512 && COLUMNS >= 512 && rounds >= 8 ? DIVIDE_REST(GROUP, rounds) : 0;
  [[dont_unroll]] for (int done = 0; done < rounds; ++done, round = round + 1 == rounds ? 0 : round + 1) {
    [[unroll]] for (int step = 0; step < PREFETCH; ++step) fetch(round, step);
    UNROLL for (int step = 0; step < PREFETCH; ++step) multiply(round, step);
  }
#else
  [[unroll]] for (int step = 0; step < PREFETCH; ++step) fetch(0, step);
  [[dont_unroll]] for (int round = 1; round < rounds; ++round) {
    UNROLL for (int step = 0; step < PREFETCH; ++step) multiply(round - 1, step), fetch(round, step);
  }
  UNROLL for (int step = 0; step < PREFETCH; ++step) multiply(max(rounds - 1, 0), step);
#endif
}
