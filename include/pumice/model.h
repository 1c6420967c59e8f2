#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pumice/device_tensor.h"
#include "pumice/export.h"
#include "pumice/options.h"
#include "pumice/plan.h"
#include "pumice/tensor.h"

namespace pumice {

class Session;

struct TensorInfo {
  std::string name;
  DType dtype;
  std::vector<int64_t> shape;  ///< -1 where a size is dynamic
};

/// By their names in the module, as in its `state_dict`.
using NamedTensors = std::map<std::string, Tensor>;

/// A model, compiled for the device that `Options` choose. It is what the file held at that time:
/// whatever must read an overwritten file again fails. Copies of a Model are the same instance, and
/// its calls take turns. A call that throws has changed neither its state nor its inputs.
class PUMICE_API Model {
 public:
  /// Copies of `weights` stand in for those of the file.
  explicit Model(const std::filesystem::path& path, const Options& options = {},
                 const NamedTensors& weights = {});
  /// From the contents of a file, which are copied.
  static Model from_bytes(std::span<const std::byte> contents, const Options& options = {},
                          const NamedTensors& weights = {});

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
  /// `should_stop`, if given, takes the place of that in the options.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs,
                          const std::function<bool()>& should_stop = {});
  /// The same, but the results stay on the GPU, and inputs that lie on it are used there.
  std::vector<DeviceTensor> run_on_device(const std::vector<DeviceTensor>& inputs,
                                          const std::function<bool()>& should_stop = {});
  /// A copy on the model's device.
  DeviceTensor to_device(const Tensor& tensor);

  /// The parameters, and the buffers that no call changes.
  std::vector<TensorInfo> weights() const;
  /// Copies them in place of any of those, for all instances and the methods that share them.
  void set_weights(const NamedTensors& weights);

  /// Copies of this method's buffers that calls change.
  NamedTensors state() const;
  /// Replaces any of those.
  void set_state(const NamedTensors& state);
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
PUMICE_API std::string devices_json();

/// Where the whole process keeps compiled shaders and tuning from now on. Empty: the default. An
/// Android app has no default, and gives a folder under its `getCacheDir()`.
PUMICE_API void set_cache_folder(const std::filesystem::path& folder);

}  // namespace pumice
