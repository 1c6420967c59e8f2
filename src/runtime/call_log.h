#pragma once

#include <chrono>
#include <functional>

#include "runtime/gpu_runner.h"

namespace pumice {

/// What one call did, on the host's clock. Each pass through the body of a loop is a call too.
struct CallLog {
  using Clock = std::chrono::steady_clock;
  enum class Work : uint8_t { Node, Stage };
  struct Entry {
    Work work;
    int id;  // of a node on the CPU, or of a stage on the GPU
    Clock::time_point start;
    Clock::time_point end;
  };

  const Executable& executable;
  const Sizes& sizes;
  const GpuRunner* gpu;  // null if nothing ran on a GPU
  std::vector<Entry> entries;

  /// Does `job`, and adds its entry.
  void time(Work work, int id, const std::function<void()>& job);
  /// The device's time for each entry of a stage that was submitted, with that of its kernels.
  struct Submission {
    Entry entry;
    vulkan::Recording::Interval whole;
    std::vector<vulkan::Recording::Interval> kernels;
  };
  std::vector<Submission> submissions() const;
};

/// A tool that sees the log of every call.
struct Observer {
  /// For calls that ask for no timing of their own.
  vulkan::Timing timing = vulkan::Timing::None;
  std::function<void(const CallLog&)> on_call;
};

}  // namespace pumice
