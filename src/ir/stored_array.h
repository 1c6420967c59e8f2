#pragma once

#include "base/blob.h"
#include "ir/array.h"

namespace pumice {

/// A weight where it lies, in a file or in memory. No stride is negative.
struct StoredArray {
  StoredArray() = default;
  /// Its first element starts `from`. The last must lie within the same whole.
  StoredArray(DType dtype, Extents shape, Extents strides, const Blob& from);
  /// Shares the elements, which nobody may write to from now on.
  StoredArray(const Array& array);

  DType dtype = DType::Float32;
  Extents shape;
  Extents strides;  // in elements
  Blob bytes;       // from the first element to the last

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return element_count(shape); }
  /// Fails if its file has been overwritten.
  Array read() const;

  /// Identity, which is how tied weights are recognised.
  bool operator==(const StoredArray& other) const {
    return bytes.place() == other.bytes.place() && dtype == other.dtype && shape == other.shape &&
           strides == other.strides;
  }
};

}  // namespace pumice
