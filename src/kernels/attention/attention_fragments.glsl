// Attention with queries, scores and results in registers. A unit takes its rows through every
// DEPTH_UNITS-th block of 32 keys, and the units' results are merged at the end.
//
// Generated: as for attention.glsl.

const int BANDS = (COLUMNS + 63) / 64;  // of the values' columns
const int STRIDE = BANDS * 16 + 1;

// After a row's results come its largest score and its total weight.
shared vec4 staged[DEPTH_UNITS * TILE_ROWS * STRIDE];

uvec4 keys[STEPS][4];
Sums results[OWN_ROWS / 2][BANDS][8];

void fetch_keys(int first_key) {
  [[unroll]] for (int step = 0; step < STEPS; ++step) {
    [[unroll]] for (int j = 0; j < 4; ++j) {
      int key = last_key_for(first_key + dealt(j)), vector = step * 4 + MEMBER;
      keys[step][j] = is_in_head(vector, DEPTH, 32) ? load_1(batch, key, vector) : uvec4(0);
    }
  }
}

void take_block(int first_key, bool is_last) {
  int own_key = first_key + MEMBER * 8;
  uvec4 values[BANDS][8];
  [[unroll]] for (int band = 0; band < BANDS; ++band) {
    [[unroll]] for (int n = 0; n < 8; ++n) {
      int vector = band * 8 + QUAD;
      values[band][n] = is_in_head(vector, COLUMNS, 64) ? load_2(batch, last_key_for(own_key + n), vector) : uvec4(0);
    }
  }
  Scores scores[OWN_ROWS];
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) scores[i] = start_scores(i, own_key);
  UNROLL for (int i = 0; i < OWN_ROWS / 2; ++i) {
    UNROLL for (int j = 0; j < 4; j += 2) {
      Sums left = Sums(0.0), right = Sums(0.0);
      UNROLL for (int step = 0; step < STEPS; ++step) MULTIPLY_TWO(queries[step], i, keys[step][j], keys[step][j + 1], left, right);
      [[unroll]] for (int n = 0; n < 4; ++n) {
        add_score(scores[2 * i + n / 2], 2 * j + n % 2, left[n]);
        add_score(scores[2 * i + n / 2], 2 * j + 2 + n % 2, right[n]);
      }
    }
  }
  if (!is_last) fetch_keys(first_key + TILE_DEPTH);

  uvec4 weights[OWN_ROWS];
  UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
    mask(scores[i], i, own_key);
    float decay = raise_largest(i, largest_of(scores[i], largest[i]));
    [[unroll]] for (int j = 0; j < BANDS * 16; ++j) results[i / 2][j / 16][j / 2 % 8][i % 2 * 2 + j % 2] *= decay;
    weights[i] = weigh(i, scores[i]);
  }
  UNROLL for (int j = 0; j < BANDS * 8; j += 2) {
    uvec4 left, right;
    [[unroll]] for (int n = 0; n < 4; ++n) {
      left[n] = paired(values[j / 8][2 * n], values[j / 8][2 * n + 1], j % 8);
      right[n] = paired(values[j / 8][2 * n], values[j / 8][2 * n + 1], j % 8 + 1);
    }
    UNROLL for (int i = 0; i < OWN_ROWS / 2; ++i) {
      MULTIPLY_TWO(weights, i, left, right, results[i][j / 8][j % 8], results[i][j / 8][j % 8 + 1]);
    }
  }
}

void stage(int depth_unit) {
  UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
    sum_total(i);
    int start = (depth_unit * TILE_ROWS + own_row - first_row + i * 8) * STRIDE;
    if (MEMBER == 0) staged[start + BANDS * 16] = vec4(largest[i], total[i], 0.0, 0.0);
    [[unroll]] for (int part = 0; part < BANDS * 4; ++part) {
      vec4 four;
      [[unroll]] for (int n = 0; n < 4; ++n) four[n] = results[i / 2][part / 4][part % 2 * 4 + n][i % 2 * 2 + part / 2 % 2];
      staged[start + part / 4 * 16 + MEMBER * 4 + part % 4] = four;
    }
  }
  barrier();
}

void merge(int row, int four) {
  float overall = NO_SCORE, weight = 0.0;
  vec4 merged = vec4(0.0);
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    overall = max(overall, staged[(unit * TILE_ROWS + row) * STRIDE + BANDS * 16].x);
  }
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    int start = (unit * TILE_ROWS + row) * STRIDE;
    float scale = exp(staged[start + BANDS * 16].x - overall);
    weight += scale * staged[start + BANDS * 16].y;
    merged += scale * staged[start + four];
  }
  deliver(first_row + row, four, merged, overall, weight);
}

void main() {
  int depth_unit = DIVIDE(UNIT, ROW_UNITS);
  find_queries();
  fetch_keys(depth_unit * 32);  // Most start there, and need not wait to know it.
  load_queries();
  [[unroll]] for (int i = 0; i < OWN_ROWS / 2; ++i) {
    [[unroll]] for (int j = 0; j < BANDS * 8; ++j) results[i][j / 8][j % 8] = Sums(0.0);
  }
  if (!find_keys()) return;
  if (begin != 0) fetch_keys(begin + depth_unit * 32);
  int first = begin;
  [[dont_unroll]] do {
    take_block(first + depth_unit * 32, first + TILE_DEPTH >= end);
    first += TILE_DEPTH;
  } while (first < end);

  stage(depth_unit);
  [[dont_unroll]] for (int item = THREAD; item < min(TILE_ROWS, ROWS - first_row) * FOURS; item += THREADS) {
    merge(DIVIDE(item, FOURS), DIVIDE_REST(item, FOURS));
  }
  join_shares();
}
