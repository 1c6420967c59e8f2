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
/// `on_shader` is handed each kernel's shader, in the plan's order.
FilePlan plan_file(const Source& source, const Options& options,
                   const std::function<void(const Shader&)>& on_shader = {});

/// What `Plan::text` and `Plan::html` give.
std::string plan_text(const std::string& json, bool show_fallbacks, bool show_ops);
std::string plan_page(const std::string& json);

/// The bytes that a kernel reads and writes.
int64_t bytes_moved(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes);

}  // namespace pumice::reports
