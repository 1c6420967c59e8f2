// Inputs and results that stay on the GPU. They are copied into and out of the arena within the
// call's own submission, so that one recording serves whichever memory they lie in. What the call
// writes to the caller's tensors is copied once more, when it is known to be good.
#pragma once

#include "backends/vulkan/recording.h"
#include "compiler/executable.h"
#include "runtime/device_array.h"
#include "runtime/written_inputs.h"

namespace pumice {

/// The positions of a call's inputs that lie on its device, and of the graph's outputs that are to.
struct Residence {
  std::set<int> inputs;
  std::set<int> outputs;

  bool operator==(const Residence&) const = default;
};

/// The buffers that would cross between the host and the GPU, and under `residence` do not.
std::set<BufferId> find_resident_buffers(const Executable& executable, const Residence& residence);

/// One call's inputs and results.
class ResidentCall {
 public:
  struct Request {
    DeviceArrays inputs;
    /// Whether the results that have no target stay on the device.
    bool keeps_results = false;
    /// None, or one for each result: where it goes, or null.
    DeviceArrays targets;
    /// Whether those hold nothing that a failed call must leave as it is, which saves a submission.
    bool are_targets_spare = false;
  };
  /// `pool` is null for a model with no device.
  ResidentCall(const Executable& executable, std::shared_ptr<ResultPool> pool, Request request);

  const Residence& residence() const { return residence_; }
  /// Those that lie on the device have no elements, unless `begin` gives them some.
  const std::vector<Array>& inputs() const { return arrays_; }

  /// Begins an attempt. Gives each input among the `resident` buffers its memory, and downloads the
  /// others.
  void begin(const Executable& executable, const std::set<BufferId>& resident);
  /// Does the same for the results of a stage, and gives all that are attached so far.
  const vulkan::Attachments& attach(const Executable& executable, int stage, const Sizes& sizes);

  // Once the stages have run. `value` has no elements if the node `id` stayed on the device.

  /// `take` gives the node's value in memory that the caller may keep.
  void add_result(NodeId id, const Array& value, const std::function<Tensor()>& take);
  /// For an input that lies on the device.
  void add_write(int input, NodeId id, const Array& value);
  const DeviceArrays& results() const { return results_; }

  /// The first step of a commit, and the only one that can fail.
  void write_on_device();
  void write_on_host() noexcept;

 private:
  void check_targets(const Executable& executable) const;
  std::shared_ptr<const DeviceArray> memory_for(const Executable& executable,
                                                const Buffer& download, const Sizes& sizes) const;
  void write_later(const std::shared_ptr<const DeviceArray>& target, NodeId id, const Array& value);

  std::shared_ptr<ResultPool> pool_;
  const vulkan::Device* device_;
  Request request_;
  const std::vector<std::string>& result_names_;
  Residence residence_;
  std::vector<Array> arrays_;

  std::set<BufferId> resident_;
  vulkan::Attachments attachments_;
  std::map<NodeId, std::shared_ptr<const DeviceArray>> kept_;
  DeviceArrays results_;
  DeviceArrays written_;
  std::vector<ResultPool::Write> device_writes_;
  std::vector<WriteBack> host_writes_;
};

}  // namespace pumice
