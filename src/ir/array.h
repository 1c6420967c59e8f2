#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ir/dtype.h"

namespace pumice {

using Extents = std::vector<int64_t>;

/// Strided elements in host memory: a value on the CPU, or a weight that has been read.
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
};

/// The same memory, as a graph holds it: a complex array becomes floats with a last axis of 2.
template <typename Strided>
Strided as_real(Strided array) {
  if (!is_complex(array.dtype)) return array;
  array.dtype = part_of(array.dtype);
  array.shape.push_back(2);
  for (int64_t& stride : array.strides) stride *= 2;
  array.strides.push_back(1);
  return array;
}

/// The reverse, for an array that is row-major.
Array as_complex(Array pairs);

/// The number of elements. Fails on a negative size or an overflow.
int64_t element_count(const Extents& shape);
Extents row_major_strides(const Extents& shape);
/// The lowest and the highest offset of an element, of which there must be one.
std::pair<int64_t, int64_t> offset_range(const Extents& shape, const Extents& strides);
/// The axes that have more than one element, from the shortest stride to the longest.
std::vector<int> axes_by_stride(const Extents& shape, const Extents& strides);
/// Whether each axis steps over all of those inside it, as in any slice or transpose. If so, no
/// element shows twice.
bool is_nested(const Extents& shape, const Extents& strides);

}  // namespace pumice
