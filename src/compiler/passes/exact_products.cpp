// Half precision has 11 bits: enough for features, but not for an id, a pixel's place or an angle.
#include <algorithm>

#include "compiler/passes/half_precision.h"

namespace pumice::passes {
namespace {

// Up to here a product transforms coordinates. It has too little work for the matrix units anyway.
constexpr int64_t kMostCoordinates = 4;

bool is_product(const Node& node) {
  return node.is<prim::Matmul, prim::GroupedMatmul, prim::Convolution, prim::Attention>();
}

// Whether a position or an angle is still one after this node.
bool keeps_meaning(const Node& node) {
  using enum MapOp;
  constexpr std::array kOps{Cast, Neg, Abs, Add,   Sub,   Mul,   Div,
                            Rem,  Min, Max, Floor, Round, Trunc, Where};
  return node.is<prim::View, prim::Concat, prim::Gather, prim::Scan>() ||
         std::ranges::any_of(kOps, [&](MapOp op) { return node.is(op); });
}

// The floats that are made from integers and constants alone. Bytes and booleans fit a half.
std::vector<bool> find_counts(const Graph& graph) {
  std::vector<bool> is_count(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!is_floating(node.type.dtype)) continue;
    const auto counts = [&](NodeId input) { return is_count[input]; };
    const auto is_neutral = [&](NodeId input) {
      const Node& base = graph[graph.base_of(input)];
      return is_count[input] || base.is_constant || base.is<prim::Literal, prim::Iota>() ||
             !is_floating(base.type.dtype);
    };
    if (const auto* iota = node.as<prim::Iota>()) {
      is_count[id] = iota->value.indices() != 0;
    } else if (node.is(MapOp::Cast) && !is_floating(graph[node.inputs[0]].type.dtype)) {
      is_count[id] = size_of(graph[node.inputs[0]].type.dtype) > 1;
    } else if (keeps_meaning(node)) {
      is_count[id] = std::ranges::any_of(node.inputs, counts) &&
                     (node.is<prim::Concat>() || std::ranges::all_of(node.inputs, is_neutral));
    }
  }
  return is_count;
}

// Whether it depends on the digits of its input that rounding would drop.
bool needs_all_digits(const Node& node) {
  using enum MapOp;
  return std::ranges::any_of(std::array{Sin, Cos, Floor, Round, Trunc, Rem},
                             [&](MapOp op) { return node.is(op); }) ||
         node.is(Reinterpret) ||
         (node.is(Cast) && !is_floating(node.type.dtype) && node.type.dtype != DType::Bool);
}

bool transforms_coordinates(const Graph& graph, const Node& node) {
  return node.is<prim::Matmul>() &&
         graph[node.inputs[0]].type.shape.back().max() <= kMostCoordinates;
}

}  // namespace

std::set<int> find_exact_products(const Graph& lowered) {
  // After a product has rounded them, features gain nothing from an exact one.
  std::vector<bool> follows_product(lowered.size());
  const auto reads_features = [&](const Node& node) {
    return std::ranges::any_of(node.inputs, [&](NodeId input) { return follows_product[input]; });
  };
  for (NodeId id = 0; id < lowered.size(); ++id) {
    const Node& node = lowered[id];
    follows_product[id] =
        node.computes() && is_floating(node.type.dtype) &&
        (reads_features(node) || (is_product(node) && !transforms_coordinates(lowered, node)));
    if (node.is<prim::View>()) follows_product[id] = reads_features(node);
  }

  const std::vector<bool> is_count = find_counts(lowered);
  const std::vector<bool> live = lowered.live();
  std::vector<bool> is_sensitive(lowered.size());
  std::set<int> ops;
  for (NodeId id = lowered.size() - 1; id >= 0; --id) {
    const Node& node = lowered[id];
    if (!live[id]) continue;
    const bool is_geometry = is_sensitive[id] && transforms_coordinates(lowered, node);
    if (needs_all_digits(node) || is_geometry || (is_sensitive[id] && keeps_meaning(node))) {
      for (const NodeId input : node.inputs)
        is_sensitive[input] = is_floating(lowered[input].type.dtype);
    }
    if (!is_product(node) || node.is<prim::Attention>()) continue;
    if (is_geometry || (node.is<prim::Matmul>() && node.as<prim::Matmul>()->is_exact) ||
        (is_sensitive[id] && !reads_features(node)) ||
        std::ranges::any_of(node.inputs, [&](NodeId input) { return is_count[input]; }))
      ops.insert(node.origin.ops.begin(), node.origin.ops.end());
  }
  return ops;
}

}  // namespace pumice::passes
