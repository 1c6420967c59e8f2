#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

using Cell = prim::Recurrence::Cell;
constexpr int kGates = prim::Recurrence::kGates;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// `a` is the input's share of the unit's gates, and `b` the state's.
float next_output(Cell cell, const float* a, const float* b, float output, float& memory) {
  const auto gate = [&](int i) { return a[i] + b[i]; };
  if (cell == Cell::Tanh) return std::tanh(gate(0));
  if (cell == Cell::Relu) return gate(0) < 0 ? 0 : gate(0);
  if (cell == Cell::Gru) {
    const float fresh = std::tanh(a[2] + sigmoid(gate(0)) * b[2]);
    return (output - fresh) * sigmoid(gate(1)) + fresh;
  }
  memory = sigmoid(gate(1)) * memory + sigmoid(gate(0)) * std::tanh(gate(2));
  return sigmoid(gate(3)) * std::tanh(memory);
}

}  // namespace

Array run_recurrence(const prim::Recurrence& recurrence, Arrays inputs, const Extents& shape) {
  constexpr int64_t kRowsTogether = 4;
  const int64_t steps = shape[1] - 1;
  const int64_t units = shape[2];
  const int64_t gates = kGates * units;
  const Array from_input = dense(inputs[0]);
  const Array weights = dense(inputs[1]);
  const Array bias = dense(inputs[2]);
  const Array initial = dense(inputs[3]);
  Array result = Array::allocate(DType::Float32, shape);
  const auto result_at = [&](int64_t row, int64_t step) {
    return result.as<float>() + (row * shape[1] + step) * units;
  };
  parallel_for(shape[0], kRowsTogether, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      std::copy_n(initial.as<float>() + (2 * row + 1) * units, units, result_at(row, steps));
    std::vector<float> from_state((end - begin) * gates);
    Matrix<const float> before{initial.as<float>() + 2 * begin * units, 2 * units};
    for (int64_t step = 0; step < steps; ++step) {
      simd().gemm(before, {weights.as<float>(), gates}, {from_state.data(), gates}, end - begin,
                  gates, units);
      for (int64_t row = begin; row < end; ++row) {
        const float* a = from_input.as<float>() + (row * steps + step) * gates;
        float* b = &from_state[(row - begin) * gates];
        simd().add(b, bias.as<float>(), b, static_cast<int>(gates));
        for (int64_t unit = 0; unit < units; ++unit) {
          result_at(row, step)[unit] = next_output(
              recurrence.cell, a + kGates * unit, b + kGates * unit,
              before.data[(row - begin) * before.stride + unit], result_at(row, steps)[unit]);
        }
      }
      before = {result_at(begin, step), shape[1] * units};
    }
  });
  return result;
}

}  // namespace pumice::cpu
