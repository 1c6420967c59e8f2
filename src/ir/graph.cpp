#include "ir/graph.h"

#include <algorithm>
#include <iterator>

#include "ir/limits.h"

namespace pumice {
namespace {

std::vector<Expr> expressions_of(const Node& node) {
  std::vector<Expr> all = node.type.shape;
  const auto add_direct = [&](const IndirectMap& map) {
    for (const std::optional<Expr>& at : map.coordinates) all.push_back(at.value_or(0));
  };
  if (const auto* iota = node.as<prim::Iota>()) all.push_back(iota->value);
  if (const auto* view = node.as<prim::View>())
    all = joined(all, view->source.coordinates, Shape{view->source.valid});
  if (const auto* gather = node.as<prim::Gather>()) add_direct(gather->source);
  if (const auto* scatter = node.as<prim::Scatter>()) add_direct(scatter->target);
  return all;
}

std::vector<NodeId> measures_of(const Graph& graph, const Node& node) {
  std::set<NodeId> all;
  for (const Expr& expr : expressions_of(node)) {
    for (const int position : graph.measured_in(expr)) all.insert(graph.measured.at(position));
  }
  if (node.is<prim::View>())
    all.insert(graph[node.inputs[0]].measures.begin(), graph[node.inputs[0]].measures.end());
  return {all.begin(), all.end()};
}

// Folding is refused where it would blow small constants up into a large one, as a mask does.
bool is_foldable(const Graph& graph, const Node& node) {
  if (node.is<prim::Input, prim::State, prim::Loop, prim::Missing>() ||
      !std::ranges::all_of(node.inputs, [&](NodeId id) { return graph[id].is_constant; }) ||
      std::ranges::any_of(expressions_of(node), &Expr::uses_symbols)) {
    return false;
  }
  if (node.is<prim::View, prim::Encode>()) return true;
  if (node.is<prim::Decode>()) return !node.as<prim::Decode>()->stays_coded;
  int64_t read = 0;
  for (const NodeId input : node.inputs) {
    const Node& base = graph[graph.base_of(input)];
    if (!base.is<prim::Literal, prim::Iota>()) read += base.type.size().hint();
  }
  return node.inputs.empty() ||
         node.type.size().hint() <= std::max(kAlwaysFoldedElements, 8 * read);
}

}  // namespace

void Origin::include(const Origin& other) {
  std::vector<int> both;
  std::ranges::set_union(ops, other.ops, std::back_inserter(both));
  ops = std::move(both);
}

NodeId Graph::add(Primitive primitive, TensorType type, std::vector<NodeId> inputs) {
  if (type.rank() > kMaxRank) fail("rank {} is above the limit of {}", type.rank(), kMaxRank);
  if (is_complex(type.dtype)) fail("it is not supported for {}", name_of(type.dtype));
  if (size() >= limits::kPrimitives)
    fail("it needs more than the limit of {} primitive operations", limits::kPrimitives);
  double elements = 1;
  for (const Expr& size : type.shape) {
    if (size.hint() < 0) fail("{} has a negative size", to_string(type));
    elements *= static_cast<double>(std::max<int64_t>(size.hint(), 1));
  }
  if (elements > limits::kElements)
    fail("{} has more than the limit of {} elements", to_string(type), limits::kElements);
  Node node{std::move(primitive), std::move(type), std::move(inputs), current_origin};
  if (node.type.size() == 0 && !node.is<prim::Input, prim::State, prim::Missing>()) {
    // Nothing computes an empty tensor, so no later stage has to think of them.
    node.primitive = prim::Literal{convert({}, node.type.dtype)};
    node.inputs.clear();
  }
  if (!measured.empty()) node.measures = measures_of(*this, node);
  node.is_constant = is_foldable(*this, node);
  nodes_.push_back(std::move(node));
  return size() - 1;
}

void Graph::require(const Expr& condition, const std::string& description) {
  if (condition == 1) return;
  if (condition == 0) fail("it needs {}", description);
  const auto same = [&](const Requirement& other) { return other.condition == condition; };
  if (std::ranges::none_of(requirements, same))
    requirements.push_back({condition, description, measured_in(condition)});
}

const Requirement* Graph::broken_requirement(const Sizes& sizes) const {
  for (const Requirement& each : requirements) {
    if (each.measured.empty() && each.condition.evaluate(sizes) == 0) return &each;
  }
  return nullptr;
}

std::vector<int> Graph::measured_in(const Expr& expr) const {
  std::set<int> symbols;
  collect_symbols(expr, symbols);
  std::vector<int> positions;
  for (const int symbol : symbols) {
    if (symbol >= first_measured_symbol) positions.push_back(symbol - first_measured_symbol);
  }
  return positions;
}

Sizes Graph::with_measured(Sizes sizes, int64_t MeasuredSize::* guess) const {
  for (size_t i = 0; i < measured_sizes.size(); ++i) {
    if (sizes.size() == first_measured_symbol + i) sizes.push_back(measured_sizes[i].*guess);
  }
  return sizes;
}

std::vector<NodeId> Graph::answers() const {
  std::vector<NodeId> all;
  for (const Assertion& assertion : assertions) all.push_back(assertion.holds);
  return joined(all, outputs);
}

std::vector<NodeId> Graph::results() const {
  std::vector<NodeId> all = answers();
  for (const StateSlot& state : states) all.push_back(state.next);
  return joined(all, measured);
}

std::vector<bool> Graph::live() const {
  std::vector<bool> live(nodes_.size());
  for (const NodeId id : results()) live[id] = true;
  for (NodeId id = size() - 1; id >= 0; --id) {
    if (!live[id]) continue;
    for (const NodeId input : nodes_[id].inputs) live[input] = true;
  }
  return live;
}

std::vector<std::vector<NodeId>> Graph::consumers() const {
  const std::vector<bool> is_live = live();
  std::vector<std::vector<NodeId>> consumers(nodes_.size());
  const auto note = [&](NodeId value, NodeId reader) {
    auto& readers = consumers[value];
    if (readers.empty() || readers.back() != reader) readers.push_back(reader);
  };
  for (NodeId id = 0; id < size(); ++id) {
    if (!is_live[id]) continue;
    for (const NodeId input : nodes_[id].inputs) note(input, id);
  }
  for (const NodeId id : results()) note(id, kNoNode);
  return consumers;
}

NodeId Graph::base_of(NodeId id) const {
  while (nodes_[id].is<prim::View>()) id = nodes_[id].inputs[0];
  return id;
}

bool Graph::picks_matrices(NodeId id) const {
  const Node& node = nodes_[id];
  const auto* gather = node.as<prim::Gather>();
  if (!gather || node.type.rank() < 3) return false;
  const Coordinates axes = axes_of(node.type.shape);
  std::vector<std::optional<Expr>> whole(axes.begin(), axes.end());
  whole[0].reset();
  if (gather->source.coordinates != whole) return false;
  const IndexMap index = view_of_base(node.inputs[1]);
  return index.valid == 1 &&
         std::ranges::all_of(index.coordinates, [](const Expr& at) { return at.indices() <= 1; });
}

IndexMap Graph::view_of_base(NodeId id) const {
  IndexMap map{axes_of(nodes_[id].type.shape)};
  for (; nodes_[id].is<prim::View>(); id = nodes_[id].inputs[0]) {
    map = nodes_[id].as<prim::View>()->source.after(map);
  }
  return map;
}

}  // namespace pumice
