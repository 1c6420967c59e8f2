#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/source.h"

namespace pumice {

/// The user's block and allow lists. docs/placement.md gives the matching rules.
struct Filters {
  std::vector<std::string> nn_module_blocklist;
  std::vector<std::string> nn_module_allowlist;
  std::vector<std::string> module_path_blocklist;
  std::vector<std::string> module_path_allowlist;
  std::vector<std::string> operator_blocklist;
  std::vector<std::string> operator_allowlist;
};

/// Why an op is off the GPU, and what the user can do about it.
struct Fallback {
  std::string reason;
  std::string remedy;
  /// False where the GPU could run the op and was only told not to.
  bool necessary = false;
};

/// By the position of each op that is off the GPU.
using Fallbacks = std::map<int, Fallback>;

/// The ops that the filters send to the CPU. Adds a warning for each entry that matches no op.
Fallbacks apply_filters(const std::vector<SourceOp>& ops, const Filters& filters,
                        std::vector<std::string>& warnings);

/// The ops with a primitive that no GPU kernel can run.
Fallbacks find_cpu_only_ops(const Graph& lowered);

/// Sets the unit of each node from that of its op.
void assign_units(Graph& lowered, const Fallbacks& fallbacks);

/// Whether `glob` matches `path` or one of its ancestors. `*` stays within one segment.
bool matches_module_path(std::string_view glob, std::string_view path);
/// Whether `glob` matches any module around the op.
bool is_under(const std::string& glob, const SourceOp& op);
/// In `fp32_paths`, the ops that are in no module but the model itself.
constexpr const char* kOwnOps = ".";
/// A glob for the op's innermost module. Empty if that is the model itself.
std::string module_glob(const SourceOp& op);
/// The entries of a list option, as they are typed in a shell.
std::string as_flag_value(const std::set<std::string>& entries);

}  // namespace pumice
