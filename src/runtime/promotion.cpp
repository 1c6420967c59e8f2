#include "runtime/promotion.h"

#include <algorithm>

#include "runtime/devices.h"

namespace pumice {
namespace {

// Of the ops that were fused into a product, those that multiply.
std::set<int> find_products(const Executable& executable) {
  std::set<int> ops;
  const Graph& graph = executable.lowered->graph;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is<prim::Matmul, prim::GroupedMatmul, prim::Convolution, prim::Attention>())
      ops.insert(graph[id].origin.ops.begin(), graph[id].origin.ops.end());
  }
  for (const auto& [source, body] : executable.bodies) ops.merge(find_products(*body));
  return ops;
}

// "block.3.mlp" gives "block.*.mlp". The first segment that is a number counts the layers.
std::string in_every_layer(const std::string& glob) {
  for (size_t start = 0; start < glob.size();) {
    const size_t end = std::min(glob.find('.', start), glob.size());
    if (end > start && glob.find_first_not_of("0123456789", start) >= end)
      return glob.substr(0, start) + "*" + glob.substr(end);
    start = end + 1;
  }
  return glob;
}

}  // namespace

std::set<int> Promotion::adding(const Executable& executable, const std::set<int>& products) {
  // It may have been the input of a norm, which need not be rounded at all.
  if (executable.folds_norms()) return executable.adjustments.float32_ops;
  // An overflow hides those after it, and each round loads the weights again. So after a few, the
  // same product of every layer goes along.
  constexpr int kMostExactRounds = 3;
  const bool widens = ++rounds_ > kMostExactRounds;
  const std::vector<SourceOp>& ops = executable.program->ops;
  const std::set<int> multiplying = find_products(executable);
  std::set<int> promoted = executable.adjustments.float32_ops;
  promoted.insert(products.begin(), products.end());
  if (promoted == executable.adjustments.float32_ops)
    fail("internal error: {} overflows half precision in no product", executable.name);

  for (const int op : products) {
    if (!multiplying.contains(op)) continue;
    const std::string own = module_glob(ops[op]);
    const std::string glob = widens ? in_every_layer(own) : own;
    if (glob != own) {
      std::erase_if(globs_, [&](auto& earlier) { return matches_module_path(glob, earlier); });
      for (const int other : multiplying) {
        if (is_under(glob, ops[other])) promoted.insert(other);
      }
    }
    glob.empty() ? void(in_no_module_.insert(op)) : void(globs_.insert(glob));
  }
  return promoted;
}

void Promotion::warn(const Executable& executable) {
  if (std::exchange(rounds_, 0) == 0) return;
  std::vector<std::string> places(globs_.begin(), globs_.end());
  for (const int op : in_no_module_) places.push_back(describe(executable.program->ops[op]));
  std::set<std::string> paths = globs_;
  if (!in_no_module_.empty()) paths.insert(kOwnOps);
  note(
      executable.options,
      fmt::format("{}: a value beyond the range of float16 (65504) reached {}, which this model "
                  "now computes in float32. To have that from the start, load with --fp32-paths {}",
                  executable.name, fmt::join(places, ", "), as_flag_value(paths)));
}

}  // namespace pumice
