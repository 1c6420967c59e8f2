// What one process of a benchmark finds. docs/json.md explains each field, under "Results".
// Other builds read these, so fields may be added but never changed.
#pragma once

#include "reports/document.h"
#include "tools/timing/identity.h"

namespace pumice::perf {

using reports::Document;

/// A kernel, the work of some ops on the CPU, or a transfer, by its main op.
struct WorkLabel {
  std::string name, op, module_path, variant;
  PUMICE_FIELDS(name, op, module_path, variant)
};

struct TimedWork : WorkLabel {
  double time_us = 0;
  Document unknown;
  PUMICE_FIELDS(name, op, module_path, variant, time_us)
};

struct InputIdentity {
  std::string dtype;
  std::vector<int64_t> shape;
  std::optional<std::string> digest;
  Document unknown;
  PUMICE_FIELDS(dtype, shape, digest)
};

struct Counters {
  int64_t dispatches = 0, cpu_ops = 0, transfer_bytes = 0, peak_bytes = 0;
  Document unknown;
  PUMICE_FIELDS(dispatches, cpu_ops, transfer_bytes, peak_bytes)
};

using Samples = std::optional<std::vector<double>>;

/// Has an `error` and a `status`, or else figures. A plan gives none after `counters`.
struct Measurement {
  std::optional<std::string> error;
  std::optional<int64_t> status;
  std::optional<DeviceIdentity> device;
  std::optional<std::vector<InputIdentity>> inputs;
  std::optional<Counters> counters;
  std::optional<double> load_ms;
  std::optional<int64_t> batch;
  std::optional<std::vector<TimedWork>> kernels;
  std::optional<double> output_error;
  Samples samples_ms, device_samples_ms;
  PUMICE_FIELDS(error, status, device, inputs, counters, load_ms, batch, kernels, output_error,
                samples_ms, device_samples_ms)
};

}  // namespace pumice::perf
