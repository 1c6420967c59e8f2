#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ir/dtype.h"

namespace pumice {

using Extents = std::vector<int64_t>;

/// Strided elements in host memory: a weight inside a mapped file, or a value on the CPU.
struct Array {
  DType dtype = DType::Float32;
  Extents shape;
  Extents strides;  // in elements
  std::byte* data = nullptr;
  std::shared_ptr<void> owner;

  static Array allocate(DType dtype, const Extents& shape);
  /// Shares the elements of `tensor`.
  static Array of(const Tensor& tensor);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const;
  size_t nbytes() const { return static_cast<size_t>(size()) * size_of(dtype); }
  bool is_contiguous() const;
  std::byte* element(int64_t offset) const {
    return data + offset * static_cast<int64_t>(size_of(dtype));
  }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  /// Identity, which is how tied weights are recognised.
  bool operator==(const Array& other) const {
    return data == other.data && dtype == other.dtype && shape == other.shape &&
           strides == other.strides;
  }
};

/// The number of elements. Fails on a negative size or an overflow.
int64_t element_count(const Extents& shape);
Extents row_major_strides(const Extents& shape);

}  // namespace pumice
