#pragma once

#include "runtime/program.h"
#include "runtime/runner.h"

namespace pumice {

/// One user of a program. It has the state, which its methods share, and the activations and
/// recordings of each form that it has run. Calls may come from any thread, and take turns.
class Instance {
 public:
  explicit Instance(std::shared_ptr<Program> program);

  /// Keeps other threads out until the end of the scope.
  class Turn {
   public:
    enum Intent : uint8_t { kToRead, kToChange };
    Turn(const Instance& instance, Intent intent);

   private:
    Turns::Turn turn_;
  };

  Program& program() const { return *program_; }
  const std::shared_ptr<Program>& shared_program() const { return program_; }
  /// This process is a fork, and cannot go on with it.
  bool is_stranded() const {
    return turns_.is_abandoned() || program_->is_abandoned() ||
           (program_->adapter() && vulkan::was_forked());
  }

  /// So that it does not keep forms alive that no call will use. It gives no error: one that is
  /// busy, or cannot, catches up at its next call.
  void catch_up_if_idle();

  // The rest need a Turn.

  /// What this instance knows of a method.
  struct Use : Method {
    /// What made the last call, or else is to make the first.
    Runner* latest = nullptr;
    /// The last sizes that needed `plainer`.
    Sizes plainer_sizes;
    std::shared_ptr<ResultPool> result_pool;  // made on first use
    std::set<size_t> noted_conversions;
  };
  /// Takes up the program's latest forms, and lets go of what it had for earlier ones.
  void catch_up();
  /// As of the last `catch_up`.
  std::deque<Use>& methods() { return methods_; }
  Runner& runner_of(const std::shared_ptr<Form>& form);
  const std::shared_ptr<vulkan::Device>& device() const { return device_; }

  /// From within a call, as in a signal's handler, they are as before it.
  std::vector<Array> read_states(const std::vector<StoredArray>& initial);
  /// Every state has its initial value again. Also opens the device again, if it was lost.
  void reset();
  /// Each is known by its initial value. All or nothing.
  void set_states(std::vector<std::pair<StoredArray, Array>> values);

  Observer observer;
  /// A call's random numbers follow from these: the seed, and how many calls have drawn since it.
  uint64_t seed = 0;
  uint64_t drawing_calls = 0;

 private:
  mutable Turns turns_;
  const std::shared_ptr<Program> program_;
  std::shared_ptr<vulkan::Device> device_;
  States states_;
  uint64_t version_ = 0;
  std::deque<Use> methods_;
  std::map<const Form*, Runner> runners_;
};

}  // namespace pumice
