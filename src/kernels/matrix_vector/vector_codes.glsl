// A row times columns of low-bit weights, on the matrix units. Masked where they lie, codes are subnormal
// halves, so two take one instruction. A unit's 16 columns go in as the rows of the first fragment.
//
// Each member of a quad has a block of weights with its own step, so their sums must stay apart. The second
// fragment has the row's elements for member m in its columns 2 m and 2 m + 1, and zeros elsewhere. Those
// are the sums that m ends with: one for the first four lanes of each eight, and one for the others.
//
// Generated: load_weights reads the bits of a block of WEIGHT_LANES, and decode gives the word that has
// each lane's code of CODE_BITS, and their step and base.

const int BLOCKS = DEPTH / WEIGHT_LANES, BLOCK_VECTORS = WEIGHT_LANES / 8;
const int ROUND = DEPTH_UNITS * PREFETCH * 4;
// Each has four halves from each of two vectors: first those of the early lanes, then the late, then zeros.
const int PLANE = DEPTH / 16, ZEROS = 2 * PLANE;
shared uvec4 elements[ZEROS + BLOCK_VECTORS / 2];
shared float block_sums[BLOCKS + 1];
shared float partials[DEPTH_UNITS][TILE_COLUMNS];

int own_column;
Weights fetched[PREFETCH][2];
vec2 sums = vec2(0.0);
const int ROW_TURNS = (DEPTH / 8 + THREADS - 1) / THREADS, EARLY_TURNS = ROW_TURNS <= 2 ? ROW_TURNS : 1;
Row row_parts[EARLY_TURNS];

int column_at(int j) { return COLUMNS % TILE_COLUMNS == 0 ? own_column + 8 * j : min(own_column + 8 * j, COLUMNS - 1); }
int block_at(int first, int step) { return first + (DIVIDE_REST(UNIT, DEPTH_UNITS) * PREFETCH + step) * 4 + MEMBER; }
int last_block_for(int block) { return BLOCKS % ROUND == 0 ? block : min(block, BLOCKS - 1); }

void fetch(int first, int step) {
  [[unroll]] for (int j = 0; j < 2; ++j) fetched[step][j] = load_weights(batch, column_at(j), last_block_for(block_at(first, step)));
}

Row fetch_row(int vector) { return fetch_lanes_0(batch, row, min(vector, VECTORS - 1)); }

// The row goes first, since a core gets its loads back in order.
void start_fetching(int first_column) {
  own_column = first_column + DIVIDE(UNIT, DEPTH_UNITS) * 16 + QUAD;
  [[unroll]] for (int turn = 0; turn < EARLY_TURNS; ++turn) row_parts[turn] = fetch_row(turn * THREADS + THREAD);
  [[unroll]] for (int step = 0; step < PREFETCH; ++step) fetch(0, step);
}

void share_vector(int vector, Row part) {
  float a[8], sum = 0.0;
  lanes_0(batch, row, min(vector, VECTORS - 1), part, a);
  uvec4 halves;
  [[unroll]] for (int n = 0; n < 4; ++n) {
    // Bytes 0 and 2 of a word lie where its halves do.
    int lane = n / 2 * 4 + n % 2;
    halves[n] = packHalf2x16(vec2(a[lane], a[lane + 2])) | LATE_ZERO;
    sum += unpackHalf2x16(halves[n]).x + unpackHalf2x16(halves[n]).y;
#if WATCHES_ROW
    watch(least_for_operand, a[lane]), watch(least_for_operand, a[lane + 2]);
#endif
  }
  UNROLL for (int distance = 1; distance < BLOCK_VECTORS; distance *= 2) sum += from_member(sum, distance);
  if (vector >= VECTORS) return;
  int at = vector >> 1, word = (vector & 1) * 2;
  elements[at][word] = halves.x, elements[at][word + 1] = halves.y;
  elements[PLANE + at][word] = halves.z, elements[PLANE + at][word + 1] = halves.w;
  if (DIVIDE_REST(vector, BLOCK_VECTORS) == 0) block_sums[DIVIDE(vector, BLOCK_VECTORS)] = sum;
}

void share_row() {
  UNROLL for (int turn = 0; turn < EARLY_TURNS; ++turn) share_vector(turn * THREADS + THREAD, row_parts[turn]);
  for (int first = EARLY_TURNS * THREADS; first < VECTORS; first += THREADS) share_vector(first + THREAD, fetch_row(first + THREAD));
  if (THREAD < BLOCK_VECTORS / 2) elements[ZEROS + THREAD] = uvec4(0);
  if (THREAD == 0) block_sums[BLOCKS] = 0.0;
  barrier();
}

uvec2 codes_in(int word, int shift) { return uvec2(uint(word), uint(word) >> 8) & ((1u << CODE_BITS) - 1u) * 0x10001u << shift; }

void multiply(int first, int step) {
  const int LATE_SHIFT = CODE_BITS % 8;
  int block = block_at(first, step);
  bool is_inside = BLOCKS % ROUND == 0 || block < BLOCKS;
  int early_at = is_inside && QUAD == 2 * MEMBER ? block * (BLOCK_VECTORS / 2) : ZEROS;
  int late_at = is_inside && QUAD == 2 * MEMBER + 1 ? PLANE + block * (BLOCK_VECTORS / 2) : ZEROS;
  float alone = block_sums[is_inside ? block : BLOCKS];
  int upper[WEIGHT_LANES], lower[WEIGHT_LANES];
  vec2 steps, bases;
  decode(batch, column_at(0), last_block_for(block), fetched[step][0], upper, steps.x, bases.x);
  decode(batch, column_at(1), last_block_for(block), fetched[step][1], lower, steps.y, bases.y);
  Sums own = Sums(0.0);
  UNROLL for (int i = 0; i < BLOCK_VECTORS; ++i) {
    uvec4 early = elements[early_at + i / 2], late = elements[late_at + i / 2];
    own = multiply_add(codes_in(upper[8 * i], 0), codes_in(lower[8 * i], 0), i % 2 == 0 ? early.xy : early.zw, own);
    own = multiply_add(codes_in(upper[8 * i + 4], LATE_SHIFT), codes_in(lower[8 * i + 4], LATE_SHIFT), i % 2 == 0 ? late.xy : late.zw, own);
  }
  [[unroll]] for (int n = 0; n < 2; ++n) {
    float with_codes = fma(own[2 * n], float(1 << 24), own[2 * n + 1] * float(1 << 24 - LATE_SHIFT));
    sums[n] += fma(with_codes, steps[n], alone * bases[n]);
  }
}

void multiply_all() {
  share_row();
  [[dont_unroll]] for (int first = 0; first < BLOCKS; first += ROUND) {
    UNROLL for (int step = 0; step < PREFETCH; ++step) {
      multiply(first, step);
      if (first + ROUND < BLOCKS) fetch(first + ROUND, step);
    }
  }
}

void share_sums() {
  UNROLL for (int j = 0; j < 2; ++j) {
    sums[j] += from_member(sums[j], 1);
    sums[j] += from_member(sums[j], 2);
    if (MEMBER == 0) partials[DIVIDE_REST(UNIT, DEPTH_UNITS)][(DIVIDE(UNIT, DEPTH_UNITS) * 2 + j) * 8 + QUAD] = sums[j];
  }
  barrier();
}

float total_of(int column) {
  float total = 0.0;
  [[unroll]] for (int unit = 0; unit < DEPTH_UNITS; ++unit) total += partials[unit][column];
  return total;
}
