// What a profile says. docs/json.md explains each field.
#pragma once

#include "reports/plan_report.h"
#include "tools/timing/ceilings.h"
#include "tools/timing/measurement.h"

namespace pumice::perf {

constexpr int kProfileVersion = 1;

struct CallTimes {
  double total_us, device_us, cpu_us, host_us, kernel_us, gap_us, transfer_us;
  int64_t dispatches;
  PUMICE_FIELDS(total_us, device_us, cpu_us, host_us, kernel_us, gap_us, transfer_us, dispatches)
};

struct ProfiledTransfer : TimedWork {
  int calls = 0;
  int64_t bytes = 0;
  double gb_per_s = 0;
  PUMICE_MORE_FIELDS(TimedWork, calls, bytes, gb_per_s)
};

struct ProfiledKernel : ProfiledTransfer {
  int id = 0;
  std::vector<std::string> ops;
  double gap_us = 0;
  int64_t flops = 0;
  double gflop_per_s = 0, bandwidth_share = 0, arithmetic_share = 0;
  std::string bound;
  PUMICE_MORE_FIELDS(TimedWork, calls, bytes, id, ops, gap_us, flops, gb_per_s, gflop_per_s,
                     bandwidth_share, arithmetic_share, bound)
};

struct ProfiledOp : reports::OpIdentity {
  reports::OpUnit unit;
  std::vector<int64_t> kernels;
  double time_us;
  PUMICE_MORE_FIELDS(OpIdentity, unit, kernels, time_us)
};

/// Of the ops that have the same `name` in their field `key`.
struct TimeTotal {
  const char* key;
  std::string name;
  int ops = 0;
  double time_us = 0;

  void for_each_field(const auto& visit) const {
    visit(key, name);
    visit("ops", ops);
    visit("time_us", time_us);
  }
};

struct ProfileReport {
  int format_version = kProfileVersion;
  std::string file;
  DeviceIdentity device;
  std::string precision;
  size_t calls = 0;
  CallTimes summary{};
  reports::Nullable<Ceilings> ceilings;
  std::vector<ProfiledKernel> kernels;
  std::vector<TimedWork> cpu_ops;
  std::vector<ProfiledTransfer> transfers;
  std::vector<ProfiledOp> ops;
  std::vector<TimeTotal> operators, modules;
  PUMICE_FIELDS(format_version, file, device, precision, calls, summary, ceilings, kernels, cpu_ops,
                transfers, ops, operators, modules)
};

/// With the time of each op.
struct TimedPlan : reports::PlanReport {
  CallTimes measured;
  PUMICE_MORE_FIELDS(PlanReport, measured)
};

/// Each table is cut to its `most_rows` slowest; 0 keeps all.
std::string profile_text(const ProfileReport& report, size_t most_rows);
std::string profile_csv(const ProfileReport& report);

}  // namespace pumice::perf
