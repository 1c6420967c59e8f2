// One tile of A B, with operands loaded straight into fragments. The loop has no barrier.
//
// Generated: load_0 and load_1 give 16 bytes of a row of A or a column of B. load_early reads what
// the epilogue needs for LANES sums, and finish_with runs it.

const int UNIT_ROWS = TILE_ROWS / ROW_UNITS;
const int UNIT_COLUMNS = TILE_COLUMNS / COLUMN_UNITS;
const int A_LOADS = UNIT_ROWS / 8;
const int B_LOADS = UNIT_COLUMNS / 8;
// Columns are dealt out so that a thread ends with the sums of this many neighbours.
const int RUN = PASSES == 0 ? 8 : 4;

int batch, first_row, first_column;
int row_unit, column_unit, depth_unit;
Sums sums[A_LOADS / 2][B_LOADS];
uvec4 a[PREFETCH][A_LOADS], b[PREFETCH][B_LOADS];

// Rows and columns past the edge repeat the last one, and their results are dropped.
int last_row_for(int row) { return HAS_WHOLE_ROW_TILES ? row : min(row, END_ROW - 1); }
int last_column_for(int column) { return COLUMNS % TILE_COLUMNS == 0 ? column : min(column, COLUMNS - 1); }

void fetch(int slot, int round) {
  int vector = ((round * DEPTH_UNITS + depth_unit) * PREFETCH + slot) * 4 + MEMBER;
  bool inside = DEPTH % (TILE_DEPTH * PREFETCH) == 0 || vector * 8 < DEPTH;
  [[unroll]] for (int j = 0; j < B_LOADS; ++j) {
    int column = j / (RUN / 2) * (RUN * 4) + (QUAD >> 1) * RUN + j % (RUN / 2) * 2 + (QUAD & 1);
    b[slot][j] = inside ? load_1(batch, last_column_for(first_column + column_unit * UNIT_COLUMNS + column), vector) : uvec4(0);
  }
  [[unroll]] for (int i = 0; i < A_LOADS; ++i) {
    a[slot][i] = inside ? load_0(batch, last_row_for(first_row + row_unit * UNIT_ROWS + QUAD + i * 8), vector) : uvec4(0);
  }
}

void multiply(int slot) {
  UNROLL for (int i = 0; i < A_LOADS / 2; ++i) {
    UNROLL for (int j = 0; j < B_LOADS; j += 2) MULTIPLY_TWO(a[slot], i, b[slot][j], b[slot][j + 1], sums[i][j], sums[i][j + 1]);
  }
}

void multiply_all() {
  int rounds = DIVIDE(DEPTH + TILE_DEPTH * PREFETCH - 1, TILE_DEPTH * PREFETCH);
#if COPIES == 1
  // Other workgroups on the core work while this one waits. Where many share an operand, each starts
  // at another place in the depth, and finds most of it in the cache already.
  int round = ROWS >= 512 && COLUMNS >= 512 && rounds >= 8 ? DIVIDE_REST(GROUP, rounds) : 0;
  [[dont_unroll]] for (int done = 0; done < rounds; ++done, round = round + 1 == rounds ? 0 : round + 1) {
    [[unroll]] for (int slot = 0; slot < PREFETCH; ++slot) fetch(slot, round);
    UNROLL for (int slot = 0; slot < PREFETCH; ++slot) multiply(slot);
  }
#else
  [[unroll]] for (int slot = 0; slot < PREFETCH; ++slot) fetch(slot, 0);
  [[dont_unroll]] for (int round = 1; round < rounds; ++round) {
    UNROLL for (int slot = 0; slot < PREFETCH; ++slot) multiply(slot), fetch(slot, round);
  }
  UNROLL for (int slot = 0; slot < PREFETCH; ++slot) multiply(slot);
#endif
}

// Sum `n` of this thread's run number `run`, in its row number `i`.
#define SUM(i, run, n) sums[(i) / 2][(run) * (RUN / 2) + (n) / 2][(i) % 2 * 2 + (n) % 2]

#if PASSES == 0
// Each thread finishes its own sums.
#if LANES != 8
#error a tile with no passes stores eight lanes
#endif
const int ITEMS = A_LOADS * B_LOADS / 4;
ivec2 place_of(int item) {
  return ivec2(first_row + row_unit * UNIT_ROWS + QUAD + item / (B_LOADS / 4) * 8,
               first_column + column_unit * UNIT_COLUMNS + item % (B_LOADS / 4) * 32 + MEMBER * 8);
}
#define RESULT(item, n) SUM((item) / (B_LOADS / 4), (item) % (B_LOADS / 4), n)
#define IS_ITEM(item) true

#else
// Sums go through shared memory, where the shares of the depth are added up.
const int PASS_LOADS = A_LOADS / PASSES;
const int PASS_ROWS = TILE_ROWS / PASSES;
const int ROW_ITEMS = TILE_COLUMNS / LANES;
const int PASS_ITEMS = (PASS_ROWS * ROW_ITEMS + THREADS - 1) / THREADS;
const int ITEMS = PASSES * PASS_ITEMS;
const int STRIDE = TILE_COLUMNS / 4 + 1;
shared vec4 staged[DEPTH_UNITS * PASS_ROWS * STRIDE];

// Even fours of columns come first, so that threads that take eight read from different banks.
int slot_of(int unit, int row, int four) { return (unit * PASS_ROWS + row) * STRIDE + (four & 1) * (TILE_COLUMNS / 8) + (four >> 1); }
int local_row_of(int item) { return DIVIDE(item % PASS_ITEMS * THREADS + THREAD, ROW_ITEMS); }
int local_column_of(int item) { return DIVIDE_REST(item % PASS_ITEMS * THREADS + THREAD, ROW_ITEMS) * LANES; }
ivec2 place_of(int item) {
  int row = local_row_of(item);
  return ivec2(first_row + DIVIDE(row, PASS_LOADS * 8) * UNIT_ROWS + item / PASS_ITEMS * PASS_LOADS * 8 + DIVIDE_REST(row, PASS_LOADS * 8),
               first_column + local_column_of(item));
}

void stage(int pass) {
  if (pass > 0) barrier();
  [[unroll]] for (int i = 0; i < PASS_LOADS; ++i) {
    [[unroll]] for (int run = 0; run < B_LOADS / 2; ++run) {
      int own = pass * PASS_LOADS + i;
      staged[slot_of(depth_unit, (row_unit * PASS_LOADS + i) * 8 + QUAD, column_unit * (UNIT_COLUMNS / 4) + run * 4 + MEMBER)] =
          vec4(SUM(own, run, 0), SUM(own, run, 1), SUM(own, run, 2), SUM(own, run, 3));
    }
  }
  barrier();
}

vec4 four_results(int item, int four) {
  vec4 total = vec4(0.0);
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    total += staged[slot_of(unit, local_row_of(item), DIVIDE(local_column_of(item), 4) + four)];
  }
  return total;
}
#define RESULT(item, n) four_results(item, (n) / 4)[LANES >= 4 ? (n) % 4 : local_column_of(item) + (n) & 3]
#define IS_ITEM(item) (PASS_ROWS * ROW_ITEMS % THREADS == 0 || local_row_of(item) < PASS_ROWS)
#endif

Early early[ITEMS];

void load_all_early() {
  [[unroll]] for (int item = 0; item < ITEMS; ++item) {
    ivec2 at = place_of(item);
    early[item] = load_early(batch, PASSES == 0 ? last_row_for(at.x) : min(at.x, END_ROW - 1), DIVIDE(last_column_for(at.y), LANES));
  }
}

void finish_items(int first, int count) {
  [[unroll]] for (int item = first; item < first + count; ++item) {
    ivec2 at = place_of(item);
    // Not by way of last_row_for: short of registers, NVIDIA's driver 580 compares a minimum with a stale copy of its operand.
    if (!IS_ITEM(item) || (!HAS_WHOLE_ROW_TILES && at.x >= END_ROW) || (COLUMNS % TILE_COLUMNS != 0 && at.y >= COLUMNS)) continue;
    float results[LANES];
    [[unroll]] for (int n = 0; n < LANES; ++n) results[n] = RESULT(item, n);
    finish_with(batch, at.x, DIVIDE(at.y, LANES), results, early[item]);
  }
}

void main() {
  column_unit = DIVIDE_REST(UNIT, COLUMN_UNITS);
  row_unit = DIVIDE_REST(DIVIDE(UNIT, COLUMN_UNITS), ROW_UNITS);
  depth_unit = DIVIDE(UNIT, COLUMN_UNITS * ROW_UNITS);
  // Neighbouring workgroups share the larger operand, which is then read from memory once.
  int across = DIVIDE(COLUMNS + TILE_COLUMNS - 1, TILE_COLUMNS), down = ROW_TILES;
  bool is_tall = GROUPED != 0 || ROWS > 2 * COLUMNS;
  first_row = DIVIDE_REST(is_tall ? DIVIDE(GROUP, across) : GROUP, down) * TILE_ROWS;
  first_column = DIVIDE_REST(is_tall ? GROUP : DIVIDE(GROUP, down), across) * TILE_COLUMNS;
  batch = DIVIDE(GROUP, across * down);
#if GROUPED
  if (!find_rows(batch, first_row)) return;
#endif

  [[unroll]] for (int i = 0; i < A_LOADS / 2; ++i) {
    [[unroll]] for (int j = 0; j < B_LOADS; ++j) sums[i][j] = Sums(0.0);
  }
  // Where registers allow, the epilogue's loads wait for memory together with the operands.
  const bool HAS_ROOM = ITEMS <= 2;
  if (HAS_ROOM) load_all_early();
  multiply_all();
  if (!HAS_ROOM) load_all_early();
#if PASSES == 0
  finish_items(0, ITEMS);
#else
#define PASS(pass) stage(pass), finish_items(pass * PASS_ITEMS, PASS_ITEMS);
  FOR_PASSES(PASS)
#endif
}
