// The build renames Eigen's namespace for each instruction set, so that the copies stay apart.
#include "backends/cpu/simd.h"

#include <Eigen/Core>
#include <bit>
#include <cmath>
#include <unsupported/Eigen/SpecialFunctions>

namespace pumice::cpu {
namespace {

using Eigen::Dynamic;

auto in(const float* x, int count) { return Eigen::Map<const Eigen::ArrayXf>(x, count); }
auto to(float* x, int count) { return Eigen::Map<Eigen::ArrayXf>(x, count); }

float sum_of(float a, float b) { return a + b; }
float difference_of(float a, float b) { return a - b; }
float product_of(float a, float b) { return a * b; }
float quotient_of(float a, float b) { return a / b; }
float smaller_of(float a, float b) { return ((a < b) | (a != a)) ? a : b; }
float larger_of(float a, float b) { return ((a > b) | (a != a)) ? a : b; }

template <float (*Function)(float, float)>
void each_pair(const float* a, const float* b, float* out, int count) {
  for (int i = 0; i < count; ++i) out[i] = Function(a[i], b[i]);
}

// Eigen's exp stops short of the subnormal results and of 0, which a masked score must give.
void exponential(const float* x, float* out, int count) {
  constexpr float kSubnormal = -87.33F;
  constexpr float kUnderflow = -104;
  constexpr int kChunk = 256;
  const auto is_subnormal = [](float power) { return (power < kSubnormal) & (power > kUnderflow); };
  Eigen::Array<float, kChunk, 1> values;
  for (int start = 0; start < count; start += kChunk) {
    const int length = count - start < kChunk ? count - start : kChunk;
    const float* powers = x + start;
    values.head(length) = in(powers, length).exp();
    int subnormals = 0;
    for (int i = 0; i < length; ++i) subnormals += is_subnormal(powers[i]);
    for (int i = 0; subnormals > 0 && i < length; ++i) {
      if (is_subnormal(powers[i])) values[i] = expf(powers[i]);
    }
    for (int i = 0; i < length; ++i) out[start + i] = powers[i] <= kUnderflow ? 0 : values[i];
  }
}

void add_scaled(const float* x, int64_t stride, float scale, float* out, int64_t count) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] += scale * x[i];
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] += scale * x[i * stride];
  }
}

void to_half(const float* x, uint16_t* out, int count) {
  Eigen::Map<Eigen::Array<Eigen::half, Dynamic, 1>>(reinterpret_cast<Eigen::half*>(out), count) =
      in(x, count).cast<Eigen::half>();
}

// In chunks that stay in the cache. Without their sign, the bits of the finite floats that are too
// large form one range, which is moved to start at 0.
bool to_half_in_range(const float* x, uint16_t* out, int count) {
  constexpr uint32_t kFirstBeyond = 0x477ff000;  // 65520
  constexpr uint32_t kInfinity = 0x7f800000;
  constexpr int kChunk = 1024;
  uint32_t least = ~0U;
  for (int start = 0; start < count; start += kChunk) {
    const int end = count - start < kChunk ? count : start + kChunk;
    to_half(x + start, out + start, end - start);
    for (int i = start; i < end; ++i) {
      const uint32_t excess = 2 * (std::bit_cast<uint32_t>(x[i]) - kFirstBeyond);
      least = excess < least ? excess : least;
    }
  }
  return least >= 2 * (kInfinity - kFirstBeyond);
}

template <int Order>
using Operand =
    Eigen::Map<const Eigen::Matrix<float, Dynamic, Dynamic, Order>, 0, Eigen::OuterStride<>>;

void gemm(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, int64_t rows,
          int64_t columns, int64_t depth) {
  using Result = Eigen::Matrix<float, Dynamic, Dynamic, Eigen::RowMajor>;
  Eigen::Map<Result, 0, Eigen::OuterStride<>> result(out.data, rows, columns, {out.stride});
  const Operand<Eigen::RowMajor> left(a.data, rows, depth, {a.stride});
  if (b.column_major) {
    result.noalias() = left * Operand<Eigen::ColMajor>(b.data, depth, columns, {b.stride});
  } else {
    result.noalias() = left * Operand<Eigen::RowMajor>(b.data, depth, columns, {b.stride});
  }
}

int32_t dot_bytes(const int8_t* a, const int8_t* b, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return static_cast<int32_t>(sum);
}

}  // namespace

extern const WeightLoops PUMICE_WEIGHT_LOOPS;

extern const SimdLoops PUMICE_SIMD_NAME = {
    .exp = exponential,
    .erf = [](const float* x, float* out, int n) { to(out, n) = in(x, n).erf(); },
    .tanh = [](const float* x, float* out, int n) { to(out, n) = in(x, n).tanh(); },
    .add = each_pair<sum_of>,
    .subtract = each_pair<difference_of>,
    .multiply = each_pair<product_of>,
    .divide = each_pair<quotient_of>,
    .min = each_pair<smaller_of>,
    .max = each_pair<larger_of>,
    .sum = [](const float* x, int n) { return in(x, n).sum(); },
    .largest = [](const float* x, int n) { return in(x, n).maxCoeff<Eigen::PropagateNaN>(); },
    .add_scaled = add_scaled,
    .to_half = to_half,
    .to_half_in_range = to_half_in_range,
    .from_half =
        [](const uint16_t* x, float* out, int n) {
          const auto* halves = reinterpret_cast<const Eigen::half*>(x);
          to(out, n) =
              Eigen::Map<const Eigen::Array<Eigen::half, Dynamic, 1>>(halves, n).cast<float>();
        },
    .gemm = gemm,
    .dot_bytes = dot_bytes,
    .weights = &PUMICE_WEIGHT_LOOPS,
};

}  // namespace pumice::cpu
