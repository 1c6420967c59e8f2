#pragma once

#include "reports/plan_report.h"
#include "tools/timing/measurement.h"
#include "tools/timing/stopwatch.h"

namespace pumice::perf {

/// Where the time of a call went, in the user's terms.
class Breakdown {
 public:
  /// A kernel, the primitives of some ops on the CPU, or a transfer. One in a loop adds up all its
  /// passes.
  struct Item {
    Step::Kind kind;
    std::string name;
    std::string variant;
    std::vector<int> ops;  // positions in the plan, the one with the most arithmetic first
    int kernel = -1;       // its id in the plan
    bool uses_matrix_units = false;
    int calls = 0;
    double time = 0;
    double gap = 0;  // before it
    double flops = 0;
    double bytes = 0;
  };

  /// `call` must have had its kernels timed, at `sizes`.
  Breakdown(const Session& session, const TimedCall& call, const Sizes& sizes);

  const reports::PlanReport& plan() const { return plan_; }
  /// In the order in which they first ran.
  const std::vector<Item>& items() const { return items_; }
  /// The item of the call's step at `position`, or null if it belongs to none.
  const Item* item_of(size_t position) const;
  WorkLabel label_of(const Item& item) const;
  TimedWork work_of(const Item& item) const {
    return {label_of(item), reports::rounded(item.time)};
  }
  /// For each op of the plan. The ops of an item share its time in proportion to their arithmetic.
  std::vector<double> op_times() const;

 private:
  void number_kernels(const Session& session, const Executable& executable, int& next);
  Item new_item(const Step& step) const;
  void add(Item& item, const Step& step) const;
  double flops_of(int op) const { return static_cast<double>(plan_.ops[op].flops); }

  struct KernelFacts {
    int id;
    std::string variant;
  };

  reports::PlanReport plan_;
  Sizes sizes_;
  std::map<std::pair<const Executable*, int>, KernelFacts> kernels_;
  std::vector<Item> items_;
  std::map<size_t, size_t> item_of_step_;
};

}  // namespace pumice::perf
