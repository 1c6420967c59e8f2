#pragma once

#include "runtime/call_log.h"
#include "runtime/gpu_program.h"

namespace pumice {

/// What a tool sees of a call before its values are dropped.
struct Inspection {
  const Blueprint& blueprint;
  const Sizes& sizes;
  const GpuProgram* gpu;  // null if nothing ran there
  const vulkan::Recording* recording;
};
using Inspector = std::function<void(const Inspection&)>;

/// Is handed a call's results while it can still be taken back, which it is if this throws.
template <typename Results>
using Delivery = std::function<void(const Results&)>;

/// One blueprint, ready to run: its weights, pipelines and state.
class Runner {
 public:
  /// `device` is null for the CPU. It has no state until `set_states`.
  Runner(std::shared_ptr<const Blueprint> blueprint, const std::shared_ptr<vulkan::Device>& device);

  struct Call {
    std::span<const Array> inputs;
    const Sizes& sizes;
    const Instrumentation& instrumentation;
    const Observer& observer;
    Inspector inspect;
    ResidentCall* resident = nullptr;
    Delivery<std::vector<Tensor>> deliver;
  };
  /// Runs the stages, checks and delivers their results, and only then commits. Whatever it throws,
  /// the state and the inputs are as before, unless `has_lost_state`. After KernelsRejected or
  /// HalfOverflow, another blueprint can make the call.
  std::vector<Tensor> run(const Call& call);
  /// Does what the first call at these sizes would, short of running.
  void prepare(const Sizes& sizes);

  /// From within a call, as they were before it.
  std::vector<Array> states();
  void set_states(const std::vector<Array>& states);
  /// The device failed while a call was being taken back.
  bool has_lost_state() const { return has_lost_state_; }

  const GpuProgram* gpu() const { return gpu_.get(); }

 private:
  cpu::Values starting_values(std::span<const Array> inputs) const;
  void evaluate(std::span<const NodeId> targets, const Sizes& sizes, cpu::Values& values,
                const Observer& observer, const cpu::NodeRunner& run_node = {}) const;
  void run_stages(const Call& call, vulkan::Recording* recording, cpu::Values& values);
  std::vector<Tensor> run_and_commit(const Call& call, vulkan::Recording* recording);
  void take_back(const std::function<void()>& afterwards);

  std::shared_ptr<const Blueprint> blueprint_;
  const Graph& graph_;
  std::unique_ptr<GpuProgram> gpu_;
  std::map<const Graph*, std::unique_ptr<Runner>> bodies_;
  std::vector<NodeId> input_nodes_;
  std::vector<NodeId> state_nodes_;
  std::vector<NodeId> host_results_;  // the answers, and the next values of states on the CPU
  cpu::Values constants_;             // all that the CPU needs of the file
  std::vector<Array> states_;         // empty for those on the GPU
  vulkan::Recording* under_way_ = nullptr;
  bool has_lost_state_ = false;
};

}  // namespace pumice
