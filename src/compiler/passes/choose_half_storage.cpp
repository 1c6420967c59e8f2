// A value is stored in half precision only if all that it flows into ends as an operand of a
// product, which would round it anyway, and nothing on the way can magnify the rounding.
#include <algorithm>
#include <cmath>

#include "compiler/passes/half_precision.h"
#include "kernels/products/few_rows.h"
#include "kernels/products/matrix_units.h"

namespace pumice::passes {
namespace {

// What rounding a value does to the model's results, from the worst to the best.
enum class Harm : uint8_t {
  Unknown,
  Slight,  // for features: it adds an error no larger than the products' own
  None,    // the products get the same operands as if they had rounded it
  Unread,
};

// Each step of a residual stream adds a rounding, and a small enough step would be lost in it.
constexpr int kMostRoundedSums = 8;

struct Interval {
  double low = -INFINITY;
  double high = INFINITY;
};

// Enough to tell that a gate, such as a sigmoid, is at most 1.
Interval interval_of(const Graph& graph, NodeId id, int depth = 8) {
  const Node& node = graph[graph.base_of(id)];
  if (depth == 0 || graph.view_of_base(id).valid != 1) return {};
  if (const auto* literal = node.as<prim::Literal>())
    return {as_double(literal->value), as_double(literal->value)};
  if (node.is(MapOp::Sin) || node.is(MapOp::Cos) || node.is(MapOp::Tanh)) return {-1, 1};
  if (node.is(MapOp::Exp)) return {.low = 0};
  if (!node.is<prim::Map>() || node.inputs.size() != 2) return {};
  const Interval a = interval_of(graph, node.inputs[0], depth - 1);
  const Interval b = interval_of(graph, node.inputs[1], depth - 1);
  if (node.is(MapOp::Add)) return {a.low + b.low, a.high + b.high};
  if (node.is(MapOp::Min)) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (node.is(MapOp::Max)) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (node.is(MapOp::Div) && a.low >= 0 && b.low > 0) return {0, a.high / b.low};
  return {};
}

// Whether rounding before it is rounding after it, because it only moves elements.
bool only_moves(const Node& node) {
  return node.is<prim::Concat>() || node.is(MapOp::Cast) || node.is(MapOp::Neg) ||
         node.is(MapOp::Abs);
}

// The same, but it drops some. Those may be masks, or anything else that is too large for a half.
bool only_picks(const Node& node) {
  const auto* reduction = node.as<prim::Reduce>();
  return (reduction && (reduction->op == ReduceOp::Max || reduction->op == ReduceOp::Min)) ||
         node.is<prim::Gather>() || node.is(MapOp::Min) || node.is(MapOp::Max) ||
         node.is(MapOp::Where);
}

// A bias or a scale for each channel, or an ordinary number; not a mask or a table of positions.
bool belongs_to_layer(const Node& constant) {
  if (const auto* literal = constant.as<prim::Literal>())
    return std::abs(as_double(literal->value)) <= kLargestHalf;
  return constant.is_constant &&
         std::ranges::count(constant.type.shape, 1) + 1 >= constant.type.rank();
}

// The inputs of a product that it multiplies, which leaves out a mask.
std::vector<NodeId> factors_of(const Node& product) {
  return part(product.inputs, 0, product.is<prim::Attention>() ? prim::Attention::kFactors : 2);
}

class Chooser {
 public:
  Chooser(Graph& graph, const Settings& settings)
      : graph_(graph),
        settings_(settings),
        consumers_(graph.consumers()),
        sums_(graph.size(), -1),
        harm_(graph.size(), Harm::Unread) {}

  void mark_products(const std::set<int>& convolutions) {
    const auto convolves = [&](int op) { return convolutions.contains(op); };
    for (NodeId id = 0; id < graph_.size(); ++id) {
      Node& node = graph_[id];
      const bool is_direct_convolution =
          node.is(MapOp::Mul) && std::ranges::any_of(node.origin.ops, convolves) &&
          consumers_[id].size() == 1 && consumers_[id][0] != kNoNode &&
          graph_[consumers_[id][0]].is<prim::Reduce>();
      node.multiplies_halves = (node.is<prim::Matmul, prim::GroupedMatmul, prim::Attention>() ||
                                is_direct_convolution) &&
                               is_gpu_work(node) && !consumers_[id].empty() &&
                               settings_.rounds(node);
      sums_[id] = node.multiplies_halves ? 0 : count_sums(node);
    }
  }

  void mark_storage() {
    const std::set<NodeId> tied = find_tied_tables(graph_, settings_);
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      Node& node = graph_[id];
      if (node.type.dtype != DType::Float32) harm_[id] = Harm::Unknown;
      if (node.type.dtype != DType::Float32) continue;
      for (const NodeId reader : consumers_[id]) {
        const bool is_lookup =
            tied.contains(id) && reader != kNoNode && graph_[reader].is<prim::Gather>();
        harm_[id] = std::min(harm_[id], is_lookup ? Harm::None : harm_through(reader, id));
      }
      const bool is_short_stream = sums_[id] >= 0 && sums_[id] <= kMostRoundedSums;
      const auto* input = node.as<prim::Input>();
      node.stored_as_half =
          !node.is<prim::View, prim::State, prim::Scatter>() &&
          !(input && settings_.float32_inputs.contains(input->position)) &&
          (harm_[id] == Harm::None || (harm_[id] == Harm::Slight && is_short_stream));
    }
  }

  // Rounding in a product's inner loop would be done again for each tile, on twice the bytes.
  void mark_copies(bool has_matrix_units) {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& product = graph_[id];
      if (!product.multiplies_halves || product.is<prim::Map>()) continue;
      const bool is_vector =
          product.is<prim::Matmul>() && product.type.shape.end()[-2].max() <= templates::kFewRows;
      for (const NodeId factor : factors_of(product)) {
        Node& base = graph_[graph_.base_of(factor)];
        base.has_half_copy |=
            !base.stored_as_half && base.type.dtype == DType::Float32 &&
            (base.is_constant || (is_gpu_work(base) && has_matrix_units && !is_vector));
      }
    }
  }

 private:
  static bool is_gpu_work(const Node& node) {
    return node.computes() && node.origin.unit == Unit::Gpu;
  }

  // How many sums of features lie between the node and the products that it is made from. Negative
  // if anything else but a layer's constants goes into it: autocast too would keep it in float32.
  int count_sums(const Node& node) const {
    int most = -1;
    int features = 0;
    for (const NodeId input : node.inputs) {
      const Node& base = graph_[graph_.base_of(input)];
      if (belongs_to_layer(base) || !is_floating(base.type.dtype)) continue;
      if (sums_[input] < 0) return -1;
      most = std::max(most, sums_[input]);
      ++features;
    }
    if (!node.is<prim::View>() && (!is_gpu_work(node) || !settings_.rounds(node))) return -1;
    return most + (node.is(MapOp::Add) && features == 2 ? 1 : 0);
  }

  // Whether `reader` leaves a relative error in `id` no larger than those that it has already.
  bool keeps_error_small(const Node& reader, NodeId id) const {
    if (!settings_.rounds(reader)) return false;
    // A pool is a convolution with ones.
    if (const auto* sum = reader.as<prim::Reduce>()) return sum->op == ReduceOp::Sum;
    if (!reader.is<prim::Map>() || reader.inputs.size() != 2) return false;
    const NodeId other = reader.inputs[reader.inputs[0] == id ? 1 : 0];
    // To cancel `id`, the other term must be as large, and then so is its own error.
    if (reader.is(MapOp::Add)) return sums_[other] >= 0;
    const auto [low, high] = interval_of(graph_, other);
    if (reader.is(MapOp::Mul)) return low >= -1 && high >= 0 && high <= 1;
    return reader.is(MapOp::Div) && reader.inputs[1] != id && low >= 1;
  }

  Harm harm_through(NodeId reader, NodeId id) const {
    if (reader == kNoNode) return Harm::Unknown;
    const Node& node = graph_[reader];
    const Harm for_features =
        harm_[reader] == Harm::Unread ? Harm::Unread : std::min(harm_[reader], Harm::Slight);
    if (node.is<prim::View>()) {
      const bool picks =
          !node.is_constant && node.type.size().hint() < graph_[id].type.size().hint();
      return picks ? for_features : harm_[reader];
    }
    if (node.is_constant) return Harm::Unread;  // The host computes it, from the exact values.
    if (!is_gpu_work(node)) return Harm::Unknown;
    if (node.multiplies_halves) {
      const bool is_mask =
          std::ranges::count(node.inputs, id) > std::ranges::count(factors_of(node), id);
      return is_mask ? Harm::Unknown : Harm::None;
    }
    // A sum with a negated value is a difference, in which a value may cancel its own neighbours.
    if (node.is(MapOp::Neg) && harm_[reader] == Harm::Slight) return Harm::Unknown;
    if (only_moves(node)) return harm_[reader];
    return only_picks(node) || keeps_error_small(node, id) ? for_features : Harm::Unknown;
  }

  Graph& graph_;
  const Settings& settings_;
  const std::vector<std::vector<NodeId>> consumers_;
  std::vector<int> sums_;
  std::vector<Harm> harm_;
};

}  // namespace

bool Settings::rounds(const Node& node) const {
  return half_precision && node.type.dtype == DType::Float32 &&
         std::ranges::none_of(node.origin.ops, [&](int op) { return float32_ops.contains(op); });
}

std::set<NodeId> find_tied_tables(const Graph& graph, const Settings& settings) {
  constexpr int64_t kLargeTable = 1 << 20;
  std::set<NodeId> tables;
  std::set<NodeId> weights;
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!live[id] || !node.computes() || node.origin.unit != Unit::Gpu || !settings.rounds(node))
      continue;
    if (node.is<prim::Gather>() && graph[graph.base_of(node.inputs.back())].is<prim::Input>() &&
        graph[node.inputs[0]].type.size().hint() >= kLargeTable)
      tables.insert(graph.base_of(node.inputs[0]));
    if (node.is<prim::Matmul>()) weights.insert(graph.base_of(node.inputs[1]));
  }
  std::erase_if(tables, [&](NodeId id) { return !graph[id].is_constant || !weights.contains(id); });
  return tables;
}

Graph choose_half_storage(Graph graph, const DeviceProfile& profile, const Settings& settings) {
  graph.half_dtype = settings.half_dtype;
  Chooser chooser(graph, settings);
  chooser.mark_products(settings.convolution_ops);
  chooser.mark_storage();
  chooser.mark_copies(has_matrix_units_for(settings.half_dtype, profile.features));
  return graph;
}

std::set<int> products_that_round(const Graph& graph, const std::vector<NodeId>& values) {
  const auto consumers = graph.consumers();
  const auto search = [&](NodeId start, bool only_through_views) {
    std::set<int> ops;
    std::set<NodeId> seen;
    for (std::vector<NodeId> pending = consumers[start]; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (id == kNoNode || !seen.insert(id).second) continue;
      const Node& node = graph[id];
      if (node.multiplies_halves) {
        ops.insert(node.origin.ops.begin(), node.origin.ops.end());
      } else if (node.is<prim::View>() || (!only_through_views && node.computes())) {
        pending.insert(pending.end(), consumers[id].begin(), consumers[id].end());
      }
    }
    return ops;
  };
  std::set<int> all;
  for (const NodeId id : values) {
    // A copy or a weight is rounded for the products that read it as it is, if there are any.
    std::set<int> ops = search(id, true);
    if (ops.empty() || (graph[id].stored_as_half && !graph[id].is_constant))
      ops = search(id, false);
    all.merge(ops);
  }
  return all;
}

}  // namespace pumice::passes
