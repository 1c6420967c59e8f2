#pragma once

#include <memory>

#include "pumice/export.h"
#include "pumice/tensor.h"

namespace pumice {

class DeviceArray;

/// A tensor that may lie in a GPU's memory, where it changes only if it is the input of a model
/// that writes to that. Copies share its elements.
class PUMICE_API DeviceTensor {
 public:
  /// One that lies on the host, so that both kinds can be given to a call.
  DeviceTensor(const Tensor& tensor);

  DType dtype() const;
  const std::vector<int64_t>& shape() const;
  /// A copy in host memory.
  Tensor to_host() const;

 private:
  friend class Model;
  explicit DeviceTensor(std::shared_ptr<const DeviceArray> array) : array_(std::move(array)) {}

  std::shared_ptr<const DeviceArray> array_;
};

}  // namespace pumice
