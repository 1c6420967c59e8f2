#pragma once

#include "runtime/call_log.h"
#include "runtime/gpu_runner.h"
#include "runtime/states.h"

namespace pumice {

/// What a tool sees of a call before its values are dropped.
struct Inspection {
  const Executable& executable;
  const Sizes& sizes;
  const GpuRunner* gpu;  // null if nothing ran there
};
using Inspector = std::function<void(const Inspection&)>;

/// Is handed a call's results while it can still be taken back, which it is if this throws.
template <typename Results>
using Delivery = std::function<void(const Results&)>;

/// Makes one instance's calls of one form.
class Runner {
 public:
  /// `device` is null for the CPU.
  Runner(std::shared_ptr<Form> form, const std::shared_ptr<vulkan::Device>& device, States& states);

  struct Call {
    std::span<const Array> inputs;
    const Sizes& sizes;
    const Instrumentation& instrumentation;
    const Observer& observer;
    Inspector inspect;
    /// If there is one, it gets the results.
    ResidentCall* resident = nullptr;
    Delivery<std::vector<Tensor>> deliver;
    /// Of its random numbers, if it draws any and the inputs do not end with that.
    std::optional<Array> key;

    bool has_on_device(int input) const {
      return resident && resident->residence().inputs.contains(input);
    }
  };
  /// Runs the stages, checks and delivers their results, and only then commits. Whatever it throws,
  /// the state and the inputs are as before, unless the state is lost. After KernelsRejected or
  /// HalfOverflow, another executable can make the call.
  std::vector<Tensor> run(const Call& call);
  /// Does what the first call at these sizes would, short of running and of moving the state.
  void prepare(const Sizes& sizes);

  /// Brings the state to where this form keeps it.
  void take_state() { states_.arrange(places_); }
  /// Moves what it has on the device to the host, so that its memory can go.
  void give_up_state();
  /// Whether a call may read weights where the program was given them.
  bool reads_weights() const {
    return !form_->constants().empty() || !bodies_.empty() || !gpu_ || !gpu_->has_run() ||
           !graph_.measured.empty();
  }
  bool is_in_call() const { return is_in_call_; }
  /// From within a call: runs `look` while the state is as it was before the call.
  void look_back(const std::function<void()>& look);

  const Form& form() const { return *form_; }
  const Executable& executable() const { return executable_; }
  const GpuRunner* gpu() const { return gpu_.get(); }

 private:
  cpu::Values starting_values(const Call& call) const;
  void evaluate(std::span<const NodeId> targets, const Sizes& sizes, cpu::Values& values,
                const Observer& observer, const cpu::NodeRunner& run_node = {});
  /// Gives all the sizes.
  Sizes run_stages(const Call& call, cpu::Values& values);
  std::vector<Tensor> run_and_commit(const Call& call);
  void take_back(const std::function<void()>& afterwards);

  std::shared_ptr<Form> form_;
  const Executable& executable_;
  const Graph& graph_;
  States& states_;
  States::Wanted places_;  // of each of the graph's states
  std::unique_ptr<GpuRunner> gpu_;
  std::map<const Graph*, std::unique_ptr<Runner>> bodies_;
  std::vector<NodeId> input_nodes_;
  std::vector<NodeId> state_nodes_;
  std::set<NodeId> downloads_;
  cpu::Journal journal_;  // of the state on the host
  bool is_in_call_ = false;
};

}  // namespace pumice
