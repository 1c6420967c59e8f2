// Half precision goes to the bulk of the bytes: what products read, and what follows from them.
// Masks, statistics and small constants such as biases stay in float32, where nothing overflows.
#include <algorithm>
#include <cmath>

#include "cpu/blocks.h"
#include "passes/passes.h"

namespace pumice::passes {
namespace {

constexpr double kLargestHalf = 65504;
constexpr int64_t kSmallConstant = 1 << 14;

bool is_beyond_half(double value) { return std::isfinite(value) && std::abs(value) > kLargestHalf; }

// Masks are the constants with such values. A large one is sampled at both ends, so that planning
// does not read all weights.
bool holds_large_number(const Node& node) {
  if (const auto* literal = node.as<prim::Literal>())
    return is_beyond_half(as_double(literal->value));
  const auto* weight = node.as<prim::Constant>();
  if (!weight || weight->array.dtype != DType::Float32) return false;
  const cpu::BlockReader reader(weight->array);
  const int count = static_cast<int>(std::min<int64_t>(weight->array.size(), cpu::kBlock));
  std::vector<float> scratch(count);
  return std::ranges::any_of(std::array{int64_t{0}, weight->array.size() - count},
                             [&](int64_t start) {
                               const float* values = reader.read(start, count, scratch.data());
                               return std::any_of(values, values + count, is_beyond_half);
                             });
}

// Whether all that reads `id` rounds it to half precision first.
bool is_only_multiplied(const Graph& graph, const std::vector<std::vector<NodeId>>& consumers,
                        NodeId id) {
  return std::ranges::all_of(consumers[id], [&](NodeId reader) {
    if (reader == kNoNode) return false;
    const Node& node = graph[reader];
    return node.is<prim::View>() ? is_only_multiplied(graph, consumers, reader)
                                 : node.is<prim::Matmul>() && node.origin.unit == Unit::Gpu;
  });
}

}  // namespace

void choose_half_storage(Graph& graph) {
  const auto consumers = graph.consumers();
  std::vector<bool> is_activation(graph.size());
  std::vector<bool> may_be_large(graph.size());
  const auto store_as_half = [&](NodeId id) {
    const NodeId base = graph.base_of(id);
    Node& node = graph[base];
    // The host can round an input as it copies it, which halves what crosses the bus.
    const bool can_be_half =
        node.is<prim::Input>()
            ? is_only_multiplied(graph, consumers, base)
            : node.is_constant || (node.computes() && node.origin.unit == Unit::Gpu);
    node.stored_as_half = node.type.dtype == DType::Float32 && can_be_half;
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto any_input = [&](const std::vector<bool>& flags) {
      return std::ranges::any_of(node.inputs, [&](NodeId input) { return flags[input]; });
    };
    const bool is_product = node.is<prim::Matmul, prim::Attention>();
    const bool shrinks =
        is_product || node.is(MapOp::Exp) || node.is(MapOp::Tanh) || node.is(MapOp::Rsqrt);
    may_be_large[id] = holds_large_number(node) || (any_input(may_be_large) && !shrinks);
    if (is_product && node.computes()) {
      graph[id].multiplies_halves = node.type.dtype == DType::Float32;
      for (const NodeId operand : part(node.inputs, 0, node.is<prim::Matmul>() ? 2 : 3))
        store_as_half(operand);
    }
    // Tables and the weights of depthwise convolutions.
    if (node.computes() && (node.is<prim::Gather>() || node.is(MapOp::Mul))) {
      for (const NodeId input : node.inputs) {
        const Node& base = graph[graph.base_of(input)];
        if (base.is_constant && base.type.size().hint() > kSmallConstant && !may_be_large[input]) {
          store_as_half(input);
          is_activation[id] = true;
        }
      }
    }
    const auto* reduction = node.as<prim::Reduce>();
    const bool is_statistic =
        reduction && reduction->op != ReduceOp::Max && reduction->op != ReduceOp::Min;
    is_activation[id] =
        !is_statistic && (is_activation[id] || is_product || any_input(is_activation));
    if (is_activation[id] && node.computes() && !may_be_large[id]) store_as_half(id);
  }
}

}  // namespace pumice::passes
