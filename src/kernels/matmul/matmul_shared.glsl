// The units of a workgroup share A, which lies in shared memory as their fragments need it. A unit can
// then be tall and narrow, so that each weight is loaded and decoded by one thread only.
//
// Generated: fetch_0 and ready_0 give 16 bytes of a row of A.

// An item is one vector of two rows that lie 8 apart.
const int A_ITEMS = TILE_ROWS / 2 * ROUND_VECTORS, OWN_A_ITEMS = (A_ITEMS + THREADS - 1) / THREADS;
#define FOR_A_ITEMS \
  [[unroll]] for (int i = 0, item = THREAD; i < OWN_A_ITEMS; ++i, item += THREADS) if (A_ITEMS % THREADS == 0 || item < A_ITEMS)
int row_of(int item, int lower) {
  int pair = DIVIDE(item, ROUND_VECTORS);
  return last_row_for(first_row + (pair >> 3) * 16 + (pair & 7) + lower * 8);
}
int vector_of(int round, int item) { return round * ROUND_VECTORS + DIVIDE_REST(item, ROUND_VECTORS); }

// The first of the two fragments of 16 rows. In odd steps neighbouring quads trade places, so that
// the stores of one row go to different banks.
int fragment_at(int step, int sixteen, int quad, int member) {
  return (step * (TILE_ROWS / 16) + sixteen) * 64 + (quad ^ step & 1) * 4 + member;
}

Fetched0 fetched_a[OWN_A_ITEMS][2];
Weights b[PREFETCH / JOINED][B_LOADS], fetched_b[PREFETCH / JOINED][B_LOADS];

void fetch_a(int round) {
  FOR_A_ITEMS [[unroll]] for (int lower = 0; lower < 2; ++lower) {
    if (is_inside(vector_of(round, item))) fetched_a[i][lower] = fetch_0(batch, row_of(item, lower), vector_of(round, item));
  }
}
void fetch_all_b(int round) {
  [[unroll]] for (int step = 0; step < PREFETCH; step += JOINED) {
    [[unroll]] for (int j = 0; j < B_LOADS; ++j) fetched_b[step / JOINED][j] = fetch_b(round, step, j);
  }
}

void share_a(int round, int base) {
  FOR_A_ITEMS {
    int vector = vector_of(round, item), own = DIVIDE_REST(item, ROUND_VECTORS), pair = DIVIDE(item, ROUND_VECTORS);
    uvec4 upper = is_inside(vector) ? in_order_of_b(ready_0(batch, row_of(item, 0), vector, fetched_a[i][0])) : uvec4(0);
    uvec4 lower = is_inside(vector) ? in_order_of_b(ready_0(batch, row_of(item, 1), vector, fetched_a[i][1])) : uvec4(0);
    int at = base + fragment_at(DIVIDE(own, 4 * JOINED) * JOINED + DIVIDE_REST(own, JOINED), pair >> 3, pair & 7, DIVIDE(own, JOINED) & 3);
    room[at] = uvec4(upper.x, lower.x, upper.y, lower.y);
    room[at + 32] = uvec4(upper.z, lower.z, upper.w, lower.w);
  }
}

void multiply(int round, int base) {
  UNROLL for (int step = 0; step < PREFETCH; ++step) {
    uvec4 columns[B_LOADS];
    [[unroll]] for (int j = 0; j < B_LOADS; ++j) columns[j] = ready_b(round, step, j, b[step / JOINED][j]);
    UNROLL for (int i = 0; i < A_LOADS / 2; ++i) {
      int at = base + fragment_at(depth_unit * PREFETCH + step, row_unit * (A_LOADS / 2) + i, QUAD, MEMBER);
      uvec4 near = room[at], far = room[at + 32];
      UNROLL for (int j = 0; j < B_LOADS; j += 2) multiply_add_two(near.xz, near.yw, columns[j].xy, columns[j + 1].xy, sums[i][j], sums[i][j + 1]);
      UNROLL for (int j = 0; j < B_LOADS; j += 2) multiply_add_two(far.xz, far.yw, columns[j].zw, columns[j + 1].zw, sums[i][j], sums[i][j + 1]);
    }
  }
}

// A branch around the last fetch would keep loads from overlapping the products. So the last round is
// written out, or where there is no room for that, fetches itself again.
void multiply_all() {
  const bool WRITES_LAST_OUT = A_LOADS * B_LOADS < 64;
  int last = max(ROUNDS - 1, 0);
  fetch_a(0), fetch_all_b(0), share_a(0, 0);
  [[dont_unroll]] for (int round = 0; round < (WRITES_LAST_OUT ? last : ROUNDS); ++round) {
    int base = DIVIDE_REST(round, COPIES) * ROUND_ROOM, next = WRITES_LAST_OUT ? round + 1 : min(round + 1, last);
    b = fetched_b;
    barrier();
    fetch_a(next), fetch_all_b(next);
    multiply(round, base);
    if (COPIES == 1) barrier();
    share_a(next, (COPIES - 1) * ROUND_ROOM - base);
  }
  if (WRITES_LAST_OUT) b = fetched_b, barrier(), multiply(last, DIVIDE_REST(last, COPIES) * ROUND_ROOM);
  if (PASSES > 0) barrier();
}
