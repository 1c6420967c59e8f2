#include "compiler/placement.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "base/glob.h"

namespace pumice {
namespace {

using Matcher = bool (*)(const std::string& entry, const SourceOp& op);

bool matches_class(const std::string& entry, const SourceOp& op) {
  return std::ranges::any_of(op.modules, [&](const Module& module) {
    return module.type.find(entry) != std::string::npos;
  });
}

bool matches_operator(const std::string& entry, const SourceOp& op) {
  return op.target == entry || op.target.substr(0, op.target.rfind('.')) == entry;
}

struct List {
  std::string_view option;
  const std::vector<std::string>& entries;
  Matcher matches;
  bool blocks;
};

}  // namespace

bool matches_module_path(std::string_view glob, std::string_view path) {
  return !path.empty() && matches_glob(glob, path);
}

bool is_under(const std::string& glob, const SourceOp& op) {
  return std::ranges::any_of(
      op.modules, [&](const Module& module) { return matches_module_path(glob, module.path); });
}

std::string module_glob(const SourceOp& op) {
  std::string path = op.modules.empty() ? "" : op.modules.back().path;
  std::ranges::replace_if(
      path, [](char letter) { return std::strchr(",[*\\", letter) != nullptr; }, '?');
  return path;
}

std::string as_flag_value(const std::set<std::string>& entries) {
  std::string word = fmt::format("{}", fmt::join(entries, ","));
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) || std::strchr("._,-", letter);
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

Fallbacks apply_filters(const std::vector<SourceOp>& ops, const Filters& filters,
                        std::vector<std::string>& warnings) {
  Fallbacks fallbacks;
  const bool has_modules =
      std::ranges::any_of(ops, [](const SourceOp& op) { return !op.modules.empty(); });
  // Blocklists come first, so that theirs is the reason given.
  for (const List& list :
       {List{"nn_module_blocklist", filters.nn_module_blocklist, matches_class, true},
        List{"module_path_blocklist", filters.module_path_blocklist, is_under, true},
        List{"operator_blocklist", filters.operator_blocklist, matches_operator, true},
        List{"nn_module_allowlist", filters.nn_module_allowlist, matches_class, false},
        List{"module_path_allowlist", filters.module_path_allowlist, is_under, false},
        List{"operator_allowlist", filters.operator_allowlist, matches_operator, false}}) {
    if (!has_modules && list.matches != matches_operator && !list.entries.empty()) {
      warnings.push_back(fmt::format(
          "{} is ignored: the file has no module names (a .pte keeps none). Filter by operator, or "
          "load a .pt2",
          list.option));
      continue;
    }
    for (const std::string& entry : list.entries) {
      if (entry.empty()) fail("{} has an empty entry", list.option);
      if (std::ranges::none_of(ops, [&](const SourceOp& op) { return list.matches(entry, op); })) {
        warnings.push_back(fmt::format("\"{}\" in {} matches no op", entry, list.option));
      }
    }
    for (int position = 0; position < std::ssize(ops) && !list.entries.empty(); ++position) {
      const auto match = std::ranges::find_if(list.entries, [&](const std::string& entry) {
        return list.matches(entry, ops[position]);
      });
      if (list.blocks && match != list.entries.end()) {
        fallbacks.try_emplace(position,
                              Fallback{fmt::format("matches \"{}\" in {}", *match, list.option),
                                       "remove that entry"});
      } else if (!list.blocks && match == list.entries.end()) {
        fallbacks.try_emplace(position, Fallback{fmt::format("matches nothing in {}", list.option),
                                                 "add an entry for it, or drop the list"});
      }
    }
  }
  return fallbacks;
}

Fallbacks find_cpu_only_ops(const Graph& lowered) {
  Fallbacks fallbacks;
  const std::vector<bool> live = lowered.live();
  const auto is_double = [&](NodeId id) { return lowered[id].type.dtype == DType::Float64; };
  for (NodeId id = 0; id < lowered.size(); ++id) {
    const Node& node = lowered[id];
    if (!live[id] || !node.computes() || node.origin.ops.empty()) continue;
    if (const auto* linalg = node.as<prim::Linalg>(); linalg && !linalg->has_kernel()) {
      fallbacks[node.origin.ops[0]] = {"QR, SVD and eigenvectors have no GPU kernel",
                                       "use solve, inv or cholesky where they will do", true};
    }
    if (const auto* scatter = node.as<prim::Scatter>();
        scatter && !scatter->has_kernel(node.type.dtype)) {
      fallbacks[node.origin.ops[0]] = {"of int64 updates, a GPU kernel can only add",
                                       "convert to int32 before exporting", true};
    }
    if (is_double(id) || std::ranges::any_of(node.inputs, is_double)) {
      fallbacks[node.origin.ops[0]] = {"GPU kernels have no float64",
                                       "convert to float32 before exporting", true};
    }
  }
  return fallbacks;
}

void assign_units(Graph& lowered, const Fallbacks& fallbacks) {
  for (NodeId id = 0; id < lowered.size(); ++id) {
    Origin& origin = lowered[id].origin;
    if (!origin.ops.empty() && !lowered[id].is<prim::Loop>()) {
      origin.unit = fallbacks.contains(origin.ops[0]) ? Unit::Cpu : Unit::Gpu;
    } else {
      origin.unit = Unit::Cpu;  // It prepares a result for the caller, or drives a loop.
    }
  }
}

}  // namespace pumice
