// Attention for many queries. As in attention_fragments.glsl they stay in registers, with their scores
// and results, but each block of keys and values is read once for all the units, into shared memory.
// It lies there as their fragments need it.

const int RUNS = TILE_DEPTH / 32;        // of keys
const int BANDS = (COLUMNS + 31) / 32;  // of the values' columns
const int KEY_ITEMS = STEPS * TILE_DEPTH * 4, KEY_LOADS = (KEY_ITEMS + THREADS - 1) / THREADS;
const int VALUE_ITEMS = RUNS * BANDS * 32, VALUE_LOADS = (VALUE_ITEMS + THREADS - 1) / THREADS;

shared uvec4 keys[KEY_ITEMS];          // by step, key and member
shared uvec4 values[VALUE_ITEMS * 4];  // by run, column and member, each with eight keys

uvec4 fetched_keys[KEY_LOADS], fetched_values[VALUE_LOADS][4];
Sums results[OWN_ROWS / 2][BANDS][4];

#define FOR_ITEMS(LOADS, ITEMS) \
  [[unroll]] for (int i = 0, item = THREAD; i < LOADS; ++i, item += THREADS) if (ITEMS % THREADS == 0 || item < ITEMS)

void fetch_keys(int first_key) {
  FOR_ITEMS(KEY_LOADS, KEY_ITEMS) {
    int key = last_key_for(first_key + DIVIDE_REST(item >> 2, TILE_DEPTH)), vector = DIVIDE(item, 4 * TILE_DEPTH) * 4 + (item & 3);
    fetched_keys[i] = is_in_head(vector, DEPTH, 32) ? load_1(batch, key, vector) : uvec4(0);
  }
}
void share_keys() { FOR_ITEMS(KEY_LOADS, KEY_ITEMS) keys[item] = fetched_keys[i]; }

// An item is four keys of eight columns.
void fetch_values(int first_key) {
  FOR_ITEMS(VALUE_LOADS, VALUE_ITEMS) {
    int key = first_key + DIVIDE(item, BANDS * 32) * 32 + (item & 7) * 4, vector = DIVIDE_REST(item >> 3, BANDS * 4);
    [[unroll]] for (int n = 0; n < 4; ++n) {
      fetched_values[i][n] = is_in_head(vector, COLUMNS, 32) ? load_2(batch, last_key_for(key + n), vector) : uvec4(0);
    }
  }
}
// In every other vector, neighbouring columns trade places. Their stores then go to different banks.
void share_values() {
  FOR_ITEMS(VALUE_LOADS, VALUE_ITEMS) {
    [[unroll]] for (int j = 0; j < 8; ++j) {
      int slot = ((item & ~7) + (j ^ item >> 3 & 1)) * 4 + (item >> 1 & 3);
      uvec2 four = uvec2(paired(fetched_values[i][0], fetched_values[i][1], j), paired(fetched_values[i][2], fetched_values[i][3], j));
      if ((item & 1) == 0) values[slot].x = four.x, values[slot].y = four.y;
      else values[slot].z = four.x, values[slot].w = four.y;
    }
  }
}
uvec4 values_of(int run, int band, int j) { return values[((run * BANDS + band) * 32 + j * 2 + (dealt(0) ^ QUAD >> 1 & 1)) * 4 + MEMBER]; }
uvec4 keys_of(int run, int step, int j) { return keys[(step * TILE_DEPTH + run * 32 + dealt(j)) * 4 + MEMBER]; }

void find_scores(int first_key, out Scores scores[RUNS][OWN_ROWS]) {
  Sums sums[RUNS][OWN_ROWS / 2][4];
  [[unroll]] for (int j = 0; j < RUNS * OWN_ROWS * 2; ++j) sums[j / 4 % RUNS][j / 4 / RUNS][j % 4] = Sums(0.0);
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int pair = 0; pair < RUNS * 2; ++pair) {
      int run = pair / 2, j = pair % 2 * 2;
      uvec4 left = keys_of(run, step, j), right = keys_of(run, step, j + 1);
      UNROLL for (int i = 0; i < OWN_ROWS / 2; ++i) MULTIPLY_TWO(queries[step], i, left, right, sums[run][i][j], sums[run][i][j + 1]);
    }
  }
  [[unroll]] for (int run = 0; run < RUNS; ++run) {
    [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
      scores[run][i] = start_scores(i, first_key + run * 32 + MEMBER * 8);
      [[unroll]] for (int n = 0; n < 8; ++n) add_score(scores[run][i], n, sums[run][i / 2][n / 2][i % 2 * 2 + n % 2]);
    }
  }
  if (first_key + TILE_DEPTH <= (CAUSAL ? min(end, first_row) : end)) return;
  [[unroll]] for (int run = 0; run < RUNS; ++run) {
    [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) mask(scores[run][i], i, first_key + run * 32 + MEMBER * 8);
  }
}

void add_values(Scores scores[RUNS][OWN_ROWS]) {
  UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
    float own = largest[i];
    [[unroll]] for (int run = 0; run < RUNS; ++run) own = largest_of(scores[run][i], own);
    float decay = raise_largest(i, own);
    [[unroll]] for (int j = 0; j < BANDS * 8; ++j) results[i / 2][j / 8][j / 2 % 4][i % 2 * 2 + j % 2] *= decay;
  }
  UNROLL for (int run = 0; run < RUNS; ++run) {
    uvec4 weights[OWN_ROWS];
    [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) weights[i] = weigh(i, scores[run][i]);
    UNROLL for (int pair = 0; pair < BANDS * 2; ++pair) {
      int band = pair / 2, j = pair % 2 * 2;
      uvec4 left = values_of(run, band, j), right = values_of(run, band, j + 1);
      UNROLL for (int i = 0; i < OWN_ROWS / 2; ++i) MULTIPLY_TWO(weights, i, left, right, results[i][band][j], results[i][band][j + 1]);
    }
  }
}

void main() {
  find_queries();
  if (!find_keys()) return;
  fetch_keys(begin);
  load_queries();
  [[unroll]] for (int j = 0; j < OWN_ROWS * BANDS * 2; ++j) results[j / 4 / BANDS][j / 4 % BANDS][j % 4] = Sums(0.0);

  // Values arrive while the keys are multiplied and the next keys while the values are. Each fetch
  // comes before a barrier, or the compiler would put it off until it is needed.
  share_keys();
  [[dont_unroll]] for (int first_key = begin; first_key < end; first_key += TILE_DEPTH) {
    fetch_values(first_key);
    barrier();
    Scores scores[RUNS][OWN_ROWS];
    find_scores(first_key, scores);
    share_values();
    fetch_keys(first_key + TILE_DEPTH < end ? first_key + TILE_DEPTH : first_key);
    barrier();
    add_values(scores);
    share_keys();
  }

  UNROLL for (int i = 0; i < OWN_ROWS; ++i) sum_total(i);
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
    [[unroll]] for (int part = 0; part < BANDS * 2; ++part) {
      vec4 four;
      [[unroll]] for (int n = 0; n < 4; ++n) four[n] = results[i / 2][part / 2][part % 2 * 2 + n / 2][i % 2 * 2 + n % 2];
      if (own_row + i * 8 < ROWS) deliver(own_row + i * 8, part / 2 * 8 + MEMBER * 2 + part % 2, four, largest[i], total[i]);
    }
  }
  join_shares();
}
