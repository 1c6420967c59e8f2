#include "ops/batching.h"

#include <algorithm>

#include "ops/functions.h"

namespace pumice::ops {
namespace {

// The expressions of a node's own axes, once those have moved back by one.
struct Shift {
  Shift(const Expr& count, const Shape& shape)
      : slice(Expr::index(0, count)), axes(axes_of(shape, 1)) {}

  IndexMap operator()(const IndexMap& map, bool has_slices) const {
    const Coordinates moved = at(map.coordinates, axes);
    return {has_slices ? joined(Coordinates{slice}, moved) : moved, map.valid.at(axes)};
  }
  IndirectMap operator()(IndirectMap map, bool has_slices) const {
    for (std::optional<Expr>& each : map.coordinates) {
      if (each) each = each->at(axes);
    }
    if (has_slices) map.coordinates.insert(map.coordinates.begin(), slice);
    return map;
  }

  Expr slice;
  Coordinates axes;
};

Value with_first_axes_joined(Value x) {
  return reshape(x, joined(Shape{x.shape(0) * x.shape(1)}, part(x.shape(), 2, x.rank())));
}

}  // namespace

Batcher::Batcher(const Graph& source, Graph& target, Expr count, bool needs_new_draws)
    : source_(&source),
      target_(&target),
      count_(std::move(count)),
      needs_new_draws_(needs_new_draws),
      first_(&source == &target ? source.size() : 0),
      first_assertion_(target.assertions.size()) {}

void Batcher::bind(NodeId id, Value value, bool is_stacked) { known_[id] = {value, is_stacked}; }

Value Batcher::as_stacked(const Known& x) const {
  return x.is_stacked ? x.value
                      : broadcast_to(unsqueeze(x.value, 0), joined(Shape{count_}, x.value.shape()));
}

Value Batcher::stacked(NodeId id) { return as_stacked(known(id)); }

const Batcher::Known& Batcher::known(NodeId id) {
  std::set<NodeId> needed;
  for (std::vector pending{id}; !pending.empty();) {
    const NodeId next = pending.back();
    pending.pop_back();
    if (next < first_) known_.try_emplace(next, Known{{target_, next}, false});
    if (!known_.contains(next) && needed.insert(next).second)
      pending = joined(std::move(pending), (*source_)[next].inputs);
  }
  const Origin origin = target_->current_origin;
  for (const NodeId next : needed) {
    const Node& node = (*source_)[next];
    target_->current_origin = node.origin;
    const auto is_stacked = [&](NodeId input) { return known_.at(input).is_stacked; };
    const bool stays = source_ == target_ && std::ranges::none_of(node.inputs, is_stacked) &&
                       !(needs_new_draws_ && node.is(MapOp::Philox));
    known_[next] = stays ? Known{{target_, next}, false} : convert(node);
  }
  target_->current_origin = origin;
  return known_.at(id);
}

Batcher::Known Batcher::convert(const Node& node) {
  std::vector<Known> inputs;
  std::vector<NodeId> ids;
  for (const NodeId input : node.inputs)
    ids.push_back(inputs.emplace_back(known_.at(input)).value.id);
  if (needs_new_draws_ && node.is(MapOp::Philox)) {
    const Value slices = along(count_up(*target_, count_, DType::Int64), 0, node.type.rank() + 1);
    inputs[0] = {map(MapOp::Philox, as_stacked(inputs[0]), -1 - slices), true};
  }
  if (std::ranges::none_of(inputs, &Known::is_stacked))
    return {{target_, target_->add(node.primitive, node.type, ids)}, false};
  return {batch(node, inputs), true};
}

Value Batcher::batch(const Node& node, const std::vector<Known>& inputs) const {
  const Shape shape = joined(Shape{count_}, node.type.shape);
  const Shift shift(count_, node.type.shape);
  Values all;
  for (const Known& input : inputs) all.push_back(as_stacked(input));
  const auto from = [&](int first) { return part(all, first, static_cast<int>(all.size())); };
  // Weights that all slices share are multiplied with all their rows at once.
  const bool shares_weights = inputs.size() > 1 && !inputs[1].is_stacked;

  if (const auto* own = node.as<prim::View>()) {
    prim::View wider{shift(own->source, true), {}, own->fill};
    if (own->inverse)
      wider.inverse = Shift(count_, (*source_)[node.inputs[0]].type.shape)(*own->inverse, true);
    return view(all[0], shape, wider);
  }
  if (const auto* own = node.as<prim::Concat>()) return concat(all, own->axis + 1);
  if (const auto* own = node.as<prim::Reduce>()) {
    std::vector<int> axes = own->axes;
    for (int& axis : axes) ++axis;
    return reduce(own->op, all[0], axes);
  }
  if (const auto* own = node.as<prim::Gather>())
    return gather(inputs[0].value, shape, shift(own->source, inputs[0].is_stacked), from(1));
  if (const auto* own = node.as<prim::Scatter>()) {
    const Shift of_updates(count_, (*source_)[node.inputs[1]].type.shape);
    return scatter(all[0], all[1], of_updates(own->target, true), from(2), own->combine);
  }
  if (node.is<prim::Matmul>() && node.type.rank() == 2 && shares_weights)
    return reshape(
        matmul(with_first_axes_joined(all[0]), inputs[1].value, *node.as<prim::Matmul>()), shape);
  if (node.is<prim::Convolution>() && shares_weights) {
    const Value images = with_first_axes_joined(all[0]);
    const Shape joint = joined(Shape{images.shape(0)}, part(shape, 2, node.type.rank() + 1));
    return reshape(add_node(node.primitive, {node.type.dtype, joint}, {images, inputs[1].value}),
                   shape);
  }
  if (const auto* own = node.as<prim::Convolution>()) {
    // Each slice is groups of its own.
    prim::Convolution grouped = *own;
    if (!count_.is_constant())
      fail("convolutions with weights of their own need a batch of fixed size");
    grouped.groups *= count_.offset();
    const Shape swapped = joined(Shape{shape[1], count_}, part(shape, 2, node.type.rank() + 1));
    const auto by_channel = [&](Shape sizes) {
      sizes[2] = sizes[1] * sizes[2];
      sizes.erase(sizes.begin() + 1);
      return sizes;
    };
    const Value images = transpose(all[0], 0, 1);
    const Value result =
        add_node(grouped, {node.type.dtype, by_channel(swapped)},
                 {reshape(images, by_channel(images.shape())), with_first_axes_joined(all[1])});
    return transpose(reshape(result, swapped), 0, 1);
  }
  if (!node.is<prim::Map, prim::Scan, prim::Sort, prim::Search, prim::Matmul, prim::Linalg,
               prim::Attention>())
    fail("a {} cannot be batched", name_of(node.primitive));
  return add_node(node.primitive, {node.type.dtype, shape}, all);
}

void Batcher::close() {
  for (Assertion& assertion : std::span(target_->assertions).subspan(first_assertion_)) {
    if (!known(assertion.holds).is_stacked) continue;
    assertion.holds = reshape(reduce(ReduceOp::Min, stacked(assertion.holds), {0}), {}).id;
  }
}

bool can_batch(const Graph& body) {
  const std::vector<bool> live = body.live();
  for (NodeId id = 0; id < body.size(); ++id) {
    const Node& node = body[id];
    const bool has_own_weights = node.is<prim::Convolution>() && !body[node.inputs[1]].is_constant;
    if (live[id] &&
        (has_own_weights || node.is<prim::Loop, prim::Missing, prim::Recurrence,
                                    prim::GroupedMatmul, prim::Suppress, prim::Regions>()))
      return false;
  }
  return body.measured.empty() && body.random_key == kNoNode;
}

Values run_batched(const Graph& body, const Values& operands, size_t sliced, const Expr& count) {
  Graph& graph = *operands.at(0).graph;
  Batcher batcher(body, graph, count);
  for (NodeId id = 0; id < body.size(); ++id) {
    if (const auto* input = body[id].as<prim::Input>())
      batcher.bind(id, operands.at(input->position), std::cmp_less(input->position, sliced));
  }
  for (const Requirement& each : body.requirements) graph.require(each.condition, each.description);
  for (const Assertion& each : body.assertions)
    assert_all(batcher.stacked(each.holds), each.failure);
  Values outputs;
  for (const NodeId id : body.outputs) outputs.push_back(batcher.stacked(id));
  return outputs;
}

}  // namespace pumice::ops
