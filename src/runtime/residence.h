// Inputs and results that stay on the GPU. They are copied into and out of the arena within the
// call's own submission, so that one recording serves whichever memory they lie in.
#pragma once

#include "backends/vulkan/recording.h"
#include "compiler/executable.h"
#include "runtime/device_array.h"

namespace pumice {

/// Which of a call's inputs lie on its device, and whether its results are to stay there.
struct Residence {
  std::set<int> inputs;
  bool keeps_results = false;

  bool operator==(const Residence&) const = default;
};

/// The buffers that would cross between the host and the GPU, and under `residence` do not.
std::set<BufferId> find_resident_buffers(const Executable& executable, const Residence& residence);

/// One call's inputs and results.
class ResidentCall {
 public:
  /// `pool` is null for a model with no device.
  ResidentCall(const Executable& executable, std::shared_ptr<ResultPool> pool, DeviceArrays inputs,
               bool keeps_results);

  const Residence& residence() const { return residence_; }
  /// Those that lie on the device have no elements, unless `attach` gives them some.
  const std::vector<Array>& inputs() const { return arrays_; }

  /// Gives each resident buffer of `recording`, if any, its memory, and downloads other inputs.
  void attach(const Executable& executable, const vulkan::Recording* recording, const Sizes& sizes);
  const vulkan::Attachments& attachments() const { return attachments_; }
  /// Null unless the result that is this node stayed on the device.
  std::shared_ptr<const DeviceArray> result(NodeId id) const;

 private:
  std::shared_ptr<ResultPool> pool_;
  const vulkan::Device* device_;
  DeviceArrays given_;
  Residence residence_;
  std::vector<Array> arrays_;
  vulkan::Attachments attachments_;
  std::map<NodeId, std::shared_ptr<const DeviceArray>> results_;
};

}  // namespace pumice
