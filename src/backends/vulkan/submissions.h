// Cuts a command list into the steps of command buffers. It calls no Vulkan.
#pragma once

#include <set>

#include "device/commands.h"
#include "device/profile.h"

namespace pumice::vulkan {

/// From this size a transfer goes in pieces, and as close to its kernels as it can. The host then
/// copies one piece while the device moves another, or computes.
constexpr int64_t kLargeTransferBytes = 1 << 20;

struct Step {
  enum class Kind : uint8_t {
    StartStage,
    Upload,  // `count` bytes of the buffer `index`, from `first`
    AwaitUploads,
    Dispatch,  // `count` workgroups of the stage's dispatch `index`, from `first`
    AwaitKernels,
    AwaitResults,
    Download,  // as Upload
    EndStage,
  };
  Kind kind;
  int index = 0;
  int64_t first = 0;
  int64_t count = 0;
};

/// One command buffer.
struct Submission {
  int stage;
  std::vector<Step> steps;
  bool has_uploads = false;
  bool has_downloads = false;
  /// It must end before the next is submitted, for the watchdog or since it ends its stage.
  bool is_awaited = false;
  /// It ends only so that it can run while the next is recorded. Later, both go together.
  bool is_head_start = false;
};

struct Cutting {
  const DeviceProfile& profile;
  /// Uploads and downloads that are copied from or to memory that each run attaches.
  const std::set<BufferId>& attached;
  /// Whether every kernel waits for the one before it.
  bool separates_kernels;
  bool has_head_starts;
  /// Whether a stage's end has a submission to itself, so that attached copies can precede it.
  bool ends_apart = false;
};
std::vector<Submission> cut_into_submissions(const CommandList& plan, const Cutting& how);

}  // namespace pumice::vulkan
