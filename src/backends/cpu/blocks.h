// Moves elements between arrays of any dtype and layout and the small dense blocks that the CPU
// computes on. A block holds float (for every float up to 32 bits), double or int64.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ir/array.h"

namespace pumice::cpu {

/// Elements in a block: several blocks fit the first-level cache.
constexpr int kBlock = 512;
constexpr int64_t kWorthAThread = int64_t{16} * kBlock;

/// Calls `function` with a value of the type in which `dtype` is computed.
template <typename Function>
decltype(auto) with_compute_type(DType dtype, const Function& function) {
  if (dtype == DType::Float64) return function(double{});
  if (is_floating(dtype)) return function(float{});
  return function(int64_t{});
}

/// The dtype of a compute type.
template <typename T>
constexpr DType dtype_of() {
  if (std::is_integral_v<T>) return DType::Int64;
  return std::is_same_v<T, float> ? DType::Float32 : DType::Float64;
}

/// Calls `work(start, count)` for each block of [0, size), on several threads.
void for_each_block(int64_t size, const std::function<void(int64_t, int)>& work);

/// Reads an array by row-major position.
class BlockReader {
 public:
  explicit BlockReader(const Array& array);

  /// Converts elements into `scratch` and returns that, or returns them where they lie.
  template <typename T>
  const T* read(int64_t start, int count, T* scratch) const;
  /// Copies elements as they are.
  void copy(int64_t start, int64_t count, std::byte* out) const;
  /// The reverse of `copy`.
  void overwrite(int64_t start, int64_t count, const std::byte* in) const;

 private:
  template <typename Visit>
  void for_each_run(int64_t start, int64_t count, const Visit& visit) const;

  Array array_;  // with axes merged wherever strides allow
};

/// Converts to `dtype` as PyTorch does, and stores densely.
template <typename T>
void write_block(const T* values, int count, DType dtype, std::byte* out);

/// On several threads, if there are many.
void copy_bytes(const std::byte* from, int64_t bytes, std::byte* to);

/// Elements of an array, by row-major position.
struct Part {
  int64_t first;
  int64_t count;
};
/// Copies `source`, or a part of it, to dense memory as `dtype`.
void convert_into(const Array& source, DType dtype, std::byte* out, std::optional<Part> part = {});
/// The same from float32 to float16. False if a finite element is beyond its range.
bool round_to_half(const Array& source, std::byte* out, std::optional<Part> part = {});
/// `source` as a row-major array of `dtype`, which is `source` itself if it is one.
Array dense(const Array& source, DType dtype);
inline Array dense(const Array& source) { return dense(source, source.dtype); }
/// A row-major copy that owns its memory.
Tensor copy_of(const Array& array);
/// `value` everywhere, with no memory behind the repeats.
Array filled(DType dtype, const Extents& shape, Number value);
Array permuted(Array array, const std::vector<int>& order);

}  // namespace pumice::cpu
