#include "compiler/passes/coded_weights.h"

#include <algorithm>

#include "ir/decode.h"

namespace pumice::passes {
namespace {

// What `like` does to its input, done to `inputs`.
Value again(Value like, const Values& inputs) {
  return add_node(like.node().primitive, {inputs[0].dtype(), like.shape()}, inputs);
}

Values inputs_of(Value x) {
  Values inputs;
  for (const NodeId input : x.node().inputs) inputs.push_back({x.graph, input});
  return inputs;
}

std::optional<CodedWeights> find_decoded_as(Value x, DType dtype);

std::optional<CodedWeights> join_decoded(Value x, DType dtype) {
  const int axis = x.node().as<prim::Concat>()->axis;
  if (axis == x.rank() - 1) return std::nullopt;
  Values parts;
  for (const Value input : inputs_of(x)) {
    const auto found = find_decoded_as(input, dtype);
    const auto own = found && !found->factors ? as_one_decode(found->weights) : std::nullopt;
    if (!own || (!parts.empty() && own->node().primitive != parts[0].node().primitive))
      return std::nullopt;
    parts.push_back(*own);
  }
  Values planes;
  for (int plane = 0; plane < std::ssize(parts[0].node().inputs); ++plane) {
    Values pieces;
    for (const Value each : parts) pieces.push_back(each.input(plane));
    planes.push_back(concat(pieces, axis));
  }
  return CodedWeights{decode(*parts[0].node().as<prim::Decode>(), planes, {dtype, x.shape()})};
}

// Kernels compute in float32 whatever the dtype, so a cast on the way only rounds.
std::optional<CodedWeights> find_decoded_as(Value x, DType dtype) {
  const Node& node = x.node();
  if (!node.is_constant || !is_floating(x.dtype())) return std::nullopt;
  if (const auto* how = node.as<prim::Decode>())
    return CodedWeights{x.dtype() == dtype ? x : decode(*how, inputs_of(x), {dtype, x.shape()})};
  if (node.is<prim::Concat>()) return join_decoded(x, dtype);
  const bool is_scaled = node.is(MapOp::Mul) && x.input(0).node().is<prim::Decode>();
  if (!is_scaled && !node.is<prim::View>() && !node.is(MapOp::Cast)) return std::nullopt;
  std::optional<CodedWeights> found = find_decoded_as(x.input(0), dtype);
  if (!found) return std::nullopt;
  if (is_scaled) {
    found->factors = x.input(1);
  } else if (node.is<prim::View>()) {
    found->weights = again(x, {found->weights});
    if (found->factors) found->factors = again(x, {*found->factors});
  } else if (x.input(0).dtype() == x.dtype()) {
    found->weights = as_one_decode(found->weights).value_or(found->weights);  // It is a copy.
  }
  return found;
}

}  // namespace

std::optional<int> weights_position(const Graph& graph, const Node& node) {
  if (!node.is<prim::Matmul, prim::GroupedMatmul, prim::Gather>() || !node.computes() ||
      !is_floating(node.type.dtype) || node.type.dtype == DType::Float64)
    return std::nullopt;
  const int position = node.is<prim::Gather>() ? 0 : 1;
  const Node& weights = graph[node.inputs[position]];
  return weights.is_constant && weights.type.rank() >= 2 ? std::optional(position) : std::nullopt;
}

Value depth_last(const Node& node, Value weights) {
  return node.is<prim::Gather>() ? weights
                                 : transpose(weights, weights.rank() - 2, weights.rank() - 1);
}

const prim::Decode* decode_under(const Graph& graph, NodeId id) {
  return graph[graph.base_of(id)].as<prim::Decode>();
}

bool has_coded_weights(const Graph& graph, const Node& node) {
  const std::optional<int> position = weights_position(graph, node);
  return position && decode_under(graph, node.inputs[*position]);
}

std::optional<CodedWeights> find_decoded(Value weights) {
  return find_decoded_as(weights, weights.dtype());
}

std::optional<Value> as_one_decode(Value rows) {
  Graph& graph = *rows.graph;
  const Value whole{&graph, graph.base_of(rows.id)};
  const IndexMap map = graph.view_of_base(rows.id);
  const int last = rows.rank() - 1;
  const Coordinates leading = part(map.coordinates, 0, whole.rank() - 1);
  if (last < 0 || map.valid != 1 || rows.shape(-1) != whole.shape(-1) ||
      map.coordinates.back() != axes_of(rows.shape()).back() ||
      std::ranges::any_of(leading, [&](const Expr& at) { return at.uses_index(last); }))
    return std::nullopt;
  if (rows.shape() == whole.shape() && map.coordinates == axes_of(rows.shape())) return whole;
  Values planes;
  for (const Value plane : inputs_of(whole)) {
    const Shape shape =
        joined(part(rows.shape(), 0, last), part(plane.shape(), whole.rank() - 1, plane.rank()));
    const Coordinates own = part(axes_of(shape), last, static_cast<int>(shape.size()));
    planes.push_back(copy(reindex(plane, shape, joined(leading, own))));
  }
  return decode(*whole.node().as<prim::Decode>(), planes, rows.type());
}

std::optional<Value> find_halves(Value weights) {
  const Node& node = weights.node();
  if (!node.is_constant || weights.dtype() != DType::Float32) return std::nullopt;
  if (node.is(MapOp::Cast) && is_half(weights.input(0).dtype())) return weights.input(0);
  if (!node.is<prim::View, prim::Concat>() && !node.is(MapOp::Cast)) return std::nullopt;
  Values parts;
  for (const Value input : inputs_of(weights)) {
    const std::optional<Value> own = find_halves(input);
    if (!own || (!parts.empty() && own->dtype() != parts[0].dtype())) return std::nullopt;
    parts.push_back(*own);
  }
  return again(weights, parts);
}

}  // namespace pumice::passes
