// One row of A times a few columns of B, where the time goes to reading B. vector_threads.glsl or
// vector_codes.glsl comes after this, and multiplies.
//
// Generated: lanes_0 makes OPERAND_LANES elements of A's row from what fetch_lanes_0 has read. If A is a
// norm, terms_N gives terms of each sum that lanes_0 needs.

#define VECTORS DIVIDE(DEPTH + OPERAND_LANES - 1, OPERAND_LANES)
shared float statistics[THREADS / UNIT_THREADS];

int batch, row;

void start_fetching(int first_column);
void multiply_all();
void share_sums();
Sum total_of(int column);

#if UNIT_THREADS > 1
#define ADD_ACROSS(threads, x) [[unroll]] for (int distance = 1; distance < threads; distance *= 2) x += subgroupShuffleXor(x, distance)
#else
#define ADD_ACROSS(threads, x)
#endif

float across_workgroup(float x) {
  ADD_ACROSS(UNIT_THREADS, x);
  if (DIVIDE_REST(THREAD, UNIT_THREADS) == 0) statistics[DIVIDE(THREAD, UNIT_THREADS)] = x;
  barrier();
  x = 0.0;
  for (int i = 0; i < THREADS / UNIT_THREADS; ++i) x += statistics[i];
  barrier();
  return x;
}

void main() {
  int across = DIVIDE(COLUMNS + TILE_COLUMNS - 1, TILE_COLUMNS);
  // Dividing by a size takes as long as a load does.
  int tile = GROUP;
  [[dont_flatten]] if (ROWS != 1) tile = DIVIDE(GROUP, ROWS);
  int first_column = DIVIDE_REST(tile, across) * TILE_COLUMNS;
  row = GROUP - tile * ROWS;
#if GROUPED
  batch = run_at(row, false);
#else
  batch = DIVIDE(tile, across);
#endif
  int finished = THREAD * LANES;

  // These loads wait for memory while the norm is computed. A compiler would put them off until after
  // any branch, so the norm has none, unless it is long or registers are few.
  start_fetching(first_column);
#define LOAD_EARLY load_early(batch, row, DIVIDE(min(first_column + min(finished, TILE_COLUMNS - 1), COLUMNS - 1), LANES))
  Early early;
  if (FEW_REGISTERS == 0) early = LOAD_EARLY;
#define STATISTIC(n)                                                                      \
  statistic_##n = 0.0;                                                                    \
  if (FEW_REGISTERS == 0 && VECTORS <= 4 * THREADS) {                                     \
    [[unroll]] for (int i = 0; i < 4; ++i) {                                              \
      if (i * THREADS >= VECTORS) continue;                                               \
      float terms[OPERAND_LANES], sum = 0.0;                                              \
      terms_##n(batch, row, min(i * THREADS + THREAD, VECTORS - 1), terms);               \
      [[unroll]] for (int k = 0; k < OPERAND_LANES; ++k) sum += terms[k];                 \
      statistic_##n += i * THREADS + THREAD < VECTORS ? opaque(sum) : 0.0;                \
    }                                                                                     \
  } else {                                                                                \
    for (int vector = THREAD; vector < VECTORS; vector += THREADS) {                      \
      float terms[OPERAND_LANES];                                                         \
      terms_##n(batch, row, vector, terms);                                               \
      [[unroll]] for (int k = 0; k < OPERAND_LANES; ++k) statistic_##n += terms[k];       \
    }                                                                                     \
  }                                                                                       \
  statistic_##n = across_workgroup(statistic_##n);
  FOR_STATISTICS(STATISTIC)

  multiply_all();
  if (FEW_REGISTERS != 0) early = LOAD_EARLY;
  share_sums();
  if (finished >= TILE_COLUMNS || first_column + finished >= COLUMNS) return;
  Sum results[LANES];
  [[unroll]] for (int lane = 0; lane < LANES; ++lane) results[lane] = total_of(finished + lane);
  finish_with(batch, row, DIVIDE(first_column + finished, LANES), results, early);
}
