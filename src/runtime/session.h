#pragma once

#include "base/turns.h"
#include "runtime/promotion.h"
#include "runtime/runner.h"

namespace pumice {

/// A loaded model. It checks each call, finds a blueprint that can make it, and carries the state
/// from one blueprint to another. Calls may come from any thread, and take turns.
class Session {
 public:
  Session(const Source& source, const Options& options);
  /// `adapter` must be what the blueprint was planned for; null for the CPU.
  Session(std::shared_ptr<const Blueprint> blueprint, const vulkan::Adapter* adapter);

  /// Inputs that the model writes in place are updated, as in PyTorch. A call that is refused or
  /// interrupted changes neither them nor the state.
  std::vector<Tensor> run(std::span<const Array> inputs,
                          const Instrumentation& instrumentation = {},
                          const Inspector& inspect = {},
                          const Delivery<std::vector<Tensor>>& deliver = {});
  /// The same, with inputs that may lie on the GPU. If `keeps_results`, those may too.
  DeviceArrays run_resident(const DeviceArrays& inputs, bool keeps_results,
                            const Delivery<DeviceArrays>& deliver = {});
  /// Whether calls change anything: state, or inputs.
  bool has_effects() const;
  /// Also opens the device again, if it was lost.
  void reset();
  /// In place of the observer before it.
  void observe(const Observer& observer);
  /// The buffers that calls change, in a fixed order. From within a call, as in a signal's
  /// handler, they are as before it.
  std::vector<Array> states();
  void set_states(const std::vector<Array>& states);

  /// As it was given, for what no adjustment changes: the program, its inputs and its options.
  const Blueprint& blueprint() const { return *given_; }
  /// This process is a fork, and cannot go on with it.
  bool is_stranded() const { return turns_.is_abandoned() || (device_ && vulkan::was_forked()); }

  /// Keeps other threads out until the end of the scope.
  class Turn {
   public:
    enum Intent : uint8_t { kToRead, kToChange };
    Turn(const Session& session, Intent intent);

   private:
    Turns::Turn turn_;
  };
  /// A call may replace the three below; hold a Turn to read them meanwhile.
  /// What runs at the example's sizes, and at any others that it fits.
  const Blueprint& usual_blueprint() const { return *usual_.blueprint; }
  /// What made the last call, and its part on the GPU, if any.
  const Blueprint& latest_blueprint() const { return *latest_->blueprint; }
  const GpuProgram* gpu() const { return latest_->runner ? latest_->runner->gpu() : nullptr; }

 private:
  struct Form {
    std::shared_ptr<const Blueprint> blueprint;
    std::unique_ptr<Runner> runner;  // made on first use
  };

  Session(const Source& source, const Options& options, const vulkan::Adapter* adapter);
  std::vector<Tensor> call(std::span<const Array> inputs, const Instrumentation& instrumentation,
                           const Inspector& inspect, ResidentCall* resident,
                           const Delivery<std::vector<Tensor>>& deliver);
  void until_it_fits(const Sizes& sizes, Promotion& promotion,
                     const std::function<void(Form&)>& attempt);
  Form& demote(Form& form, const KernelsRejected& rejected, const Sizes& sizes);
  Form& form_for_empty_sizes();
  void replace(Form& form, Adjustments adjustments, const Form& from, const Sizes& sizes);
  void drop(Form& form);
  Runner& runner_of(Form& form) const;
  Runner& take_state(Form& form);
  void require_state() const;
  void park_state();
  void reopen_device();
  void store_states(std::vector<Array> states);
  void note_conversions(std::span<const Array> inputs);

  mutable Turns turns_;
  const std::shared_ptr<const Blueprint> given_;
  std::shared_ptr<vulkan::Device> device_;
  Form usual_;
  /// For the last sizes at which some kernels of `usual_` were rejected: those of `plainer_ops_`.
  Form plainer_;
  Sizes plainer_sizes_;
  std::set<int> plainer_ops_;
  Form for_empty_sizes_;
  Form* latest_ = &usual_;
  /// The runner that has the state, or else it is in `parked_states_`.
  Runner* holder_ = nullptr;
  std::vector<Array> parked_states_;
  std::shared_ptr<ResultPool> result_pool_;  // made on first use
  Observer observer_;
  std::set<size_t> noted_conversions_;
};

}  // namespace pumice
