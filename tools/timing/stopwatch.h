#pragma once

#include "runtime/session.h"

namespace pumice::perf {

/// One thing that a call did. Times are in microseconds from the start of the call.
struct Step {
  enum class Kind : uint8_t {
    Cpu,         // a primitive on the CPU
    Submission,  // a partition as the host sees it: staging, submitting and waiting
    Partition,   // the same on the device, which the kinds below divide if kernels are timed
    Upload,
    Gap,
    Kernel,
    Download,
  };
  Kind kind;
  const Executable* executable;  // the model's, or that of the body of a loop
  int id;                        // a node, a kernel (for a gap, the next) or a stage
  double start;
  double duration;
};

struct TimedCall {
  double duration = 0;  // from host input to host output
  std::vector<Step> steps;

  double time_in(Step::Kind kind) const;
};

/// Times calls of a session, each on the same inputs and from the saved state.
class Stopwatch {
 public:
  Stopwatch(Session& session, std::span<const Array> inputs);
  ~Stopwatch() { session_.observe({}); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  /// Calls at least once, so that the commands for `timing` are recorded.
  void warm_up(vulkan::Timing timing, double seconds);
  /// Calls for `seconds`, but at least `least` times and at most a thousand.
  std::vector<TimedCall> sample(vulkan::Timing timing, double seconds, size_t least);

  /// Of the latest call.
  const std::vector<Tensor>& outputs() const { return outputs_; }
  const Sizes& sizes() const { return sizes_; }

 private:
  TimedCall call(vulkan::Timing timing);

  Session& session_;
  std::span<const Array> inputs_;
  std::vector<Tensor> outputs_;
  Sizes sizes_;
};

/// The steps of `calls`, which all took the same ones, each with its median duration.
TimedCall median_steps(const std::vector<TimedCall>& calls);

}  // namespace pumice::perf
