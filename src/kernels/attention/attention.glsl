// Attention for one tile of queries, over blocks of keys, with a running softmax: the scores are
// never stored in full.
//
// Generated: fetch_N and ready_N give 16 bytes of a query (0), a key (1) or a value (2); load_bias
// gives the bias for OPERAND_LANES keys, and load_filled a bit for each whose score is the bias
// alone; finish runs the epilogue. SHARING threads share each query. With no matrix units a thread
// may have several queries, so that each key and value that it reads serves them all.
// A wide head may need more threads for its results than there are vectors of keys. Then SLICES
// threads have the same keys, and with no matrix units each multiplies a part of the depth.

#define TILE_KEYS TILE_DEPTH
#define SHARING TILE_COLUMNS
const int TEAMS = THREADS / SHARING;
const int QUERIES = TILE_ROWS / TEAMS;
const int QUERY_VECTORS = PADDED_DEPTH / OPERAND_LANES;
const int VALUE_VECTORS = PADDED_COLUMNS / OPERAND_LANES;
const int QUERY_STRIDE = QUERY_VECTORS + 1;
const int VALUE_STRIDE = VALUE_VECTORS + 1;
const int WEIGHT_STRIDE = TILE_KEYS / OPERAND_LANES + 1;
const int KEY_SHARING = SHARING < TILE_KEYS / OPERAND_LANES ? SHARING : TILE_KEYS / OPERAND_LANES;
const int SLICES = SHARING / KEY_SHARING;
const int KEY_ITEMS = TILE_KEYS / OPERAND_LANES / KEY_SHARING;
const int RESULT_ITEMS = (PADDED_COLUMNS / 4 + SHARING - 1) / SHARING;
const int QUERY_LOADS = (TILE_ROWS * QUERY_VECTORS + THREADS - 1) / THREADS;
const int KEY_LOADS = (TILE_KEYS * QUERY_VECTORS + THREADS - 1) / THREADS;
const int VALUE_LOADS = (TILE_KEYS * VALUE_VECTORS + THREADS - 1) / THREADS;

shared uvec4 queries[TILE_ROWS * QUERY_STRIDE];
shared uvec4 block[TILE_KEYS * (QUERY_STRIDE > VALUE_STRIDE ? QUERY_STRIDE : VALUE_STRIDE)];  // keys, then values
shared uvec4 weights[TILE_ROWS * WEIGHT_STRIDE];

int thread, team, part;
Fetched1 fetched_keys[KEY_LOADS];
Fetched2 fetched_values[VALUE_LOADS];
float bias[QUERIES][KEY_ITEMS][OPERAND_LANES], scores[QUERIES][KEY_ITEMS][OPERAND_LANES];
uint filled[QUERIES][KEY_ITEMS];
vec4 results[QUERIES][RESULT_ITEMS];

#define FOR_QUERIES [[unroll]] for (int q = 0; q < QUERIES; ++q)
#define FOR_KEY_ITEMS [[unroll]] for (int i = 0; i < KEY_ITEMS; ++i)
#define FOR_RESULT_ITEMS [[unroll]] for (int i = 0; i < RESULT_ITEMS; ++i)
int local_row(int q) { return team + q * TEAMS; }
int item_at(int i) { return part + i * SHARING; }
int keys_at(int i) { return SLICES == 1 ? item_at(i) : DIVIDE_REST(part, KEY_SHARING); }
int slice() { return SLICES == 1 ? 0 : DIVIDE(part, KEY_SHARING); }
int result_at(int i) { return PADDED_COLUMNS / 4 % SHARING == 0 ? item_at(i) : min(item_at(i), PADDED_COLUMNS / 4 - 1); }

#if MATRIX_UNITS
#define FRAGMENT(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, use>
#define Sums FRAGMENT(float, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator)
const int ROW_FRAGMENTS = TILE_ROWS / FRAGMENT_M;
const int PRODUCT_STRIDE = (TILE_KEYS > PADDED_COLUMNS ? TILE_KEYS : PADDED_COLUMNS) / 4 + 2;
shared uvec4 products[TILE_ROWS * PRODUCT_STRIDE];

// products = left times the keys transposed, or times the values. Subgroups take turns at columns.
// A compiler reads all the fragments of an unrolled loop first, so only a few steps are written out.
#define STEPS(DEPTH_) (DEPTH_ * ROW_FRAGMENTS <= (FEW_REGISTERS != 0 ? 64 : 128) ? DEPTH_ : FRAGMENT_K)
#define MULTIPLY(left, LEFT_STRIDE, DEPTH_, COLUMNS_, RIGHT_AT, RIGHT_STRIDE, RIGHT_LAYOUT)              \
  [[unroll]] for (int first = 0; first < COLUMNS_; first += THREADS / UNIT_THREADS * FRAGMENT_N) {       \
    int n = first + int(gl_SubgroupID) * FRAGMENT_N;                                                     \
    if (n >= COLUMNS_) continue;                                                                         \
    Sums sums[ROW_FRAGMENTS];                                                                            \
    [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) sums[i] = Sums(0.0);                              \
    [[dont_unroll]] for (int start = 0; start < DEPTH_; start += STEPS(DEPTH_))                          \
    [[unroll]] for (int step = 0; step < STEPS(DEPTH_); step += FRAGMENT_K) {                            \
      int k = start + step;                                                                              \
      FRAGMENT(Operand, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB) b;                                        \
      coopMatLoad(b, block, RIGHT_AT, RIGHT_STRIDE, RIGHT_LAYOUT);                                       \
      [[unroll]] for (int i = 0; i < ROW_FRAGMENTS; ++i) {                                               \
        FRAGMENT(Operand, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA) a;                                      \
        coopMatLoad(a, left, i * FRAGMENT_M * LEFT_STRIDE + DIVIDE(k, 8), LEFT_STRIDE,                   \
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

#define KEY_SLOT(key) (key)
vec4 four_products(int group) { return uintBitsToFloat(products[team * PRODUCT_STRIDE + group]); }

void find_scores() {
  MULTIPLY(queries, QUERY_STRIDE, PADDED_DEPTH, TILE_KEYS, n * QUERY_STRIDE + DIVIDE(k, 8), QUERY_STRIDE,
           gl_CooperativeMatrixLayoutColumnMajor)
  FOR_KEY_ITEMS {
    vec4 low = four_products(2 * keys_at(i)), high = four_products(2 * keys_at(i) + 1);
    scores[0][i] = float[](low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w);
  }
}
void add_values(float decay[QUERIES]) {
  MULTIPLY(weights, WEIGHT_STRIDE, TILE_KEYS, PADDED_COLUMNS, k * VALUE_STRIDE + DIVIDE(n, 8), VALUE_STRIDE,
           gl_CooperativeMatrixLayoutRowMajor)
  FOR_RESULT_ITEMS results[0][i] = results[0][i] * decay[0] + four_products(result_at(i));
}
uvec4 pack_weights(float w[8]) {
  return uvec4(pack_operands(vec2(w[0], w[1])), pack_operands(vec2(w[2], w[3])),
               pack_operands(vec2(w[4], w[5])), pack_operands(vec2(w[6], w[7])));
}

// The largest, or the sum, of each `x` over the threads of its query.
void across_queries(inout float x[QUERIES], bool largest) {
  [[unroll]] for (int distance = 1; distance < SHARING; distance *= 2) {
    float other = subgroupShuffleXor(x[0], distance);
    x[0] = largest ? max(x[0], other) : x[0] + other;
  }
}

#else
// A thread's four keys are kept apart, so that neighbouring threads read neighbouring rows.
#define KEY_SLOT(key) (DIVIDE_REST(key, 4) * (TILE_KEYS / 4) + DIVIDE(key, 4))
// How many turns of an inner loop are written out. A compiler that unrolls it whole reads all its
// operands first, and runs out of registers.
#define TURNS(items) (FEW_REGISTERS != 0 || QUERIES * (items) >= 8 ? 1 : 2)
const int KEY_TURNS = QUERY_VECTORS % 2 == 0 ? TURNS(KEY_ITEMS) : 1;
const int VALUE_TURNS = TURNS(RESULT_ITEMS);
shared float partials[TILE_ROWS * SHARING];
shared vec4 slices[SLICES > 1 ? TILE_ROWS * SHARING : 1];

void find_scores() {
  FOR_QUERIES FOR_KEY_ITEMS scores[q][i] = float[](0.0, 0.0, 0.0, 0.0);
  [[dont_unroll]] for (int first = slice() * KEY_TURNS; first < QUERY_VECTORS; first += SLICES * KEY_TURNS) {
    [[unroll]] for (int turn = 0; turn < KEY_TURNS; ++turn) {
      vec4 a[QUERIES];
      FOR_QUERIES a[q] = uintBitsToFloat(queries[local_row(q) * QUERY_STRIDE + first + turn]);
      FOR_KEY_ITEMS [[unroll]] for (int n = 0; n < 4; ++n) {
        vec4 b = uintBitsToFloat(block[(n * (TILE_KEYS / 4) + keys_at(i)) * QUERY_STRIDE + first + turn]);
        FOR_QUERIES scores[q][i][n] = fma(a[q].w, b.w, fma(a[q].z, b.z, fma(a[q].y, b.y, fma(a[q].x, b.x, scores[q][i][n]))));
      }
    }
  }
  if (SLICES == 1) return;
  FOR_QUERIES slices[local_row(q) * SHARING + part] = vec4(scores[q][0][0], scores[q][0][1], scores[q][0][2], scores[q][0][3]);
  barrier();
  FOR_QUERIES {
    vec4 sum = vec4(0.0);
    [[unroll]] for (int i = 0; i < SLICES; ++i) sum += slices[local_row(q) * SHARING + i * KEY_SHARING + keys_at(0)];
    scores[q][0] = float[](sum.x, sum.y, sum.z, sum.w);
  }
}
// A block is summed by itself, or a long row would round each term to the total.
void add_values(float decay[QUERIES]) {
  vec4 sums[QUERIES][RESULT_ITEMS];
  FOR_QUERIES FOR_RESULT_ITEMS sums[q][i] = vec4(0.0);
  [[dont_unroll]] for (int first = 0; first < TILE_KEYS / 4; first += VALUE_TURNS) {
    [[unroll]] for (int turn = 0; turn < VALUE_TURNS; ++turn) {
      vec4 w[QUERIES];
      FOR_QUERIES w[q] = uintBitsToFloat(weights[local_row(q) * WEIGHT_STRIDE + first + turn]);
      FOR_RESULT_ITEMS [[unroll]] for (int n = 0; n < 4; ++n) {
        vec4 value = uintBitsToFloat(block[((first + turn) * 4 + n) * VALUE_STRIDE + result_at(i)]);
        FOR_QUERIES sums[q][i] = fma(vec4(w[q][n]), value, sums[q][i]);
      }
    }
  }
  FOR_QUERIES FOR_RESULT_ITEMS results[q][i] = results[q][i] * decay[q] + sums[q][i];
  barrier();
}
uvec4 pack_weights(float w[4]) { return floatBitsToUint(vec4(w[0], w[1], w[2], w[3])); }

void across_queries(inout float x[QUERIES], bool largest) {
  FOR_QUERIES partials[local_row(q) * SHARING + part] = x[q];
  barrier();
  FOR_QUERIES {
    x[q] = partials[local_row(q) * SHARING];
    [[unroll]] for (int i = 1; i < SHARING; ++i) {
      float other = partials[local_row(q) * SHARING + i];
      x[q] = largest ? max(x[q], other) : x[q] + other;
    }
  }
}
#endif

// Runs `statement` for this thread's share of `ROWS_` rows of `VECTORS_` vectors.
#define FOR_SHARE(LOADS, ROWS_, VECTORS_, statement)                                             \
  [[unroll]] for (int i = 0; i < LOADS; ++i) {                                                   \
    int row = DIVIDE(thread + i * THREADS, VECTORS_), vector = DIVIDE_REST(thread + i * THREADS, VECTORS_); \
    if (ROWS_ * VECTORS_ % THREADS == 0 || row < ROWS_) { statement; }                           \
  }

// Keys past the end repeat the last one, and are masked. A head's padding is zeros.
#define KEY_AT batch, min(first_key + row, KEYS - 1), vector
#define IN_QUERY (DEPTH == PADDED_DEPTH || vector * OPERAND_LANES < DEPTH)
#define IN_VALUE (COLUMNS == PADDED_COLUMNS || vector * OPERAND_LANES < COLUMNS)

void fetch_keys(int first_key) {
  FOR_SHARE(KEY_LOADS, TILE_KEYS, QUERY_VECTORS, if (IN_QUERY) fetched_keys[i] = fetch_1(KEY_AT))
}
void fetch_values(int first_key) {
  FOR_SHARE(VALUE_LOADS, TILE_KEYS, VALUE_VECTORS, if (IN_VALUE) fetched_values[i] = fetch_2(KEY_AT))
#if HAS_BIAS
  FOR_QUERIES FOR_KEY_ITEMS {
    int row = min(first_row + local_row(q), ROWS - 1);
    int vector = min(DIVIDE(first_key, OPERAND_LANES) + keys_at(i), DIVIDE(KEYS - 1, OPERAND_LANES));
    load_bias(batch, row, vector, bias[q][i]);
#if HAS_FILLS
    filled[q][i] = load_filled(batch, row, vector);
#endif
  }
#endif
}

// Scales and masks the scores, and raises `largest` to the thread's own.
void finish_scores(int first_key, inout float largest[QUERIES]) {
  FOR_QUERIES FOR_KEY_ITEMS {
    int visible = CAUSAL ? min(KEYS, first_row + local_row(q) + 1) : KEYS;
    int remaining = visible - first_key - keys_at(i) * OPERAND_LANES;
    [[unroll]] for (int lane = 0; lane < OPERAND_LANES; ++lane) {
      float score = scores[q][i][lane] * SCALE;
#if HAS_FILLS
      if ((filled[q][i] >> lane & 1u) != 0u) score = 0.0;
#endif
#if HAS_BIAS
      score += bias[q][i][lane];
#endif
      scores[q][i][lane] = !CAUSAL && KEYS % TILE_KEYS == 0 || lane < remaining ? score : -INFINITY;
      largest[q] = max(largest[q], scores[q][i][lane]);
    }
  }
}

void main() {
  thread = THREAD;
  find_queries();
  team = DIVIDE(thread, SHARING);
  part = DIVIDE_REST(thread, SHARING);

  fetch_keys(0);  // Most start there, and need not wait to know it.
#define QUERY_AT batch, min(first_row + row, ROWS - 1), vector
  FOR_SHARE(QUERY_LOADS, TILE_ROWS, QUERY_VECTORS,
            queries[row * QUERY_STRIDE + vector] = IN_QUERY ? ready_0(QUERY_AT, fetch_0(QUERY_AT)) : uvec4(0))

  float largest[QUERIES], total[QUERIES];
  FOR_QUERIES {
    largest[q] = NO_SCORE;
    total[q] = 0.0;
    FOR_RESULT_ITEMS results[q][i] = vec4(0.0);
  }
  if (!find_keys()) return;
  if (begin != 0) fetch_keys(begin);

  // Values arrive while the keys are multiplied and the next keys while the values are, so that
  // they take turns in the registers.
  [[dont_unroll]] for (int first_key = begin; first_key < end; first_key += TILE_KEYS) {
    FOR_SHARE(KEY_LOADS, TILE_KEYS, QUERY_VECTORS,
              block[KEY_SLOT(row) * QUERY_STRIDE + vector] = IN_QUERY ? ready_1(KEY_AT, fetched_keys[i]) : uvec4(0))
    fetch_values(first_key);
    barrier();
    find_scores();
    float decay[QUERIES] = largest;
    finish_scores(first_key, largest);
    across_queries(largest, true);  // By now, every thread is done with the keys.
    FOR_SHARE(VALUE_LOADS, TILE_KEYS, VALUE_VECTORS,
              block[row * VALUE_STRIDE + vector] = IN_VALUE ? ready_2(KEY_AT, fetched_values[i]) : uvec4(0))
    if (first_key + TILE_KEYS < end) fetch_keys(first_key + TILE_KEYS);

    FOR_QUERIES {
      decay[q] = exp(decay[q] - largest[q]);
      total[q] *= decay[q];
      FOR_KEY_ITEMS {
        [[unroll]] for (int lane = 0; lane < OPERAND_LANES; ++lane) {
          scores[q][i][lane] = exp(scores[q][i][lane] - largest[q]);
          total[q] += scores[q][i][lane];
        }
        if (slice() == 0) weights[local_row(q) * WEIGHT_STRIDE + keys_at(i)] = pack_weights(scores[q][i]);
      }
    }
    barrier();
    add_values(decay);
  }

  FOR_QUERIES if (slice() != 0) total[q] = 0.0;
  across_queries(total, false);
  FOR_QUERIES FOR_RESULT_ITEMS {
    int row = first_row + local_row(q);
    if (row < ROWS) deliver(row, item_at(i), results[q][i], largest[q], total[q]);
  }
  join_shares();
}
