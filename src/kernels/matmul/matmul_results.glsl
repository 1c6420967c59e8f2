// How the sums of a tile in fragments reach the epilogue.

// Sum `n` of this thread's run number `run`, in its row number `i`.
#define SUM(i, run, n) sums[(i) / 2][(run) * (RUN / 2) + (n) / 2][(i) % 2 * 2 + (n) % 2]

#if PASSES == 0
// Each thread finishes its own sums.
#if LANES < 4
#error a tile with no passes stores four lanes or eight
#endif
const int RUNS_IN_ROW = B_LOADS * 2 / RUN;
const int ITEMS = A_LOADS * RUNS_IN_ROW;
ivec2 place_of(int item) {
  return ivec2(first_row + row_unit * UNIT_ROWS + QUAD + item / RUNS_IN_ROW * 8,
               first_column + column_unit * UNIT_COLUMNS + (item % RUNS_IN_ROW * 4 + MEMBER) * RUN);
}
#define RESULT(item, n) SUM((item) / RUNS_IN_ROW, (item) % RUNS_IN_ROW, n)
#define IS_ITEM(item) true

#else
// Sums go through shared memory, where the shares of the depth are added up.
const int PASS_LOADS = A_LOADS / PASSES;
const int PASS_ROWS = TILE_ROWS / PASSES;
const int ROW_ITEMS = TILE_COLUMNS / LANES;
const int PASS_ITEMS = (PASS_ROWS * ROW_ITEMS + THREADS - 1) / THREADS;
const int ITEMS = PASSES * PASS_ITEMS;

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
      room[slot_of(depth_unit, (row_unit * PASS_LOADS + i) * 8 + QUAD, column_unit * (UNIT_COLUMNS / 4) + run * 4 + MEMBER)] =
          floatBitsToUint(vec4(SUM(own, run, 0), SUM(own, run, 1), SUM(own, run, 2), SUM(own, run, 3)));
    }
  }
  barrier();
}

vec4 four_results(int item, int four) {
  vec4 total = vec4(0.0);
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    total += uintBitsToFloat(room[slot_of(unit, local_row_of(item), DIVIDE(local_column_of(item), 4) + four)]);
  }
  return total;
}
#define RESULT(item, n) four_results(item, (n) / 4)[LANES >= 4 ? (n) % 4 : local_column_of(item) + (n) & 3]
#define IS_ITEM(item) (PASS_ROWS * ROW_ITEMS % THREADS == 0 || local_row_of(item) < PASS_ROWS)
#endif

Early load_item(int item) {
  ivec2 at = place_of(item);
  return load_early(batch, PASSES == 0 ? last_row_for(at.x) : min(at.x, END_ROW - 1), DIVIDE(last_column_for(at.y), LANES));
}

bool is_stored(int item) {
  ivec2 at = place_of(item);
  // Not by way of last_row_for: short of registers, NVIDIA's driver 580 compares a minimum with a stale copy of its operand.
  return IS_ITEM(item) && (HAS_WHOLE_ROW_TILES || at.x < END_ROW) && (COLUMNS % TILE_COLUMNS == 0 || at.y < COLUMNS);
}

#define TAKE_RESULTS(item) [[unroll]] for (int n = 0; n < LANES; ++n) results[n] = RESULT(item, n)
void finish_item(int item, float results[LANES], Early early) {
  ivec2 at = place_of(item);
#if NORMALIZES
  [[unroll]] for (int n = 0; n < LANES; ++n) results[n] *= row_scales[at.x - first_row];
#endif
  finish_with(batch, at.x, DIVIDE(at.y, LANES), results, early);
}

void multiply_rows() {
#if NORMALIZES
  find_row_scales(batch, first_row);
#endif
  multiply_all();
#if NORMALIZES
  if (PASSES == 0) barrier();
#endif
}

#if ROLLS_EPILOGUE
// Code that runs once comes from memory at about 4 microseconds for a thousand instructions, so a long
// epilogue is a loop. Each turn loads what the next one needs.
void multiply_and_finish() {
  multiply_rows();
  Early next = load_item(0);
  [[dont_unroll]] for (int item = 0; item < ITEMS; ++item) {
    Early early = next;
    next = load_item(min(item + 1, ITEMS - 1));
    float results[LANES];
#if PASSES == 0
#define TAKE_ITEM(number) case number: TAKE_RESULTS(number); break;
    switch (item) { FOR_ITEMS(TAKE_ITEM) }
    if (is_stored(item)) finish_item(item, results, early);
#else
#define STAGE(pass) if (item == pass * PASS_ITEMS) stage(pass);
    FOR_PASSES(STAGE)
    if (is_stored(item)) {
      TAKE_RESULTS(item);
      finish_item(item, results, early);
    }
#endif
  }
}

#else
Early early[ITEMS];

void load_items(int first, int count) {
  [[unroll]] for (int item = first; item < first + count; ++item) early[item] = load_item(item);
}

void finish_items(int first, int count) {
  [[unroll]] for (int item = first; item < first + count; ++item) {
    if (!is_stored(item)) continue;
    float results[LANES];
    TAKE_RESULTS(item);
    finish_item(item, results, early[item]);
  }
}

void multiply_and_finish() {
  // Where registers allow, the epilogue's loads wait for memory together with the operands.
  const bool HAS_ROOM = ITEMS <= 2;
  if (HAS_ROOM) load_items(0, ITEMS);
  multiply_rows();
  // Those of a tall unit would not all fit.
  const bool LOADS_IN_PARTS = A_LOADS > 8;
  if (!HAS_ROOM && !LOADS_IN_PARTS) load_items(0, ITEMS);
#define LOAD_PART(first, count) if (!HAS_ROOM && LOADS_IN_PARTS) load_items(first, count)
#if PASSES == 0
  LOAD_PART(0, ITEMS / 2);
  finish_items(0, ITEMS / 2);
  LOAD_PART(ITEMS / 2, ITEMS / 2);
  finish_items(ITEMS / 2, ITEMS / 2);
#else
#define PASS(pass) LOAD_PART(pass * PASS_ITEMS, PASS_ITEMS); stage(pass), finish_items(pass * PASS_ITEMS, PASS_ITEMS);
  FOR_PASSES(PASS)
#endif
}
#endif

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
  multiply_and_finish();
  run_sequel(first_column);
}
