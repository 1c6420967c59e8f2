#pragma once

#include <mutex>

#include "runtime/call_log.h"
#include "runtime/gpu_program.h"
#include "runtime/state_guard.h"

namespace pumice {

/// A loaded model: runs the stages of its blueprint in order, and owns its state.
/// Calls may come from any thread, and take turns.
class Session {
 public:
  Session(const std::filesystem::path& path, const Options& options);
  /// `adapter` must be what the blueprint was planned for; null for the CPU.
  Session(std::shared_ptr<Blueprint> blueprint, const vulkan::Adapter* adapter);

  /// What a tool sees of a call before its values are dropped.
  struct Inspection {
    const Sizes& sizes;
    const GpuProgram* gpu;  // null if nothing ran there
    const vulkan::Recording* recording;
  };

  /// Inputs that the model writes in place are updated, as in PyTorch. A call that is refused or
  /// interrupted changes neither them nor the state.
  std::vector<Tensor> run(std::span<const Array> inputs,
                          const Instrumentation& instrumentation = {},
                          const std::function<void(const Inspection&)>& inspect = {});
  /// The same, with inputs that may lie on the GPU. If `keeps_results`, those may too.
  DeviceArrays run_resident(const DeviceArrays& inputs, bool keeps_results);
  void reset();
  /// In place of the observer before it.
  void observe(const Observer& observer);
  /// The buffers that calls change, in a fixed order.
  std::vector<Array> states();
  void set_states(const std::vector<Array>& states);

  /// It may change in a call, if a kernel for new sizes is rejected; hold `lock` to read it
  /// meanwhile.
  const Blueprint& blueprint() const { return blueprint_; }
  std::unique_lock<std::mutex> lock() const { return std::unique_lock(mutex_); }
  GpuProgram* gpu() const { return gpu_.get(); }

 private:
  Session(const std::filesystem::path& path, const Options& options,
          const vulkan::Adapter* adapter);
  void adopt_compilation();
  void store_states(const std::vector<Array>& states);
  void require_weights() const;
  std::vector<Tensor> run_empty(std::span<const Array> inputs);
  void run_stages(vulkan::Recording* recording, const Sizes& sizes, cpu::Values& values,
                  CallLog* log, const vulkan::Attachments& attachments);
  std::vector<Tensor> execute(std::span<const Array> inputs, const Sizes& sizes,
                              const Instrumentation& instrumentation,
                              const std::function<void(const Inspection&)>& inspect,
                              ResidentCall* resident = nullptr);
  vulkan::Recording* prepare(const Sizes& sizes, const Instrumentation& instrumentation);
  cpu::Values starting_values(std::span<const Array> inputs);
  void evaluate(std::span<const NodeId> targets, const Sizes& sizes, cpu::Values& values,
                const cpu::NodeRunner& run_node = {}) const;

  mutable std::mutex mutex_;
  std::shared_ptr<Blueprint> shared_blueprint_;  // A body's is also its outer blueprint's.
  Blueprint& blueprint_;
  std::map<const Graph*, std::unique_ptr<Session>> bodies_;
  std::shared_ptr<vulkan::Device> device_;
  bool is_adopted_ = false;
  bool calls_read_file_ = false;
  std::unique_ptr<GpuProgram> gpu_;
  std::unique_ptr<StateGuard> guard_;         // if there is state on the GPU
  std::unique_ptr<Session> for_empty_sizes_;  // made on first use
  std::shared_ptr<ResultPool> result_pool_;   // likewise
  Observer observer_;
  std::vector<NodeId> input_nodes_;
  std::vector<NodeId> state_nodes_;
  std::vector<NodeId> host_results_;  // the outputs, and the next values of states on the CPU
  cpu::Values constants_;             // folded for the CPU
  std::vector<Array> states_;         // stale for those on the GPU
  std::set<size_t> noted_conversions_;
};

}  // namespace pumice
