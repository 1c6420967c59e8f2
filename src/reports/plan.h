#pragma once

#include "pumice/plan.h"
#include "reports/plan_report.h"
#include "runtime/session.h"

namespace pumice::reports {

/// Read from the very schedule that the session runs.
PlanReport plan_report_of(const Session& session);
Plan plan_of(const Session& session);

struct FilePlan {
  PlanReport report;
  Plan plan;              // the same, for users
  std::string obstacles;  // why it cannot run, if it cannot
};
struct PlanObserver {
  /// Is handed each method, in the plan's order.
  std::function<void(const Executable&)> on_method;
  /// Whether those are to have `printed_stages`.
  bool wants_stages = false;
};
/// Covers every model in the file, unless `options` name one.
FilePlan plan_file(const Source& source, const Options& options, const PlanObserver& observer = {});

/// What `Plan::text` and `Plan::html` give. They throw if `json` is damaged.
std::string plan_text(const std::string& json, bool show_fallbacks, bool show_ops);
std::string plan_page(const std::string& json);

}  // namespace pumice::reports
