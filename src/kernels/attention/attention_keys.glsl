// Which queries and keys a workgroup has, and what becomes of its results.
//
// Up to SHARES workgroups share the keys of one tile of queries. Each leaves its sums in PARTIAL, and
// the last to count itself in COUNTER joins them. None waits for another.

const float NO_SCORE = -3.4028234663852886e38;  // finite, so that a row that is masked so far needs no case of its own
const int FOURS = (COLUMNS + 3) / 4;

int batch, first_row, tile_number, share, used_shares = 1;
int begin, end;  // of the keys. The first is a multiple of TILE_DEPTH

void find_queries_among(int down) {
  tile_number = HAS_SHARES != 0 ? DIVIDE_REST(GROUP, BATCHES * down) : GROUP;
  share = HAS_SHARES != 0 ? DIVIDE(GROUP, BATCHES * down) : 0;
  // Late queries see the most keys, and so start first.
  batch = CAUSAL ? DIVIDE_REST(tile_number, BATCHES) : DIVIDE(tile_number, down);
  first_row = (CAUSAL ? down - 1 - DIVIDE(tile_number, BATCHES) : DIVIDE_REST(tile_number, down)) * TILE_ROWS;
}

// Dividing by a size takes as long as a load does.
void find_queries() {
  [[dont_flatten]] if (TILE_ROWS == 1 && ROWS == 1) find_queries_among(1);
  else find_queries_among(DIVIDE(ROWS + TILE_ROWS - 1, TILE_ROWS));
}

// False if other workgroups take them all.
bool find_keys() {
  begin = 0, end = CAUSAL ? min(KEYS, first_row + TILE_ROWS) : KEYS;
#if HAS_REACH
#if TILE_ROWS == 1
  ivec2 reach = max(ivec2(load_reach_back(batch, first_row, 0), load_reach(batch, first_row, 0)), 0);
#else
  ivec2 reach = ivec2(0);
  int last_row = min(first_row + TILE_ROWS, ROWS) - 1;
  for (int row = min(first_row + DIVIDE_REST(THREAD, UNIT_THREADS), last_row); row <= last_row; row += UNIT_THREADS) {
    reach = max(reach, ivec2(load_reach_back(batch, row, 0), load_reach(batch, row, 0)));
  }
#endif
#if UNIT_THREADS > 1 && TILE_ROWS > 1
  [[unroll]] for (int distance = 1; distance < UNIT_THREADS; distance *= 2) reach = max(reach, subgroupShuffleXor(reach, distance));
#endif
  end = min(end, reach.y);
  begin = DIVIDE(max(min(KEYS - reach.x, end - 1), 0), TILE_DEPTH) * TILE_DEPTH;
#endif
#if HAS_SHARES
  int steps = DIVIDE(end - begin + TILE_DEPTH - 1, TILE_DEPTH);
  int most = TILE_ROWS == 1 && BATCHES * ROWS > COUNTERS ? 1 : SHARES;
  int own_steps = max(DIVIDE(steps - 1, clamp(DIVIDE(end - begin, LEAST_SHARE), 1, most)) + 1, 1);
  used_shares = max(DIVIDE(steps + own_steps - 1, own_steps), 1);
  begin += share * own_steps * TILE_DEPTH;
  end = min(end, begin + own_steps * TILE_DEPTH);
#endif
  return share < used_shares;
}

void finish_four(int row, int four, vec4 sums, float total) {
  sums *= total == 0.0 ? 0.0 : 1.0 / total;
  [[unroll]] for (int lane = 0; lane < 4; lane += LANES) {
    float values[LANES];
    [[unroll]] for (int n = 0; n < LANES; ++n) values[n] = sums[lane + n];
    if (four * 4 + lane < COLUMNS) finish(batch, row, DIVIDE(four * 4 + lane, LANES), values);
  }
}

#if HAS_SHARES
shared bool is_last_share;
int partial_at(int number, int row) { return ((number * BATCHES + batch) * ROWS + row) * (FOURS + 1); }

void deliver(int row, int four, vec4 sums, float largest, float total) {
  if (used_shares == 1) {
    finish_four(row, four, sums, total);
  } else if (four < FOURS) {
    PARTIAL(partial_at(share, row) + four) = floatBitsToUint(sums);
    if (four == 0) PARTIAL(partial_at(share, row) + FOURS) = floatBitsToUint(vec4(largest, total, 0.0, 0.0));
  }
}

void join_shares() {
  if (used_shares == 1) return;
  memoryBarrierBuffer();
  barrier();
  if (THREAD == 0) {
    memoryBarrierBuffer();
    is_last_share = atomicAdd(COUNTER(tile_number), 1u) == uint(used_shares - 1);
    if (is_last_share) atomicExchange(COUNTER(tile_number), 0u);
    memoryBarrierBuffer();
  }
  barrier();
  if (!is_last_share) return;
  memoryBarrierBuffer();
  // In the shares' own order, so that the result does not depend on which was last.
  [[dont_unroll]] for (int item = THREAD; item < min(TILE_ROWS, ROWS - first_row) * FOURS; item += THREADS) {
    int row = first_row + DIVIDE(item, FOURS), four = DIVIDE_REST(item, FOURS);
    float largest = NO_SCORE, total = 0.0;
    vec4 sums = vec4(0.0);
    for (int number = 0; number < used_shares; ++number) {
      vec4 own = uintBitsToFloat(PARTIAL(partial_at(number, row) + FOURS));
      vec4 part = uintBitsToFloat(PARTIAL(partial_at(number, row) + four));
      vec2 weights = exp(vec2(largest, own.x) - max(largest, own.x));
      largest = max(largest, own.x);
      total = total * weights.x + own.y * weights.y;
      sums = sums * weights.x + part * weights.y;
    }
    finish_four(row, four, sums, total);
  }
}
#else
void deliver(int row, int four, vec4 sums, float largest, float total) { finish_four(row, four, sums, total); }
void join_shares() {}
#endif
