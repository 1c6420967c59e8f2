// Elementwise expressions, interpreted over blocks that stay in the cache.
#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "base/fail.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

[[noreturn]] void undefined(MapOp op, DType dtype) {
  fail("{} is not defined for {}", name_of(op), name_of(dtype));
}

// Integers are computed in 64 bits and then wrapped to their own width.
void wrap(DType dtype, int64_t* values, int count) {
  const auto through = [&]<typename Narrow>(Narrow) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number, and keeps its sign
    for (int i = 0; i < count; ++i) values[i] = static_cast<Narrow>(values[i]);
  };
  switch (dtype) {
    case DType::Int32: return through(int32_t{});
    case DType::Int16: return through(int16_t{});
    case DType::Int8: return through(int8_t{});
    case DType::UInt8: return through(uint8_t{});
    case DType::Bool: return through(bool{});
    default: return;
  }
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto factor = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, factor *= factor) {
    if (bits & 1) result *= factor;
  }
  return static_cast<int64_t>(result);
}

void apply_to_integers(MapOp op, DType dtype, const int64_t* a, const int64_t* b, int64_t* out,
                       int count) {
  using T = int64_t;
  using U = uint64_t;  // whose overflow is defined
  const auto each = [&](auto function) {
    for (int i = 0; i < count; ++i) out[i] = static_cast<T>(function(a[i], b[i]));
    wrap(dtype, out, count);
  };
  const U bits = 8 * size_of(dtype);
  switch (op) {
    case MapOp::Add: return each([](U x, U y) { return x + y; });
    case MapOp::Sub: return each([](U x, U y) { return x - y; });
    case MapOp::Mul: return each([](U x, U y) { return x * y; });
    case MapOp::Div:
      return each([](T x, T y) { return y == 0 || y == -1 ? U(x) * U(y) : U(x / y); });
    case MapOp::Rem: return each([](T x, T y) { return y == 0 || y == -1 ? 0 : x % y; });
    case MapOp::Pow: return each(integer_power);
    case MapOp::Min: return each([](T x, T y) { return std::min(x, y); });
    case MapOp::Max: return each([](T x, T y) { return std::max(x, y); });
    case MapOp::And: return each([](T x, T y) { return x & y; });
    case MapOp::Or: return each([](T x, T y) { return x | y; });
    case MapOp::Xor: return each([](T x, T y) { return x ^ y; });
    case MapOp::Philox: return each([](U key, U counter) { return philox(key, counter); });
    case MapOp::ShiftLeft: return each([&](U x, U y) { return y < bits ? x << y : 0; });
    case MapOp::ShiftRight: return each([](T x, U y) { return x >> std::min<U>(y, 63); });
    default: undefined(op, dtype);
  }
}

// Room for one block of any compute type.
struct alignas(64) Register {
  std::array<std::byte, kBlock * sizeof(int64_t)> bytes;
};

template <typename T>
const void* run_step(const MapStep& step, const std::vector<MapStep>& steps,
                     const std::vector<const void*>& values, int64_t start, int count, T* out) {
  if (step.leaf) return step.leaf->read(start, count, out);
  const DType source = steps[step.operands[0]].dtype;
  const auto operand = [&]<typename U = T>(int i, U = {}) {
    return static_cast<const U*>(values[step.operands[i]]);
  };
  if (step.op == MapOp::Cast || step.op == MapOp::Reinterpret) {
    Register stored;
    with_compute_type(source, [&](auto type) {
      write_block(operand(0, type), count, step.op == MapOp::Cast ? step.dtype : source,
                  stored.bytes.data());
    });
    const T* result =
        BlockReader({step.dtype, {count}, {1}, stored.bytes.data()}).read(0, count, out);
    if (result != out) std::copy_n(result, count, out);
  } else if (step.op == MapOp::Where) {
    const int64_t* condition = operand(0, int64_t{});
    for (int i = 0; i < count; ++i) out[i] = condition[i] ? operand(1)[i] : operand(2)[i];
  } else if (step.op >= MapOp::Equal) {
    with_compute_type(source, [&](auto type) {
      const auto* a = operand(0, type);
      const auto* b = operand(1, type);
      for (int i = 0; i < count; ++i) {
        out[i] =
            (step.op != MapOp::Less && a[i] == b[i]) || (step.op != MapOp::Equal && a[i] < b[i]);
      }
    });
  } else if (step.operands.size() == 1) {
    apply_unary(step.op, step.dtype, operand(0), out, count);
  } else {
    apply_binary(step.op, step.dtype, operand(0), operand(1), out, count);
  }
  return out;
}

}  // namespace

template <typename T>
void apply_unary(MapOp op, DType dtype, const T* x, T* out, int count) {
  const auto each = [&](auto function) -> void { std::transform(x, x + count, out, function); };
  if constexpr (std::is_same_v<T, float>) {
    if (op == MapOp::Exp) return simd().exp(x, out, count);
    if (op == MapOp::Erf) return simd().erf(x, out, count);
    if (op == MapOp::Tanh) return simd().tanh(x, out, count);
  }
  if constexpr (std::is_integral_v<T>) {
    const auto negated = [](T a) { return static_cast<T>(0 - static_cast<uint64_t>(a)); };
    switch (op) {
      case MapOp::Neg: each(negated); break;
      case MapOp::Abs: each([&](T a) { return a < 0 ? negated(a) : a; }); break;
      case MapOp::Not: each([&](T a) { return dtype == DType::Bool ? T{a == 0} : ~a; }); break;
      default: undefined(op, dtype);
    }
    wrap(dtype, out, count);
  } else {
    switch (op) {
      case MapOp::Neg: return each([](T a) { return -a; });
      case MapOp::Abs: return each([](T a) { return std::abs(a); });
      case MapOp::Exp: return each([](T a) { return std::exp(a); });
      case MapOp::Expm1: return each([](T a) { return std::expm1(a); });
      case MapOp::Log: return each([](T a) { return std::log(a); });
      case MapOp::Log1p: return each([](T a) { return std::log1p(a); });
      case MapOp::Sqrt: return each([](T a) { return std::sqrt(a); });
      case MapOp::Rsqrt: return each([](T a) { return 1 / std::sqrt(a); });
      case MapOp::Sin: return each([](T a) { return std::sin(a); });
      case MapOp::Cos: return each([](T a) { return std::cos(a); });
      case MapOp::Tanh: return each([](T a) { return std::tanh(a); });
      case MapOp::Erf: return each([](T a) { return std::erf(a); });
      case MapOp::Floor: return each([](T a) { return std::floor(a); });
      case MapOp::Round: return each([](T a) { return std::nearbyint(a); });
      case MapOp::Trunc: return each([](T a) { return std::trunc(a); });
      default: undefined(op, dtype);
    }
  }
}

template <typename T>
void apply_binary(MapOp op, DType dtype, const T* a, const T* b, T* out, int count) {
  if constexpr (std::is_same_v<T, float>) {
    switch (op) {
      case MapOp::Add: return simd().add(a, b, out, count);
      case MapOp::Sub: return simd().subtract(a, b, out, count);
      case MapOp::Mul: return simd().multiply(a, b, out, count);
      case MapOp::Div: return simd().divide(a, b, out, count);
      case MapOp::Min: return simd().min(a, b, out, count);
      case MapOp::Max: return simd().max(a, b, out, count);
      default: break;
    }
  }
  if constexpr (std::is_integral_v<T>) {
    apply_to_integers(op, dtype, a, b, out, count);
  } else {
    const auto each = [&](auto function) { std::transform(a, a + count, b, out, function); };
    switch (op) {
      case MapOp::Add: return each(std::plus());
      case MapOp::Sub: return each(std::minus());
      case MapOp::Mul: return each(std::multiplies());
      case MapOp::Div: return each(std::divides());
      case MapOp::Rem: return each([](T x, T y) { return std::fmod(x, y); });
      case MapOp::Pow: return each([](T x, T y) { return std::pow(x, y); });
      case MapOp::Atan2: return each([](T x, T y) { return std::atan2(x, y); });
      case MapOp::Min: return each([](T x, T y) { return x < y || std::isnan(x) ? x : y; });
      case MapOp::Max: return each([](T x, T y) { return x > y || std::isnan(x) ? x : y; });
      default: undefined(op, dtype);
    }
  }
}

template void apply_unary(MapOp, DType, const float*, float*, int);
template void apply_unary(MapOp, DType, const double*, double*, int);
template void apply_binary(MapOp, DType, const float*, const float*, float*, int);
template void apply_binary(MapOp, DType, const double*, const double*, double*, int);
template void apply_binary(MapOp, DType, const int64_t*, const int64_t*, int64_t*, int);

Array run_maps(const std::vector<MapStep>& steps, const Extents& shape) {
  Array result = Array::allocate(steps.back().dtype, shape);
  parallel_for(result.size(), kWorthAThread, [&](int64_t begin, int64_t end) {
    const auto registers = std::make_unique_for_overwrite<Register[]>(steps.size());
    std::vector<const void*> values;
    for (int64_t start = begin; start < end; start += kBlock) {
      const auto count = static_cast<int>(std::min<int64_t>(kBlock, end - start));
      values.clear();
      for (const MapStep& step : steps) {
        with_compute_type(step.dtype, [&]<typename T>(T) {
          auto* out = reinterpret_cast<T*>(registers[values.size()].bytes.data());
          values.push_back(run_step(step, steps, values, start, count, out));
        });
      }
      with_compute_type(result.dtype, [&]<typename T>(T) {
        write_block(static_cast<const T*>(values.back()), count, result.dtype,
                    result.element(start));
      });
    }
  });
  return result;
}

}  // namespace pumice::cpu
