// Attention for one query, as in decoding. Its time goes to waiting for memory and for its own code, so
// it has one short loop, in which keys and values arrive together. TEAM threads have a vector each of
// OPERAND_LANES keys and their values.
//
// Generated: load_N gives 16 bytes of the query (0), a key (1) or a value (2). The rest is as for
// attention.glsl.

#define TEAM TILE_COLUMNS
#define FOR_LANES(n) [[unroll]] for (int n = 0; n < OPERAND_LANES; ++n)
#define ACROSS(first, end, statement) [[unroll]] for (int distance = first; distance < end; distance *= 2) statement
const int UNITS = THREADS / UNIT_THREADS;
const int STRIDE = TEAM * OPERAND_LANES / 4 + 1;

// After a unit's results come its largest score and its total weight.
shared vec4 staged[UNITS * STRIDE];

uvec4 keys[OPERAND_LANES], values[OPERAND_LANES];
float bias[OPERAND_LANES];
uint filled;
int part;

bool has_part(int width) { return width >= TEAM * OPERAND_LANES || part * OPERAND_LANES < width; }

void fetch(int own_key) {
  FOR_LANES(n) keys[n] = has_part(DEPTH) ? load_1(batch, min(own_key + n, KEYS - 1), part) : uvec4(0);
  FOR_LANES(n) values[n] = has_part(COLUMNS) ? load_2(batch, min(own_key + n, KEYS - 1), part) : uvec4(0);
  int vector = DIVIDE(min(own_key, KEYS - 1), OPERAND_LANES);
#if HAS_BIAS
  load_bias(batch, first_row, vector, bias);
#endif
#if HAS_FILLS
  filled = load_filled(batch, first_row, vector);
#endif
}

float query[OPERAND_LANES], results[OPERAND_LANES];
float largest = NO_SCORE, total = 0.0;

void take_keys(int own_key) {
  float scores[OPERAND_LANES], before = largest;
  FOR_LANES(n) {
    float score = 0.0;
    FOR_LANES(k) score = fma(query[k], lane_of(keys[n], k), score);
    ACROSS(1, TEAM, score += subgroupShuffleXor(score, distance));
    score = HAS_FILLS != 0 && (filled >> n & 1u) != 0u ? 0.0 : score * SCALE;
    if (HAS_BIAS != 0) score += bias[n];
    scores[n] = own_key + n < (CAUSAL ? min(KEYS, first_row + 1) : KEYS) ? score : -INFINITY;
    largest = max(largest, scores[n]);
  }
  ACROSS(TEAM, UNIT_THREADS, largest = max(largest, subgroupShuffleXor(largest, distance)));
  // A block is summed by itself, or a long row would round each term to the total.
  float decay = exp(before - largest), weight = 0.0, sums[OPERAND_LANES];
  FOR_LANES(k) sums[k] = 0.0;
  FOR_LANES(n) {
    float own = exp(scores[n] - largest);
    weight += own;
    FOR_LANES(k) sums[k] = fma(own, lane_of(values[n], k), sums[k]);
  }
  total = fma(total, decay, weight);
  FOR_LANES(k) results[k] = fma(results[k], decay, sums[k]);
}

void stage() {
  ACROSS(TEAM, UNIT_THREADS, total += subgroupShuffleXor(total, distance));
  FOR_LANES(k) ACROSS(TEAM, UNIT_THREADS, results[k] += subgroupShuffleXor(results[k], distance));
  int start = DIVIDE(THREAD, UNIT_THREADS) * STRIDE, member = DIVIDE_REST(THREAD, UNIT_THREADS);
  if (member == 0) staged[start + STRIDE - 1] = vec4(largest, total, 0.0, 0.0);
  [[unroll]] for (int k = 0; k < OPERAND_LANES; k += 4) {
    if (member < TEAM) staged[start + (part * OPERAND_LANES + k) / 4] = vec4(results[k], results[k + 1], results[k + 2], results[k + 3]);
  }
  barrier();
}

void merge(int four) {
  float overall = NO_SCORE, weight = 0.0;
  vec4 merged = vec4(0.0);
  [[unroll]] for (int unit = 1; unit <= UNITS; ++unit) overall = max(overall, staged[unit * STRIDE - 1].x);
  [[unroll]] for (int unit = 1; unit <= UNITS; ++unit) {
    float scale = exp(staged[unit * STRIDE - 1].x - overall);
    weight += scale * staged[unit * STRIDE - 1].y;
    merged += scale * staged[(unit - 1) * STRIDE + four];
  }
  deliver(first_row, four, merged, overall, weight);
}

void main() {
  find_queries();
  part = DIVIDE_REST(THREAD, TEAM);
  int offset = DIVIDE(THREAD, TEAM) * OPERAND_LANES;
  // Most start there, and need not wait to know it. A compiler would put these loads off until after any
  // branch, so there is none before the loop.
  fetch(offset);
  uvec4 words = has_part(DEPTH) ? load_0(batch, first_row, part) : uvec4(0);
  bool has_keys = find_keys();
  FOR_LANES(k) query[k] = lane_of(words, k), results[k] = 0.0;
  [[dont_unroll]] for (int first = 0;;) {
    if (first >= begin) take_keys(first + offset);
    first = max(first + TILE_DEPTH, begin);
    if (first >= end) break;
    fetch(first + offset);
  }
  if (!has_keys) return;

  stage();
  [[dont_unroll]] for (int four = THREAD; four < FOURS; four += THREADS) merge(four);
  join_shares();
}
