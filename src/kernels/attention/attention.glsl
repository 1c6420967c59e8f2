// Attention for one tile of queries, over blocks of keys, with a running softmax: the scores are
// never stored in full.
//
// Generated: load_0, load_1 and load_2 give 16 bytes of a query, a key or a value; load_bias gives
// the bias for OPERAND_LANES keys, and load_filled a bit for each whose score is the bias alone;
// finish runs the epilogue. SHARING threads share each query.

#define TILE_KEYS TILE_DEPTH
#define SHARING TILE_COLUMNS
const int QUERY_VECTORS = PADDED_DEPTH / OPERAND_LANES;
const int VALUE_VECTORS = PADDED_COLUMNS / OPERAND_LANES;
const int QUERY_STRIDE = QUERY_VECTORS + 1;
const int VALUE_STRIDE = VALUE_VECTORS + 1;
const int WEIGHT_STRIDE = TILE_KEYS / OPERAND_LANES + 1;
const int KEY_ITEMS = TILE_KEYS / OPERAND_LANES / SHARING;
const int RESULT_ITEMS = (PADDED_COLUMNS / 4 + SHARING - 1) / SHARING;
const int QUERY_LOADS = (TILE_ROWS * QUERY_VECTORS + THREADS - 1) / THREADS;
const int KEY_LOADS = (TILE_KEYS * QUERY_VECTORS + THREADS - 1) / THREADS;
const int VALUE_LOADS = (TILE_KEYS * VALUE_VECTORS + THREADS - 1) / THREADS;

shared uvec4 queries[TILE_ROWS * QUERY_STRIDE];
shared uvec4 block[TILE_KEYS * (QUERY_STRIDE > VALUE_STRIDE ? QUERY_STRIDE : VALUE_STRIDE)];  // keys, then values
shared uvec4 weights[TILE_ROWS * WEIGHT_STRIDE];

int thread, batch, first_row, local_row, part;
uvec4 fetched_keys[KEY_LOADS], fetched_values[VALUE_LOADS];
float bias[KEY_ITEMS][OPERAND_LANES];
uint filled[KEY_ITEMS];

#if MATRIX_UNITS
#define FRAGMENT(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, use>
#define Sums FRAGMENT(float, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator)
const int ROW_FRAGMENTS = TILE_ROWS / FRAGMENT_M;
const int PRODUCT_STRIDE = (TILE_KEYS > PADDED_COLUMNS ? TILE_KEYS : PADDED_COLUMNS) / 4 + 2;
shared uvec4 products[TILE_ROWS * PRODUCT_STRIDE];

// products = left times the keys transposed, or times the values. Subgroups take turns at columns.
#define MULTIPLY(left, LEFT_STRIDE, DEPTH_, COLUMNS_, RIGHT_AT, RIGHT_STRIDE, RIGHT_LAYOUT)              \
  [[unroll]] for (int first = 0; first < COLUMNS_; first += THREADS / UNIT_THREADS * FRAGMENT_N) {       \
    int n = first + int(gl_SubgroupID) * FRAGMENT_N;                                                     \
    if (n >= COLUMNS_) continue;                                                                         \
    Sums sums[ROW_FRAGMENTS];                                                                            \
    [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) sums[i] = Sums(0.0);                              \
    [[unroll]] for (int k = 0; k < DEPTH_; k += FRAGMENT_K) {                                            \
      FRAGMENT(float16_t, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB) b;                                      \
      coopMatLoad(b, block, RIGHT_AT, RIGHT_STRIDE, RIGHT_LAYOUT);                                       \
      [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) {                                               \
        FRAGMENT(float16_t, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA) a;                                    \
        coopMatLoad(a, left, i * FRAGMENT_M * LEFT_STRIDE + k / 8, LEFT_STRIDE,                          \
                    gl_CooperativeMatrixLayoutRowMajor);                                                 \
        sums[i] = coopMatMulAdd(a, b, sums[i]);                                                          \
      }                                                                                                  \
    }                                                                                                    \
    [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) {                                                 \
      coopMatStore(sums[i], products, i * FRAGMENT_M * PRODUCT_STRIDE + DIVIDE(n, 4), PRODUCT_STRIDE,    \
                   gl_CooperativeMatrixLayoutRowMajor);                                                  \
    }                                                                                                    \
  }                                                                                                      \
  barrier();

void multiply_keys() {
  MULTIPLY(queries, QUERY_STRIDE, PADDED_DEPTH, TILE_KEYS, n * QUERY_STRIDE + k / 8, QUERY_STRIDE,
           gl_CooperativeMatrixLayoutColumnMajor)
}
void multiply_values() {
  MULTIPLY(weights, WEIGHT_STRIDE, TILE_KEYS, PADDED_COLUMNS, k * VALUE_STRIDE + DIVIDE(n, 8), VALUE_STRIDE,
           gl_CooperativeMatrixLayoutRowMajor)
}
vec4 four_scores(int group) { return uintBitsToFloat(products[local_row * PRODUCT_STRIDE + group]); }
vec4 four_results(int group) { return four_scores(group); }
uvec4 pack_weights(float w[8]) {
  return uvec4(pack_operands(vec2(w[0], w[1])), pack_operands(vec2(w[2], w[3])),
               pack_operands(vec2(w[4], w[5])), pack_operands(vec2(w[6], w[7])));
}

// The largest, or the sum, of `x` over the threads of one query.
float across_query(float x, bool largest) {
  [[unroll]] for (int distance = 1; distance < SHARING; distance *= 2) {
    float other = subgroupShuffleXor(x, distance);
    x = largest ? max(x, other) : x + other;
  }
  return x;
}

#else
shared float partials[THREADS];

void multiply_keys() {}
void multiply_values() {}
vec4 four_scores(int group) {
  vec4 scores = vec4(0.0);
  for (int vector = 0; vector < QUERY_VECTORS; ++vector) {
    vec4 query = uintBitsToFloat(queries[local_row * QUERY_STRIDE + vector]);
    [[unroll]] for (int i = 0; i < 4; ++i) {
      scores[i] += dot(query, uintBitsToFloat(block[(group * 4 + i) * QUERY_STRIDE + vector]));
    }
  }
  return scores;
}
vec4 four_results(int group) {
  vec4 results = vec4(0.0);
  for (int key = 0; key < TILE_KEYS; key += 4) {
    vec4 w = uintBitsToFloat(weights[local_row * WEIGHT_STRIDE + key / 4]);
    [[unroll]] for (int i = 0; i < 4; ++i) results += w[i] * uintBitsToFloat(block[(key + i) * VALUE_STRIDE + group]);
  }
  return results;
}
uvec4 pack_weights(float w[4]) { return floatBitsToUint(vec4(w[0], w[1], w[2], w[3])); }

float across_query(float x, bool largest) {
  partials[thread] = x;
  barrier();
  x = partials[local_row * SHARING];
  [[unroll]] for (int i = 1; i < SHARING; ++i) {
    float other = partials[local_row * SHARING + i];
    x = largest ? max(x, other) : x + other;
  }
  return x;
}
#endif

// Runs `statement` for this thread's share of `ROWS_` rows of `VECTORS_` vectors.
#define FOR_SHARE(LOADS, ROWS_, VECTORS_, statement)                                             \
  [[unroll]] for (int i = 0; i < LOADS; ++i) {                                                   \
    int row = DIVIDE(thread + i * THREADS, VECTORS_), vector = DIVIDE_REST(thread + i * THREADS, VECTORS_); \
    if (ROWS_ * VECTORS_ % THREADS == 0 || row < ROWS_) { statement; }                           \
  }

// Keys past the end repeat the last one, and are masked.
void fetch(int first_key) {
  FOR_SHARE(KEY_LOADS, TILE_KEYS, QUERY_VECTORS,
            fetched_keys[i] = vector * OPERAND_LANES < DEPTH ? load_1(batch, min(first_key + row, KEYS - 1), vector) : uvec4(0))
  FOR_SHARE(VALUE_LOADS, TILE_KEYS, VALUE_VECTORS,
            fetched_values[i] = vector * OPERAND_LANES < COLUMNS ? load_2(batch, min(first_key + row, KEYS - 1), vector) : uvec4(0))
#if HAS_BIAS
  [[unroll]] for (int i = 0; i < KEY_ITEMS; ++i) {
    int row = min(first_row + local_row, ROWS - 1);
    int vector = min(DIVIDE(first_key, OPERAND_LANES) + part + i * SHARING, DIVIDE(KEYS - 1, OPERAND_LANES));
    load_bias(batch, row, vector, bias[i]);
#if HAS_FILLS
    filled[i] = load_filled(batch, row, vector);
#endif
  }
#endif
}

void main() {
  thread = THREAD;
  int down = DIVIDE(ROWS + TILE_ROWS - 1, TILE_ROWS);
  batch = DIVIDE(GROUP, down);
  first_row = DIVIDE_REST(GROUP, down) * TILE_ROWS;
  local_row = DIVIDE(thread, SHARING);
  part = DIVIDE_REST(thread, SHARING);

  fetch(0);
  FOR_SHARE(QUERY_LOADS, TILE_ROWS, QUERY_VECTORS,
            queries[row * QUERY_STRIDE + vector] =
                vector * OPERAND_LANES < DEPTH ? load_0(batch, min(first_row + row, ROWS - 1), vector) : uvec4(0))

  // Finite, so that a row that is masked so far needs no case of its own.
  float largest = -3.4028234663852886e38, total = 0.0;
  vec4 results[RESULT_ITEMS];
  [[unroll]] for (int i = 0; i < RESULT_ITEMS; ++i) results[i] = vec4(0.0);
  int visible = CAUSAL ? min(KEYS, first_row + local_row + 1) : KEYS;
  int end = keys_to_visit(batch, first_row);

  [[dont_unroll]] for (int first_key = 0; first_key < end; first_key += TILE_KEYS) {
    FOR_SHARE(KEY_LOADS, TILE_KEYS, QUERY_VECTORS, block[row * QUERY_STRIDE + vector] = fetched_keys[i])
    barrier();
    multiply_keys();

    float scores[KEY_ITEMS][OPERAND_LANES];
    float previous = largest;
    [[unroll]] for (int i = 0; i < KEY_ITEMS; ++i) {
      int key = (part + i * SHARING) * OPERAND_LANES;
      [[unroll]] for (int lane = 0; lane < OPERAND_LANES; lane += 4) {
        vec4 four = four_scores(DIVIDE(key + lane, 4)) * SCALE;
        [[unroll]] for (int n = 0; n < 4; ++n) {
#if HAS_FILLS
          if ((filled[i] >> lane + n & 1u) != 0u) four[n] = 0.0;
#endif
          float score = four[n] + (HAS_BIAS != 0 ? bias[i][lane + n] : 0.0);
          scores[i][lane + n] = first_key + key + lane + n < visible ? score : -INFINITY;
          largest = max(largest, scores[i][lane + n]);
        }
      }
    }
    largest = across_query(largest, true);  // By now, every thread is done with the keys.
    FOR_SHARE(VALUE_LOADS, TILE_KEYS, VALUE_VECTORS, block[row * VALUE_STRIDE + vector] = fetched_values[i])
    if (first_key + TILE_KEYS < end) fetch(first_key + TILE_KEYS);

    float decay = exp(previous - largest);
    total *= decay;
    [[unroll]] for (int i = 0; i < KEY_ITEMS; ++i) {
      [[unroll]] for (int lane = 0; lane < OPERAND_LANES; ++lane) {
        scores[i][lane] = exp(scores[i][lane] - largest);
        total += scores[i][lane];
      }
      weights[local_row * WEIGHT_STRIDE + part + i * SHARING] = pack_weights(scores[i]);
    }
    barrier();
    multiply_values();
    [[unroll]] for (int i = 0; i < RESULT_ITEMS; ++i) {
      int group = min(part + i * SHARING, PADDED_COLUMNS / 4 - 1);
      results[i] = results[i] * decay + four_results(group);
    }
    if (MATRIX_UNITS == 0) barrier();
  }

  total = across_query(total, false);
  float scale = total == 0.0 ? 0.0 : 1.0 / total;
  [[unroll]] for (int i = 0; i < RESULT_ITEMS; ++i) {
    [[unroll]] for (int lane = 0; lane < 4; lane += LANES) {
      int column = (part + i * SHARING) * 4 + lane;
      float values[LANES];
      [[unroll]] for (int n = 0; n < LANES; ++n) values[n] = results[i][lane + n] * scale;
      if (first_row + local_row < ROWS && column < COLUMNS) finish(batch, first_row + local_row, DIVIDE(column, LANES), values);
    }
  }
}
