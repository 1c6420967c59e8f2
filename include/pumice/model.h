#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pumice/device_tensor.h"
#include "pumice/options.h"
#include "pumice/plan.h"
#include "pumice/tensor.h"

namespace pumice {

class Session;

#pragma GCC visibility push(default)

struct TensorInfo {
  std::string name;
  DType dtype;
  std::vector<int64_t> shape;  ///< -1 where a size is dynamic
};

/// A model, compiled for the device that `Options` choose. It is what the file held at that time:
/// whatever must read an overwritten file again fails. Copies of a Model are the same instance, and
/// its calls take turns. A call that throws has changed neither its state nor its inputs.
class Model {
 public:
  explicit Model(const std::filesystem::path& path, const Options& options = {});
  /// From the contents of a file, which are copied.
  static Model from_bytes(std::span<const std::byte> contents, const Options& options = {});

  /// It has the same weights and pipelines, and state of its own, which starts from the saved
  /// values. Different instances run at the same time.
  Model instance() const;
  /// Another method of the file, which shares the weights and this instance's state.
  Model method(const std::string& name) const;
  /// The names of all the file's methods.
  std::vector<std::string> methods() const;

  /// The tensors among the arguments and results, flattened in order.
  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;

  /// The outputs own their memory. An input that the model writes in place is updated.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);
  /// The same, but the results stay on the GPU, and inputs that lie on it are used there.
  std::vector<DeviceTensor> run_on_device(const std::vector<DeviceTensor>& inputs);
  /// Puts buffers that calls have changed back to their saved values, for all methods.
  void reset();

  /// The name of the GPU, or "cpu".
  std::string device() const;
  Plan plan() const;

 private:
  explicit Model(Session session);

  std::shared_ptr<Session> session_;
};

/// What `pumice devices --json` prints. docs/json.md has its schema.
std::string devices_json();

#pragma GCC visibility pop

}  // namespace pumice
