#include "compiler/passes/find_norm.h"

#include <algorithm>

namespace pumice::passes {
namespace {

class NormFinder {
 public:
  NormFinder(const Graph& graph, NodeId rows)
      : graph_(graph), rows_(rows), axes_(axes_of(graph[rows].type.shape)) {}

  std::optional<FoundNorm> find() {
    FoundNorm norm{};
    Reading value = resolved({rows_, axes_});
    norm.shift = take_constant(value, MapOp::Add);
    while (const auto gain = take_constant(value, MapOp::Mul)) norm.gains.push_back(*gain);
    if (!is(value, MapOp::Mul)) return std::nullopt;
    const int side = is(input(value, 0), MapOp::Rsqrt) ? 0 : 1;
    const Reading scale = input(value, side);
    const Reading centred = input(value, 1 - side);
    if (!is(scale, MapOp::Rsqrt) || !is(input(scale, 0), MapOp::Add)) return std::nullopt;
    const std::optional<double> epsilon = number_of(input(input(scale, 0), 1));
    const std::optional<Reading> squares = averaged(input(input(scale, 0), 0));
    if (!epsilon || !(*epsilon >= 0) || !squares || !is(*squares, MapOp::Mul) ||
        input(*squares, 0) != centred || input(*squares, 1) != centred)
      return std::nullopt;
    norm.how = {*epsilon,
                is(centred, MapOp::Sub) && averaged(input(centred, 1)) == input(centred, 0)};
    norm.input = norm.how.is_centred ? input(centred, 0) : centred;
    // The ops that only make its input are not its own.
    for (const NodeId id : visited_) {
      if (id > norm.input.id) norm.origin.include(graph_[id].origin);
    }
    return norm;
  }

 private:
  bool is_on_gpu(NodeId id) const {
    return graph_[id].computes() && graph_[id].origin.unit == Unit::Gpu;
  }

  // What it is a view or a float cast of.
  Reading resolved(Reading reading) {
    for (;;) {
      const Node& node = graph_[reading.id];
      const auto* view = node.as<prim::View>();
      const bool is_cast = node.is(MapOp::Cast) && is_on_gpu(reading.id) &&
                           is_floating(node.type.dtype) &&
                           is_floating(graph_[node.inputs[0]].type.dtype);
      if (is_on_gpu(reading.id)) visited_.insert(reading.id);
      if (view ? view->source.valid != 1 : !is_cast) return reading;
      reading = {node.inputs[0], view ? at(view->source.coordinates, reading.at) : reading.at};
    }
  }

  bool is(const Reading& reading, MapOp op) const {
    return graph_[reading.id].is(op) && is_on_gpu(reading.id);
  }
  Reading input(const Reading& map, int position) {
    return resolved({graph_[map.id].inputs[position], map.at});
  }

  std::optional<double> number_of(const Reading& reading) const {
    const auto* literal = graph_[reading.id].as<prim::Literal>();
    return literal ? std::optional(as_double(literal->value)) : std::nullopt;
  }

  // If `value` is `op` of a constant along the depth, it becomes the other operand.
  std::optional<Reading> take_constant(Reading& value, MapOp op) {
    const auto by_row = [](const Expr& at) { return at.uses_index(0); };
    for (int side = 0; side < 2 && is(value, op); ++side) {
      Reading constant = input(value, side);
      if (!graph_[constant.id].is_constant || std::ranges::any_of(constant.at, by_row)) continue;
      value = input(value, 1 - side);
      return constant;
    }
    return std::nullopt;
  }

  // What `mean` is the mean of, along the depth.
  std::optional<Reading> averaged(const Reading& mean) {
    if (!is(mean, MapOp::Div)) return std::nullopt;
    const Expr& depth = graph_[rows_].type.shape[1];
    Reading sum = input(mean, 0);
    const auto* reduction = graph_[sum.id].as<prim::Reduce>();
    const auto by_depth = [](const Expr& at) { return at.uses_index(1); };
    if (!reduction || !is_on_gpu(sum.id) || reduction->op != ReduceOp::Sum ||
        reduction->axes.size() != 1 || std::ranges::any_of(sum.at, by_depth) ||
        number_of(input(mean, 1)) != static_cast<double>(depth.offset()) ||
        graph_[graph_[sum.id].inputs[0]].type.shape[reduction->axes[0]] != depth)
      return std::nullopt;
    sum.at[reduction->axes[0]] = axes_[1];
    return input(sum, 0);
  }

  const Graph& graph_;
  NodeId rows_;
  Coordinates axes_;
  std::set<NodeId> visited_;
};

}  // namespace

std::optional<FoundNorm> find_norm(const Graph& graph, NodeId rows) {
  return NormFinder(graph, rows).find();
}

}  // namespace pumice::passes
