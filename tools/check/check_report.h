// What a check found. docs/json.md explains each field.
#pragma once

#include "reports/plan_report.h"

namespace pumice::reports {

/// Of one value against its reference.
struct Finding {
  double error = 0;
  std::string fault;
  bool passed = false;
  PUMICE_FIELDS(error, fault, passed)
};

/// Shows the first call that failed, or else the one with the largest error.
struct CheckedEffect : Finding {
  std::string name;
  int call = 1;
  std::optional<Finding> expected;
  PUMICE_FIELDS(name, error, fault, passed, call, expected)
};

struct Mismatch : Finding {
  size_t kernel = 0;
  std::string variant;
  std::vector<OpIdentity> ops;
  std::string option;
  PUMICE_MORE_FIELDS(Finding, kernel, variant, ops, option)
};

struct CheckReport {
  int format_version = 1;
  std::string file, device;
  double tolerance = 0;
  bool passed = false;
  std::vector<CheckedEffect> outputs, written_inputs, states;
  int calls = 0, repeats = 0, varying_runs = 0;
  Nullable<Mismatch> first_mismatch;
  PUMICE_FIELDS(format_version, file, device, tolerance, passed, outputs, written_inputs, states,
                calls, repeats, varying_runs, first_mismatch)
};

std::string check_text(const CheckReport& report);

}  // namespace pumice::reports
