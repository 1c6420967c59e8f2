#pragma once

#include "pumice/plan.h"
#include "runtime/session.h"

namespace pumice::reports {

/// Read from the very schedule that the session runs.
Plan plan_of(const Session& session);

struct FilePlan {
  Plan plan;
  std::string obstacles;  // why it cannot run, if it cannot
};
/// Covers every model in the file, unless `options` name one.
/// Each kernel's GLSL and SPIR-V are written to `shaders`, unless that is empty.
FilePlan plan_file(const std::filesystem::path& path, const Options& options,
                   const std::filesystem::path& shaders = {});

/// The bytes that a kernel reads and writes.
int64_t bytes_moved(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes);

}  // namespace pumice::reports
