// One tile of A B in the matrix units' registers. This is how the tile is divided. matmul_direct.glsl or
// matmul_shared.glsl then multiplies, and matmul_results.glsl finishes.
//
// Generated: load_1 gives 16 bytes of a column of B, unless it has codes for half_codes.glsl. load_early
// reads what the epilogue needs for LANES sums, and finish_with runs it.

const int UNIT_ROWS = TILE_ROWS / ROW_UNITS;
const int UNIT_COLUMNS = TILE_COLUMNS / COLUMN_UNITS;
const int A_LOADS = UNIT_ROWS / 8;
const int B_LOADS = UNIT_COLUMNS / 8;
// Columns are dealt out so that a thread ends with the sums of this many neighbours.
const int RUN = PASSES == 0 ? LANES : 4;

// In a round, each unit takes PREFETCH steps of 32 along the depth. One fetch of B serves this many.
const int JOINED = WEIGHT_LANES / 8;
const int ROUND_VECTORS = TILE_DEPTH * PREFETCH / 8;
#define ROUNDS DIVIDE(DEPTH + ROUND_VECTORS * 8 - 1, ROUND_VECTORS * 8)

// It holds A, if that is shared, and at the end the sums, if they take any passes.
const int ROUND_ROOM = SHARES_OPERANDS != 0 ? TILE_ROWS * ROUND_VECTORS : 0;
const int STRIDE = TILE_COLUMNS / 4 + 1;
#if PASSES == 0
const int SUMS_ROOM = 1;
#else
const int SUMS_ROOM = DEPTH_UNITS * TILE_ROWS / PASSES * STRIDE;
#endif
shared uvec4 room[COPIES * ROUND_ROOM > SUMS_ROOM ? COPIES * ROUND_ROOM : SUMS_ROOM];

int batch, first_row, first_column;
int row_unit, column_unit, depth_unit;
Sums sums[A_LOADS / 2][B_LOADS];

// Rows and columns past the edge repeat the last one, and their results are dropped.
int last_row_for(int row) { return HAS_WHOLE_ROW_TILES ? row : min(row, END_ROW - 1); }
int last_column_for(int column) { return COLUMNS % TILE_COLUMNS == 0 ? column : min(column, COLUMNS - 1); }

int column_at(int j) {
  int column = j / (RUN / 2) * (RUN * 4) + (QUAD >> 1) * RUN + j % (RUN / 2) * 2 + (QUAD & 1);
  return last_column_for(first_column + column_unit * UNIT_COLUMNS + column);
}
int fetch_at(int round, int step) { return ((round * DEPTH_UNITS + depth_unit) * (PREFETCH / JOINED) + step / JOINED) * 4 + MEMBER; }
int vector_at(int round, int step) { return fetch_at(round, step) * JOINED + step % JOINED; }
bool is_inside(int vector) { return DEPTH % (ROUND_VECTORS * 8) == 0 || vector * 8 < DEPTH; }

#if WEIGHT_LANES == 8
#define Weights uvec4
Weights fetch_b(int round, int step, int j) {
  int vector = vector_at(round, step);
  return is_inside(vector) ? load_1(batch, column_at(j), vector) : uvec4(0);
}
uvec4 ready_b(int round, int step, int j, Weights fetched) { return fetched; }
uvec4 in_order_of_b(uvec4 a) { return a; }
#else
// Past the end of the depth, A is zeros.
int codes_at(int round, int step) {
  return DEPTH % (ROUND_VECTORS * 8) == 0 ? fetch_at(round, step) : min(fetch_at(round, step), DEPTH / WEIGHT_LANES - 1);
}
Weights fetch_b(int round, int step, int j) { return load_weights(batch, column_at(j), codes_at(round, step)); }
uvec4 ready_b(int round, int step, int j, Weights fetched) {
  return decode_halves(batch, column_at(j), codes_at(round, step), fetched, step % JOINED * 8);
}
#define in_order_of_b in_order_of_codes
#endif
