// Attention with queries, scores and results in registers. A unit takes its rows through every
// DEPTH_UNITS-th block of 32 keys, and the units' results are merged at the end.
//
// Generated: as for attention.glsl. Keys are dealt out so that a thread holds the scores of eight
// neighbours, which are then, as they lie, an operand for the product with the values.

const int OWN_ROWS = TILE_ROWS / ROW_UNITS / 8;
const int STEPS = (DEPTH + 31) / 32;
const int BANDS = (COLUMNS + 63) / 64;  // of the values' columns
const int STRIDE = BANDS * 16 + 1;

// After a row's results come its largest score and its total weight.
shared vec4 staged[DEPTH_UNITS * TILE_ROWS * STRIDE];

int batch, first_row, own_row, end;
uvec4 queries[STEPS][OWN_ROWS], keys[STEPS][4];
Sums results[OWN_ROWS / 2][BANDS][8];
float largest[OWN_ROWS], total[OWN_ROWS];

// Keys past the end repeat the last one, and are masked.
int last_key_for(int key) { return KEYS % TILE_DEPTH == 0 ? key : min(key, KEYS - 1); }
bool is_in_head(int vector, int size, int multiple) { return size % multiple == 0 || vector * 8 < size; }

void fetch_keys(int first_key) {
  [[unroll]] for (int step = 0; step < STEPS; ++step) {
    [[unroll]] for (int j = 0; j < 4; ++j) {
      int key = last_key_for(first_key + (QUAD >> 1) * 8 + j * 2 + (QUAD & 1)), vector = step * 4 + MEMBER;
      keys[step][j] = is_in_head(vector, DEPTH, 32) ? load_1(batch, key, vector) : uvec4(0);
    }
  }
}

// Element `j` of two vectors, side by side.
uint paired(uvec4 first, uvec4 second, int j) {
  uint low = first[j / 2], high = second[j / 2];
  return j % 2 == 0 ? low & 0xffffu | high << 16 : low >> 16 | high & 0xffff0000u;
}

// Turns the scores of one row into weights, and scales down what came before.
uvec4 weigh(int i, float scores[8], int own_key) {
  int visible = CAUSAL ? min(end, own_row + i * 8 + 1) : end;
  float previous = largest[i];
  [[unroll]] for (int n = 0; n < 8; ++n) {
    if ((CAUSAL || KEYS % TILE_DEPTH != 0) && own_key + n >= visible) scores[n] = -INFINITY;
    largest[i] = max(largest[i], scores[n]);
  }
  largest[i] = max(largest[i], from_member(largest[i], 1));
  largest[i] = max(largest[i], from_member(largest[i], 2));
  float decay = exp(previous - largest[i]);
  total[i] *= decay;
  [[unroll]] for (int j = 0; j < BANDS * 16; ++j) results[i / 2][j / 16][j / 2 % 8][i % 2 * 2 + j % 2] *= decay;
  uvec4 weights;
  [[unroll]] for (int n = 0; n < 4; ++n) {
    vec2 two = exp(vec2(scores[2 * n], scores[2 * n + 1]) - largest[i]);
    total[i] += two.x + two.y;
    weights[n] = pack_operands(two);
  }
  return weights;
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
  float scores[OWN_ROWS][8];
  uint filled[OWN_ROWS];
#if HAS_BIAS
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
    int row = min(own_row + i * 8, ROWS - 1), vector = DIVIDE(last_key_for(own_key), 8);
    load_bias(batch, row, vector, scores[i]);
#if HAS_FILLS
    filled[i] = load_filled(batch, row, vector);
#endif
  }
#endif
  UNROLL for (int i = 0; i < OWN_ROWS / 2; ++i) {
    UNROLL for (int j = 0; j < 4; ++j) {
      Sums sums = Sums(0.0);
      UNROLL for (int step = 0; step < STEPS; ++step) sums = MULTIPLY_VECTORS(queries[step], i, keys[step][j], sums);
      [[unroll]] for (int n = 0; n < 4; ++n) {
        int row = 2 * i + n / 2, key = 2 * j + n % 2;
#if HAS_FILLS
        if ((filled[row] >> key & 1u) != 0u) continue;
#endif
        scores[row][key] = HAS_BIAS != 0 ? sums[n] * SCALE + scores[row][key] : sums[n] * SCALE;
      }
    }
  }
  if (!is_last) fetch_keys(first_key + TILE_DEPTH);

  uvec4 weights[OWN_ROWS];
  UNROLL for (int i = 0; i < OWN_ROWS; ++i) weights[i] = weigh(i, scores[i], own_key);
  UNROLL for (int j = 0; j < BANDS * 8; ++j) {
    uvec4 column;
    [[unroll]] for (int n = 0; n < 4; ++n) column[n] = paired(values[j / 8][2 * n], values[j / 8][2 * n + 1], j % 8);
    UNROLL for (int i = 0; i < OWN_ROWS / 2; ++i) {
      results[i][j / 8][j % 8] = MULTIPLY_VECTORS(weights, i, column, results[i][j / 8][j % 8]);
    }
  }
}

void stage(int depth_unit) {
  UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
    total[i] += from_member(total[i], 1);
    total[i] += from_member(total[i], 2);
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
  float overall = -3.4028234663852886e38, weight = 0.0;
  vec4 merged = vec4(0.0);
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    overall = max(overall, staged[(unit * TILE_ROWS + row) * STRIDE + BANDS * 16].x);
  }
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    int start = (unit * TILE_ROWS + row) * STRIDE;
    float share = exp(staged[start + BANDS * 16].x - overall);
    weight += share * staged[start + BANDS * 16].y;
    merged += share * staged[start + four];
  }
  merged *= weight == 0.0 ? 0.0 : 1.0 / weight;
  [[unroll]] for (int lane = 0; lane < 4; lane += LANES) {
    float values[LANES];
    [[unroll]] for (int n = 0; n < LANES; ++n) values[n] = merged[lane + n];
    if (four * 4 + lane < COLUMNS) finish(batch, first_row + row, DIVIDE(four * 4 + lane, LANES), values);
  }
}

void main() {
  int down = DIVIDE(ROWS + TILE_ROWS - 1, TILE_ROWS), depth_unit = DIVIDE(UNIT, ROW_UNITS);
  batch = DIVIDE(GROUP, down);
  first_row = DIVIDE_REST(GROUP, down) * TILE_ROWS;
  own_row = first_row + DIVIDE_REST(UNIT, ROW_UNITS) * OWN_ROWS * 8 + QUAD;

  fetch_keys(depth_unit * 32);
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
    [[unroll]] for (int step = 0; step < STEPS; ++step) {
      int vector = step * 4 + MEMBER;
      queries[step][i] = is_in_head(vector, DEPTH, 32) ? load_0(batch, min(own_row + i * 8, ROWS - 1), vector) : uvec4(0);
    }
    // Finite, so that a row that is masked so far needs no case of its own.
    largest[i] = -3.4028234663852886e38, total[i] = 0.0;
    [[unroll]] for (int j = 0; j < BANDS * 8; ++j) results[i / 2][j / 8][j % 8] = Sums(0.0);
  }
  end = keys_to_visit(batch, first_row);
  // There is always a first block, so its loads need not wait for `end`.
  int first = 0;
  [[dont_unroll]] do {
    take_block(first + depth_unit * 32, first + TILE_DEPTH >= end);
    first += TILE_DEPTH;
  } while (first < end);

  stage(depth_unit);
  const int FOURS = (COLUMNS + 3) / 4;
  [[dont_unroll]] for (int item = THREAD; item < min(TILE_ROWS, ROWS - first_row) * FOURS; item += THREADS) {
    merge(DIVIDE(item, FOURS), DIVIDE_REST(item, FOURS));
  }
}
