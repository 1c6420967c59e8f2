// One tile of A B, with both operands staged through shared memory.
//
// Generated: fetch_0 and ready_0 give 16 bytes of a row of A, fetch_1 and ready_1 of a column of B,
// and load_early and finish_with run the epilogue on LANES sums. A unit (a subgroup on the matrix
// units, else a thread) owns a grid of fragments, and a share of each step's depth.

const int ROW_FRAGMENTS = TILE_ROWS / (ROW_UNITS * FRAGMENT_M);
const int COLUMN_FRAGMENTS = TILE_COLUMNS / (COLUMN_UNITS * FRAGMENT_N);
const int UNIT_DEPTH = TILE_DEPTH / DEPTH_UNITS;
const int VECTORS = TILE_DEPTH / OPERAND_LANES;
const int STRIDE = VECTORS + 1;  // odd, so that neighbouring rows lie in different banks
const int OPERANDS = (TILE_ROWS + TILE_COLUMNS) * STRIDE;
const int A_LOADS = (TILE_ROWS * VECTORS + THREADS - 1) / THREADS;
const int B_LOADS = (TILE_COLUMNS * VECTORS + THREADS - 1) / THREADS;
const int PASS_ROWS = TILE_ROWS / PASSES;
const int SUMS_STRIDE = TILE_COLUMNS / 4 + 2;
const int SUMS = DEPTH_UNITS * PASS_ROWS * SUMS_STRIDE;

// Holds operands, and at the end sums.
shared uvec4 tile[COPIES * OPERANDS > SUMS ? COPIES * OPERANDS : SUMS];

#if MATRIX_UNITS
#define FRAGMENT(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, use>
#define Sums FRAGMENT(float, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator)
#define B_SLOT(column) (TILE_ROWS + (column))
#else
#define Sums Four
// A thread's four columns are kept apart, so that neighbouring threads read neighbouring rows.
#define B_SLOT(column) (TILE_ROWS + (column) % 4 * (TILE_COLUMNS / 4) + (column) / 4)
#endif

#if FEW_REGISTERS
#define UNROLL_IF_ROOM [[dont_unroll]]
#else
#define UNROLL_IF_ROOM [[unroll]]
#endif

int thread, batch, first_row, first_column;
int row_unit, column_unit, depth_unit;
Sums sums[ROW_FRAGMENTS][COLUMN_FRAGMENTS];
Fetched0 fetched_a[PREFETCH][A_LOADS];
Fetched1 fetched_b[PREFETCH][B_LOADS];

// Compilers cannot tell that a step is then never past the end.
#define IN_WHOLE_ROUNDS (DEPTH > 0 && DEPTH % (PREFETCH * TILE_DEPTH) == 0)
int vector_at(int step) { return step * VECTORS + DIVIDE_REST(thread, VECTORS); }
bool is_inside(int step) { return IN_WHOLE_ROUNDS || vector_at(step) * OPERAND_LANES < DEPTH; }
// The row of A or column of B, within the tile, that a thread's load is for.
int line_at(int load) { return DIVIDE(thread, VECTORS) + load * (THREADS / VECTORS); }
// Rows past the edge repeat the last one, and their results are dropped.
#define A_AT(load, step) batch, min(first_row + line_at(load), END_ROW - 1), vector_at(step)
#define B_AT(load, step) batch, min(first_column + line_at(load), COLUMNS - 1), vector_at(step)

void fetch(int slot, int step) {
  if (!is_inside(step)) return;
  [[unroll]] for (int i = 0; i < A_LOADS; ++i) fetched_a[slot][i] = fetch_0(A_AT(i, step));
  [[unroll]] for (int i = 0; i < B_LOADS; ++i) fetched_b[slot][i] = fetch_1(B_AT(i, step));
}

void share(int slot, int step, int base) {
  base += DIVIDE_REST(thread, VECTORS);
  [[unroll]] for (int i = 0; i < A_LOADS; ++i) {
    uvec4 a = is_inside(step) ? ready_0(A_AT(i, step), fetched_a[slot][i]) : uvec4(0);
    if (TILE_ROWS * VECTORS % THREADS == 0 || line_at(i) < TILE_ROWS) tile[base + line_at(i) * STRIDE] = a;
  }
  [[unroll]] for (int i = 0; i < B_LOADS; ++i) {
    uvec4 b = is_inside(step) ? ready_1(B_AT(i, step), fetched_b[slot][i]) : uvec4(0);
    uint column = line_at(i);
    if (TILE_COLUMNS * VECTORS % THREADS == 0 || column < TILE_COLUMNS) tile[base + B_SLOT(column) * STRIDE] = b;
  }
}

int row_of(int fragment) { return (fragment * ROW_UNITS + row_unit) * FRAGMENT_M; }
int column_of(int fragment) { return (fragment * COLUMN_UNITS + column_unit) * FRAGMENT_N; }

void multiply(int base) {
  UNROLL_IF_ROOM for (int k = 0; k < UNIT_DEPTH; k += FRAGMENT_K) {
    int start = base + depth_unit * (UNIT_DEPTH / OPERAND_LANES) + k / OPERAND_LANES;
#if MATRIX_UNITS
    FRAGMENT(Operand, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA) a[ROW_FRAGMENTS];
    [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) {
      coopMatLoad(a[i], tile, start + row_of(i) * STRIDE, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
    }
    [[unroll]] for (int j = 0; j < COLUMN_FRAGMENTS; ++j) {
      FRAGMENT(Operand, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB) b;
      coopMatLoad(b, tile, start + B_SLOT(column_of(j)) * STRIDE, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
      [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) sums[i][j] = coopMatMulAdd(a[i], b, sums[i][j]);
    }
#else
    Four a[ROW_FRAGMENTS];
    [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) a[i] = AS_FOUR(tile[start + row_of(i) * STRIDE]);
    [[unroll]] for (int j = 0; j < COLUMN_FRAGMENTS; ++j) {
      [[unroll]] for (int n = 0; n < 4; ++n) {
        int slot = TILE_ROWS + n * (TILE_COLUMNS / 4) + j * COLUMN_UNITS + column_unit;
        Four b = AS_FOUR(tile[start + slot * STRIDE]);
        [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) {
          sums[i][j][n] = add_products(a[i], b, sums[i][j][n]);
        }
      }
    }
#endif
  }
}

// Sums go through shared memory, where the shares of the depth are added up and each thread can
// take neighbouring columns, whatever the layout of a fragment.
void finish_pass(int pass) {
  const int PASS_FRAGMENTS = ROW_FRAGMENTS / PASSES;
  const int ROW_ITEMS = TILE_COLUMNS / LANES;
  // What the epilogue reads is loaded ahead only where that fits beside the sums.
  const int ITEMS = (PASS_ROWS * ROW_ITEMS + THREADS - 1) / THREADS;
  const bool LOADS_AHEAD = FEW_REGISTERS == 0 && ITEMS * LANES <= 32;
  Early early[ITEMS];
  [[unroll]] for (int first = 0; first < (LOADS_AHEAD ? PASS_ROWS * ROW_ITEMS : 0); first += THREADS) {
    int row = first_row + pass * PASS_ROWS + DIVIDE(first + thread, ROW_ITEMS);
    int column = first_column + DIVIDE_REST(first + thread, ROW_ITEMS) * LANES;
    early[first / THREADS] = load_early(batch, min(row, END_ROW - 1), DIVIDE(min(column, COLUMNS - 1), LANES));
  }
  barrier();
  [[unroll]] for (int i = 0; i < PASS_FRAGMENTS; ++i) {
    [[unroll]] for (int j = 0; j < COLUMN_FRAGMENTS; ++j) {
      int at = (depth_unit * PASS_ROWS + row_of(i)) * SUMS_STRIDE + DIVIDE(column_of(j), 4);
#if MATRIX_UNITS
      coopMatStore(sums[pass * PASS_FRAGMENTS + i][j], tile, at, SUMS_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
#else
      tile[at] = AS_BITS(sums[pass * PASS_FRAGMENTS + i][j]);
#endif
    }
  }
  barrier();

  UNROLL_IF_ROOM for (int first = 0; first < PASS_ROWS * ROW_ITEMS; first += THREADS) {
    int local_row = DIVIDE(first + thread, ROW_ITEMS), item = DIVIDE_REST(first + thread, ROW_ITEMS);
    int row = first_row + pass * PASS_ROWS + local_row, column = first_column + item * LANES;
    if (local_row >= PASS_ROWS || row >= END_ROW || column >= COLUMNS) continue;
    Sum results[LANES];
    [[unroll]] for (int lane = 0; lane < LANES; lane += 4) {
      Four total = Four(0);
      [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
        total += AS_FOUR(tile[(unit * PASS_ROWS + local_row) * SUMS_STRIDE + DIVIDE(item * LANES + lane, 4)]);
      }
      [[unroll]] for (int n = 0; n < min(LANES, 4); ++n) results[lane + n] = total[(item * LANES + n) & 3];
    }
#if NORMALIZES
    [[unroll]] for (int lane = 0; lane < LANES; ++lane) results[lane] *= row_scales[row - first_row];
#endif
    if (LOADS_AHEAD) finish_with(batch, row, DIVIDE(column, LANES), results, early[first / THREADS]);
    else finish(batch, row, DIVIDE(column, LANES), results);
  }
}

// PREFETCH steps are fetched together. Fetching one as each slot frees up gains nothing on
// NVIDIA, where waiting for any load in a loop waits for the newest.
void fetch_round(int first) {
  [[unroll]] for (int slot = 0; slot < PREFETCH; ++slot) fetch(slot, first + slot);
}

void take_step(int slot, int step) {
  int base = DIVIDE_REST(step, COPIES) * OPERANDS;
  if (COPIES == 1 && step > 0) barrier();
  share(slot, step, base);
  if (slot == PREFETCH - 1 && (step + 1) * TILE_DEPTH < DEPTH) fetch_round(step + 1);
  barrier();
  multiply(base);
}

// The loops that hold a barrier are written out by macros. NVIDIA's compiler does not unroll them,
// and then keeps the arrays that they index in memory.
void main() {
  thread = THREAD;
  int unit = DIVIDE(thread, UNIT_THREADS);
  column_unit = DIVIDE_REST(unit, COLUMN_UNITS);
  row_unit = DIVIDE_REST(DIVIDE(unit, COLUMN_UNITS), ROW_UNITS);
  depth_unit = DIVIDE(unit, COLUMN_UNITS * ROW_UNITS);
  int across = DIVIDE(COLUMNS + TILE_COLUMNS - 1, TILE_COLUMNS), down = ROW_TILES;
  first_column = DIVIDE_REST(GROUP, across) * TILE_COLUMNS;
  first_row = DIVIDE_REST(DIVIDE(GROUP, across), down) * TILE_ROWS;
  batch = DIVIDE(GROUP, across * down);
#if GROUPED
  if (!find_rows(batch, first_row)) return;
#endif

  fetch_round(0);
#if NORMALIZES
  find_row_scales(batch, first_row);
#endif
  [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) {
    [[unroll]] for (int j = 0; j < COLUMN_FRAGMENTS; ++j) sums[i][j] = Sums(0.0);
  }
  int steps = DIVIDE(DEPTH + TILE_DEPTH - 1, TILE_DEPTH);
  [[dont_unroll]] for (int first = 0; first < steps; first += PREFETCH) {
#define STEP(slot) if (IN_WHOLE_ROUNDS || first + slot < steps) take_step(slot, first + slot);
    FOR_PREFETCH(STEP)
  }
#define PASS(pass) finish_pass(pass);
  FOR_PASSES(PASS)
  run_sequel(first_column);
}
