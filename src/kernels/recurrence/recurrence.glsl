// One sequence, from its first step to its last. DEPTH_UNITS threads share the weights of each unit.
// Each keeps PREFETCH rows of its share in registers, and reads the rest from the cache at every step.
//
// Generated: load_0 gives the input's share of a unit's four gates, load_1 a row of their weights and
// load_2 their bias. load_initial gives its first output and memory, and next_output names the cell.

const int SPAN = (DEPTH + DEPTH_UNITS - 1) / DEPTH_UNITS;
shared float outputs[DEPTH_UNITS * SPAN];
shared vec4 partials[THREADS];
float memory;

float sigmoid(float x) { return op_div(1.0, 1.0 + op_exp(-x)); }
float tanh_cell(vec4 a, vec4 b, float before) { return op_tanh(a.x + b.x); }
float relu_cell(vec4 a, vec4 b, float before) { return op_max(a.x + b.x, 0.0); }
float gru_cell(vec4 a, vec4 b, float before) {
  float fresh = op_tanh(a.z + sigmoid(a.x + b.x) * b.z);
  return (before - fresh) * sigmoid(a.y + b.y) + fresh;
}
float lstm_cell(vec4 a, vec4 b, float before) {
  vec4 gates = a + b;
  memory = sigmoid(gates.y) * memory + sigmoid(gates.x) * op_tanh(gates.z);
  return sigmoid(gates.w) * op_tanh(memory);
}

vec4 weights_at(int row, int unit) {
  return DEPTH % DEPTH_UNITS == 0 || row < DEPTH ? uintBitsToFloat(load_1(0, min(row, DEPTH - 1), unit)) : vec4(0.0);
}

void main() {
  int unit = DIVIDE_REST(THREAD, DEPTH), first = min(DIVIDE(THREAD, DEPTH), DEPTH_UNITS - 1) * SPAN;
  bool owns_unit = THREAD < DEPTH;
  vec4 kept[PREFETCH], bias = uintBitsToFloat(load_2(0, 0, unit));
  [[unroll]] for (int k = 0; k < PREFETCH; ++k) kept[k] = weights_at(first + k, unit);
  float own = load_initial(GROUP, 0, unit);
  memory = load_initial(GROUP, 1, unit);
  for (int k = THREAD; k < DEPTH_UNITS * SPAN; k += THREADS) outputs[k] = k < DEPTH ? own : 0.0;

  uvec4 next_input = load_0(GROUP, 0, unit);
  [[dont_unroll]] for (int step = 0; step < ROWS - 1; ++step) {
    vec4 from_input = uintBitsToFloat(next_input), sums = vec4(0.0);
    if (owns_unit) next_input = load_0(GROUP, min(step + 1, ROWS - 2), unit);
    barrier();
    for (int k = PREFETCH; k < SPAN; ++k) sums = fma(weights_at(first + k, unit), vec4(outputs[first + k]), sums);
    [[unroll]] for (int k = 0; k < PREFETCH; ++k) sums = fma(kept[k], vec4(outputs[first + k]), sums);
    partials[THREAD] = sums;
    barrier();
    if (owns_unit) {
      [[unroll]] for (int part = 1; part < DEPTH_UNITS; ++part) sums += partials[part * DEPTH + unit];
      outputs[unit] = own = next_output(from_input, sums + bias, own);
      finish(GROUP, step, unit, float[](own));
    }
  }
  if (owns_unit) finish(GROUP, ROWS - 1, unit, float[](memory));
}
