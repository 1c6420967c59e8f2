#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "pumice/export.h"

namespace pumice {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,  ///< A real and then an imaginary Float32.
  Complex128,
};

/// The name that NumPy and PyTorch use, such as "float32".
PUMICE_API std::string_view name_of(DType dtype);
/// Bytes per element.
PUMICE_API size_t size_of(DType dtype);

/// A row-major array in host memory. Copies of a Tensor share its elements.
class PUMICE_API Tensor {
 public:
  /// Allocates elements and leaves them uninitialised.
  Tensor(DType dtype, std::vector<int64_t> shape);
  /// Uses `data` in place. With no `owner`, the caller keeps it alive.
  Tensor(DType dtype, std::vector<int64_t> shape, void* data, std::shared_ptr<void> owner = {});

  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  /// The number of elements.
  int64_t size() const;
  size_t nbytes() const { return static_cast<size_t>(size()) * size_of(dtype_); }

  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  DType dtype_;
  std::vector<int64_t> shape_;
  std::shared_ptr<void> owner_;
  void* data_;
};

}  // namespace pumice
