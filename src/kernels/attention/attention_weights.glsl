// What the kernels that keep scores in registers have in common. Keys are dealt out so that a thread
// holds the scores of eight neighbours, which are then, as they lie, an operand for the product with
// the values.

const int OWN_ROWS = TILE_ROWS / ROW_UNITS / 8;
const int STEPS = (DEPTH + 31) / 32;

int own_row;
uvec4 queries[STEPS][OWN_ROWS];
float largest[OWN_ROWS], total[OWN_ROWS];

// Keys past the end repeat the last one, and are masked.
int last_key_for(int key) { return KEYS % TILE_DEPTH == 0 ? key : min(key, KEYS - 1); }
bool is_in_head(int vector, int size, int multiple) { return size % multiple == 0 || vector * 8 < size; }
// Of 32 keys or columns, the one that this thread gives to fragment `j`.
int dealt(int j) { return (QUAD >> 1) * 8 + j * 2 + (QUAD & 1); }

// Element `j` of two vectors, side by side.
uint paired(uvec4 first, uvec4 second, int j) {
  uint low = first[j / 2], high = second[j / 2];
  return j % 2 == 0 ? low & 0xffffu | high << 16 : low >> 16 | high & 0xffff0000u;
}

void load_queries() {
  own_row = first_row + DIVIDE_REST(UNIT, ROW_UNITS) * OWN_ROWS * 8 + QUAD;
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
    [[unroll]] for (int step = 0; step < STEPS; ++step) {
      int vector = step * 4 + MEMBER;
      queries[step][i] = is_in_head(vector, DEPTH, 32) ? load_0(batch, min(own_row + i * 8, ROWS - 1), vector) : uvec4(0);
    }
    largest[i] = NO_SCORE, total[i] = 0.0;
  }
}

// Of one row and this thread's eight keys.
struct Scores {
  float of[8];
  uint filled;
};

Scores start_scores(int i, int own_key) {
  Scores scores;
#if HAS_BIAS
  int row = min(own_row + i * 8, ROWS - 1), vector = DIVIDE(last_key_for(own_key), 8);
  load_bias(batch, row, vector, scores.of);
#endif
#if HAS_FILLS
  scores.filled = load_filled(batch, row, vector);
#endif
  return scores;
}

void add_score(inout Scores scores, int key, float product) {
  if (HAS_FILLS != 0 && (scores.filled >> key & 1u) != 0u) return;
  scores.of[key] = HAS_BIAS != 0 ? product * SCALE + scores.of[key] : product * SCALE;
}

void mask(inout Scores scores, int i, int own_key) {
  int visible = CAUSAL ? min(end, own_row + i * 8 + 1) : end;
  [[unroll]] for (int n = 0; n < 8; ++n) {
    if ((CAUSAL || KEYS % TILE_DEPTH != 0) && own_key + n >= visible) scores.of[n] = -INFINITY;
  }
}

float largest_of(Scores scores, float so_far) {
  [[unroll]] for (int n = 0; n < 8; ++n) so_far = max(so_far, scores.of[n]);
  return so_far;
}

// Raises the row's largest score, and gives the factor by which all that came before shrinks.
float raise_largest(int i, float own) {
  own = max(own, from_member(own, 1));
  own = max(own, from_member(own, 2));
  float decay = exp(largest[i] - own);
  largest[i] = own, total[i] *= decay;
  return decay;
}

uvec4 weigh(int i, Scores scores) {
  uvec4 weights;
  [[unroll]] for (int n = 0; n < 4; ++n) {
    vec2 two = exp(vec2(scores.of[2 * n], scores.of[2 * n + 1]) - largest[i]);
    total[i] += two.x + two.y;
    weights[n] = pack_operands(two);
  }
  return weights;
}

void sum_total(int i) {
  total[i] += from_member(total[i], 1);
  total[i] += from_member(total[i], 2);
}
