// The float32 inner loops. simd.cpp is compiled once for each instruction set.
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
};

/// The loops for the best instruction set that this processor has.
const SimdLoops& simd();

}  // namespace pumice::cpu
