#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace pumice {

enum class ComputeUnits : uint8_t {
  All,      ///< The GPU, with the CPU for what it cannot or may not run.
  GpuOnly,  ///< An op that would fall back is an error.
  CpuOnly,
};

enum class Precision : uint8_t {
  Model,  ///< The model's own dtypes.
  Fp16,   ///< Rounds the operands of products to half precision, and uses the matrix units.
  Bf16,   ///< The same in bfloat16, which has float32's range and fewer digits.
};

enum class Weights : uint8_t {
  Model,  ///< As they were saved.
  Int8,
  Int4,
};

/// When the kernels for other sizes than the example's are compiled.
enum class Buckets : uint8_t {
  Lazy,   ///< By the first call that needs them.
  Ahead,  ///< At load.
};

/// How a model is loaded. Set fields by name: later releases add more.
struct Options {
  /// An index, part of a name, or "cpu". Empty: the best hardware GPU, or else the CPU.
  std::string device;
  ComputeUnits compute_units = ComputeUnits::All;
  Precision precision = Precision::Model;
  /// A built-in profile's name or a profile's JSON file, within which the device is kept.
  std::string target;
  /// A file from `pumice tune`. Empty: the one in the cache folder, if there is one.
  std::string tuning;
  /// Which model to load from an archive that holds several.
  std::string method;

  /// Blocklists win, and an op must match every allowlist that is given to run on the GPU.
  /// These match a substring of the class name of any module around the op.
  std::vector<std::string> nn_module_blocklist;
  std::vector<std::string> nn_module_allowlist;
  /// Globs on module paths, children included. `*` stays within one segment.
  std::vector<std::string> module_path_blocklist;
  std::vector<std::string> module_path_allowlist;
  /// "aten.add.Tensor", or "aten.add" for every overload.
  std::vector<std::string> operator_blocklist;
  std::vector<std::string> operator_allowlist;

  /// Receives notes and warnings. If empty, they go to standard error.
  std::function<void(const std::string&)> on_note;

  /// How large weight matrices are stored.
  Weights weights = Weights::Model;
  /// How many neighbouring low-bit weights share a scale.
  int weight_group_size = 32;
  /// Globs on the paths of modules whose weights stay as they were saved.
  std::vector<std::string> weights_exempt_paths;

  /// Globs on the paths of modules whose products keep float32 under `Fp16` or `Bf16`.
  std::vector<std::string> fp32_paths;

  /// Is asked often, on the thread that waits, while the model loads or runs. True throws
  /// Cancelled.
  std::function<bool()> should_stop;

  Buckets buckets = Buckets::Lazy;
  /// How many instances will run at once. Each kernel then leaves room on the GPU for the others'.
  int concurrency = 1;
  /// Of random ops. With none, each load and each instance draws other numbers.
  std::optional<uint64_t> seed;
};

}  // namespace pumice
