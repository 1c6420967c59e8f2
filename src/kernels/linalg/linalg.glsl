// Elimination, with a team of threads for each matrix. It works on the result in place: in shared
// memory if TEAMS of them fit, and otherwise in scratch memory, with one team to a workgroup.
//
// Generated: load_0 gives an element of the matrix, load_1 one of the vector, and `solve` names the kind.

const int TEAM = THREADS / TEAMS;
int batch, member, team;

#if IN_SHARED
shared float work[TEAMS * MOST_ELEMENTS];
float get(int row, int column) { return work[team * MOST_ELEMENTS + row * COLUMNS + column]; }
void put(int row, int column, float x) { work[team * MOST_ELEMENTS + row * COLUMNS + column] = x; }
void await_team() { barrier(); }
#else
float get(int row, int column) { return uintBitsToFloat(SCRATCH((batch * ROWS + row) * COLUMNS + column)); }
void put(int row, int column, float x) { SCRATCH((batch * ROWS + row) * COLUMNS + column) = floatBitsToUint(x); }
void await_team() { memoryBarrierBuffer(), barrier(); }
#endif

#define SHARE(i, first, end) for (int i = (first) + member; i < (end); i += TEAM)

shared int candidates[THREADS];

int better_pivot(int best, int row, int k) {
  float own = abs(get(row, k)), most = abs(get(best, k));
  return own > most || (own == most && row < best) ? row : best;
}

void lu() {
  SHARE(i, 0, ROWS * COLUMNS) {
    int row = DIVIDE(i, COLUMNS), column = DIVIDE_REST(i, COLUMNS);
    put(row, column, column < DEPTH ? load_0(batch, row, column) : float(row));
  }
  [[dont_unroll]] for (int k = 0; k < min(ROWS, DEPTH); ++k) {
    await_team();
    int pivot = k;
    SHARE(row, k, ROWS) pivot = better_pivot(pivot, row, k);
    candidates[THREAD] = pivot;
    [[dont_unroll]] for (int distance = TEAM / 2; distance > 0; distance /= 2) {
      barrier();
      if (member < distance) candidates[THREAD] = pivot = better_pivot(pivot, candidates[THREAD + distance], k);
    }
    await_team();
    pivot = candidates[team * TEAM];
    SHARE(column, 0, COLUMNS) {
      float upper = get(k, column);
      put(k, column, column == DEPTH ? float(pivot) : get(pivot, column));
      if (column != DEPTH && pivot != k) put(pivot, column, upper);
    }
    await_team();
    float divisor = get(k, k);
    SHARE(row, k + 1, ROWS) if (divisor != 0.0) put(row, k, op_div(get(row, k), divisor));
    await_team();
    int width = DEPTH - k - 1;
    SHARE(i, 0, (ROWS - k - 1) * width) {
      int row = k + 1 + DIVIDE(i, width), column = k + 1 + DIVIDE_REST(i, width);
      put(row, column, op_sub(get(row, column), get(row, k) * get(k, column)));
    }
  }
}

void cholesky() {
  SHARE(i, 0, ROWS * COLUMNS) {
    int row = DIVIDE(i, COLUMNS), column = DIVIDE_REST(i, COLUMNS);
    put(row, column, column <= row ? load_0(batch, row, column) : 0.0);
  }
  [[dont_unroll]] for (int k = 0; k < ROWS; ++k) {
    await_team();
    float square = get(k, k), root = square > 0.0 ? op_sqrt(square) : square;
    SHARE(row, k + 1, ROWS) put(row, k, square > 0.0 ? op_div(get(row, k), root) : 0.0);
    await_team();
    if (member == 0) put(k, k, root);
    int width = ROWS - k - 1;
    SHARE(i, 0, width * width) {
      int row = k + 1 + DIVIDE(i, width), column = k + 1 + DIVIDE_REST(i, width);
      if (column <= row) put(row, column, op_sub(get(row, column), get(row, k) * get(column, k)));
    }
  }
}

#if HAS_VECTOR
void substitute() {
  SHARE(i, 0, COLUMNS) put(0, i, load_1(batch, 0, i));
  [[dont_unroll]] for (int k = 0; k < COLUMNS - 1; ++k) {
    await_team();
    float known = op_div(get(0, k), load_0(batch, k, k));
    SHARE(i, k + 1, COLUMNS) put(0, i, op_sub(get(0, i), load_0(batch, i, k) * known));
  }
  await_team();
  SHARE(i, 0, COLUMNS) put(0, i, op_div(get(0, i), load_0(batch, i, i)));
}
#endif

void unpivot() {
  SHARE(i, 0, COLUMNS) put(0, i, float(i));
  await_team();
  for (int i = 0; member == 0 && i < COLUMNS; ++i) {
    int other = int(load_0(batch, 0, i));
    if (other < 0 || other >= COLUMNS) continue;
    float own = get(0, i);
    put(0, i, get(0, other)), put(0, other, own);
  }
}

void main() {
  member = DIVIDE_REST(THREAD, TEAM), team = DIVIDE(THREAD, TEAM);
  // A team past the last matrix works on that again, since all must reach each barrier.
  batch = min(GROUP * TEAMS + team, BATCH - 1);
  solve();
  await_team();
  SHARE(i, 0, GROUP * TEAMS + team < BATCH ? ROWS * COLUMNS : 0) {
    int row = DIVIDE(i, COLUMNS), column = DIVIDE_REST(i, COLUMNS);
    finish(batch, row, column, float[](get(row, column)));
  }
}
