// The scale of a norm, for each row of a tile of A.
//
// Generated: load_0 gives 16 bytes of a row of A.

const int ROW_THREADS = THREADS / TILE_ROWS;
const int WANTED_TEAM = ROW_THREADS >= 32 ? 32 : ROW_THREADS >= 16 ? 16 : ROW_THREADS >= 8 ? 8 : 4;
const int NORM_TEAM = WANTED_TEAM < UNIT_THREADS ? WANTED_TEAM : UNIT_THREADS;
const int NORM_VECTORS = DEPTH / OPERAND_LANES, OWN_VECTORS = (NORM_VECTORS + NORM_TEAM - 1) / NORM_TEAM;
const int NORM_TURNS = (OWN_VECTORS + 5) / 6, TURN_VECTORS = (OWN_VECTORS + NORM_TURNS - 1) / NORM_TURNS;

shared float row_scales[TILE_ROWS];

// A barrier must come before they are read.
void find_row_scales(int batch, int first_row) {
  [[dont_unroll]] for (int first = 0; first < TILE_ROWS; first += THREADS / NORM_TEAM) {
    int local_row = first + DIVIDE(THREAD, NORM_TEAM), row = min(first_row + min(local_row, TILE_ROWS - 1), ROWS - 1);
    float sum = 0.0, squares = 0.0;
    [[dont_unroll]] for (int turn = 0; turn < NORM_TURNS; ++turn) {
      [[unroll]] for (int i = 0; i < TURN_VECTORS; ++i) {
        int vector = (turn * TURN_VECTORS + i) * NORM_TEAM + DIVIDE_REST(THREAD, NORM_TEAM);
        uvec4 words = NORM_VECTORS % (TURN_VECTORS * NORM_TEAM) == 0 || vector < NORM_VECTORS ? load_0(batch, row, vector) : uvec4(0);
        [[unroll]] for (int n = 0; n < OPERAND_LANES; ++n) sum += lane_of(words, n), squares = fma(lane_of(words, n), lane_of(words, n), squares);
      }
    }
#if UNIT_THREADS > 1
    [[unroll]] for (int distance = 1; distance < NORM_TEAM; distance *= 2) {
      sum += subgroupShuffleXor(sum, distance), squares += subgroupShuffleXor(squares, distance);
    }
#endif
    float mean = IS_CENTRED ? sum / float(DEPTH) : 0.0, spread = squares / float(DEPTH) - mean * mean;
    // Rounding has cost a row more than its norm would have if it lies far from 0, or if its halves
    // are subnormal or all 0. The host then compiles again, as it does after an overflow.
    if (!is_finite(squares) || mean * mean > 3.0 * spread || spread < 1.5e-8) least_for_operand = 0u;
    if (local_row < TILE_ROWS && DIVIDE_REST(THREAD, NORM_TEAM) == 0) row_scales[local_row] = inversesqrt(max(spread, 0.0) + EPSILON);
  }
}
