// The float32 inner loops. simd.cpp and simd_weights.cpp are compiled once for each instruction
// set.
#pragma once

#include <cstdint>

namespace pumice::cpu {

/// A matrix whose rows or whose columns are contiguous.
template <typename T>
struct Matrix {
  T* data;
  int64_t stride;
  bool column_major = false;
};

/// Sixteen rows of weights side by side, as prim::Panels has them.
struct Panel {
  static constexpr int kRows = 16;

  const void* items;     // halves, or the low plane of codes
  const uint32_t* high;  // the other plane, if there is one
  const float* lines;    // the steps and then the bases, for each group
  int64_t length;
  int64_t group_size;
};

/// The loops for one kind of weight.
struct PanelLoops {
  /// Gives the products of one row with each of the panel's. With codes, the row is padded with
  /// zeros to whole groups, and has been through `prepare`.
  void (*multiply)(const Panel& panel, const float* row, const float* group_sums, float* out);
  void (*prepare)(float* row, int64_t groups, int64_t group_size, float* group_sums);
  /// Gives the weights at each place along the rows, `stride` apart, up to a whole group.
  void (*expand)(const Panel& panel, float* out, int64_t stride);
};

/// Sixteen groups of weights side by side, and what they are rounded to.
struct Groups {
  const float* weights;
  int64_t size;
  int code_bits;
  uint8_t* codes;    // laid out as the weights are
  uint32_t* scales;  // the stored bits, for each group
};

struct WeightLoops {
  PanelLoops float16, bfloat16, codes4, codes5, codes6, codes8;
  void (*round_min_max)(const Groups& groups);
  /// False if a weight is beyond the format's range.
  bool (*round_fitted)(const Groups& groups);
};

struct SimdLoops {
  using Unary = void (*)(const float* x, float* out, int count);
  using Binary = void (*)(const float* a, const float* b, float* out, int count);
  using Fold = float (*)(const float* x, int count);

  Unary exp, erf, tanh;
  Binary add, subtract, multiply, divide, min, max;
  Fold sum, largest;
  /// out[i] += scale * x[i * stride]
  void (*add_scaled)(const float* x, int64_t stride, float scale, float* out, int64_t count);
  void (*to_half)(const float* x, uint16_t* out, int count);
  /// The same. False if a finite element is beyond the range of a half.
  bool (*to_half_in_range)(const float* x, uint16_t* out, int count);
  void (*from_half)(const uint16_t* x, float* out, int count);
  /// out = a b. Only `b` may be column-major.
  void (*gemm)(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, int64_t rows,
               int64_t columns, int64_t depth);
  /// It wraps around.
  int32_t (*dot_bytes)(const int8_t* a, const int8_t* b, int64_t count);
  const WeightLoops* weights;
};

/// The loops for the best instruction set that this processor has.
const SimdLoops& simd();

}  // namespace pumice::cpu
