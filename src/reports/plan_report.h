// What a plan says. docs/json.md explains each field.
#pragma once

#include <array>
#include <map>
#include <string>

#include "ir/source.h"
#include "reports/fields.h"

namespace pumice::reports {

/// What every report says of a source op.
struct OpIdentity {
  std::string name, op, module_path, module_type, source;
  PUMICE_FIELDS(name, op, module_path, module_type, source)
};

inline OpIdentity identity_of(const SourceOp& op) {
  const Module module = op.modules.empty() ? Module() : op.modules.back();
  return {op.name, op.target, module.path, module.type, op.location};
}

enum class OpUnit : uint8_t { Gpu, Cpu, Folded, Unsupported };
constexpr auto words_of(OpUnit) { return std::array{"gpu", "cpu", "folded", "unsupported"}; }

struct PlannedOp : OpIdentity {
  std::string model;
  OpUnit unit = OpUnit::Folded;
  std::string reason, remedy;
  std::vector<OpUnit> capable_units;
  std::vector<int64_t> kernels;
  std::vector<std::string> inputs, outputs;
  int64_t flops = 0, bytes = 0;
  std::optional<std::string> weights;
  std::optional<double> time_us;  // on the page of a profile
  PUMICE_FIELDS(name, op, module_path, module_type, source, model, unit, reason, remedy,
                capable_units, kernels, inputs, outputs, flops, bytes, weights, time_us)
};

struct PlannedKernel {
  int64_t id = 0;
  std::string variant, rule, problem;
  std::vector<int64_t> ops;
  int64_t workgroups = 0;
  bool barrier = false;
  int64_t flops = 0, bytes = 0;
  PUMICE_FIELDS(id, variant, rule, problem, ops, workgroups, barrier, flops, bytes)
};

struct PlannedStep {
  std::string kind, model;
  std::optional<int64_t> ops, first_kernel, dispatches, flops, bytes;
  PUMICE_FIELDS(kind, model, ops, first_kernel, dispatches, flops, bytes)
};

struct PlanSummary {
  int64_t gpu = 0, cpu = 0, folded = 0, unsupported = 0;
  int64_t partitions = 0, dispatches = 0, transfer_bytes = 0;
  int64_t peak_bytes = 0, weight_bytes = 0, state_bytes = 0, saved_state_bytes = 0;
  int64_t activation_bytes = 0, live_activation_bytes = 0;
  PUMICE_FIELDS(gpu, cpu, folded, unsupported, partitions, dispatches, transfer_bytes, peak_bytes,
                weight_bytes, state_bytes, saved_state_bytes, activation_bytes,
                live_activation_bytes)
};

/// The summary's count of ops for each OpUnit.
inline constexpr std::array kOpCounts{&PlanSummary::gpu, &PlanSummary::cpu, &PlanSummary::folded,
                                      &PlanSummary::unsupported};

using CountsByOp = std::map<std::string, int64_t>;

struct DelegatedPartition {
  std::string backend, file;
  uint64_t offset = 0, bytes = 0;
  Nullable<std::string> function;
  Nullable<CountsByOp> ops;
  Nullable<uint64_t> weight_bytes;
  PUMICE_FIELDS(backend, bytes, file, function, offset, ops, weight_bytes)
};

/// How ExecuTorch split a method of a .pte, which has no bearing on how Pumice runs it.
struct Delegation {
  CountsByOp ops_outside;
  std::vector<DelegatedPartition> partitions;
  PUMICE_FIELDS(ops_outside, partitions)
};

struct PlannedModel {
  std::string name;
  PlanSummary summary;
  std::optional<Delegation> delegation;
  PUMICE_FIELDS(name, summary, delegation)
};

struct PlanReport {
  int64_t format_version = 1;
  std::string file, device, precision;
  bool dynamic = false;
  PlanSummary summary;
  std::vector<PlannedModel> models;
  std::vector<PlannedStep> timeline;
  std::vector<PlannedKernel> kernels;
  std::vector<PlannedOp> ops;
  PUMICE_FIELDS(format_version, file, device, precision, dynamic, summary, models, timeline,
                kernels, ops)
};

}  // namespace pumice::reports
