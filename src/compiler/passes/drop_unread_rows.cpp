// A classifier reads one token of its last layer, and so does a decoder of its prompt. The layers
// before such a selection treat each row by itself, as far back as the attention.
#include <algorithm>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// Some of the rows of any tensor whose elements, in order, make `total` of them.
struct Selection {
  Expr total;
  Expr count;
  /// For each of those, which is index 0, where it lies among all.
  Expr row;
  bool operator==(const Selection&) const = default;

  std::optional<int64_t> width_of(const Node& node) const {
    const int64_t width = node.type.size().hint() / total.hint();
    return width > 0 && total * width == node.type.size() ? std::optional(width) : std::nullopt;
  }
};

// What a view takes of its input, if that is whole rows, and at most half of them.
std::optional<Selection> selection_of(const Graph& graph, const Node& node) {
  const auto* view = node.as<prim::View>();
  if (!view || view->source.valid != 1 || node.is_constant || node.type.rank() == 0) return {};
  const Shape& all = graph[node.inputs[0]].type.shape;
  const Expr& width = node.type.shape.back();
  if (all.size() < 2 || all.back() != width || !width.is_constant() || width == 0) return {};
  const Expr total = product(std::span(all).first(all.size() - 1));
  const Shape leading = part(node.type.shape, 0, node.type.rank() - 1);
  const Expr count = product(leading);
  if (count.hint() < 1 || 2 * count.hint() > total.hint()) return {};
  const Expr column = Expr::index(1, width);
  const Coordinates place = joined(unflatten(Expr::index(0, count), leading), Coordinates{column});
  const Coordinates source = at(view->source.coordinates, place);
  const Expr row =
      flatten(std::span(source).first(all.size() - 1), part(all, 0, std::ssize(all) - 1));
  // A size from data may not be known until the rows are.
  if (source.back() != column || row.uses_index(1) || !graph.measured_in(row).empty() ||
      !graph.measured_in(count).empty())
    return {};
  return Selection{total, count, row};
}

// Where in the same row of its input a view finds column `index 1`, if it stays in that row.
std::optional<Expr> column_read(const Graph& graph, const Node& node, const Selection& rows) {
  const IndexMap& source = node.as<prim::View>()->source;
  const Node& input = graph[node.inputs[0]];
  const auto input_width = rows.width_of(input);
  if (source.valid != 1 || !input_width) return {};
  const int64_t width = rows.width_of(node).value();
  const Expr row = Expr::index(0, rows.total);
  const Coordinates place = unflatten(row * width + Expr::index(1, width), node.type.shape);
  const Expr column = flatten(at(source.coordinates, place), input.type.shape) - row * *input_width;
  return column.uses_index(0) ? std::nullopt : std::optional(column);
}

bool works_by_rows(const Graph& graph, const Node& node, const Selection& rows) {
  const auto width = rows.width_of(node);
  if (!width || node.is_constant) return false;
  if (node.is<prim::View>()) return column_read(graph, node, rows).has_value();
  if (node.is<prim::Matmul>()) {
    return node.type.rank() == 2 && node.type.shape[0] == rows.total &&
           rows.width_of(graph[node.inputs[0]]) && graph[node.inputs[1]].is_constant;
  }
  const auto* reduce = node.as<prim::Reduce>();
  if (!reduce) return node.is<prim::Map>();
  return *width == 1 && reduce->axes == std::vector{node.type.rank() - 1} &&
         rows.width_of(graph[node.inputs[0]]);
}

// The nodes that need only give some rows, and the views that select those.
std::map<NodeId, Selection> find_narrowed(const Graph& graph) {
  const auto consumers = graph.consumers();
  std::map<NodeId, Selection> narrowed;
  std::vector<Selection> saving_products;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const std::vector<NodeId>& readers = consumers[id];
    if (readers.empty()) continue;
    const auto first = narrowed.find(readers[0]);
    const auto agrees = [&](NodeId reader) {
      return narrowed.contains(reader) && narrowed.at(reader) == first->second;
    };
    if (first != narrowed.end() && std::ranges::all_of(readers, agrees) &&
        works_by_rows(graph, graph[id], first->second)) {
      narrowed[id] = first->second;
      if (graph[id].is<prim::Matmul>()) saving_products.push_back(first->second);
    } else if (const auto own = selection_of(graph, graph[id])) {
      narrowed[id] = *own;
    }
  }
  // Fusion spares all other work by itself.
  std::erase_if(narrowed, [&](const auto& entry) {
    return std::ranges::find(saving_products, entry.second) == saving_products.end();
  });
  // What only prepares the first product's operand costs nothing in the epilogue before it.
  const auto prepares_operand = [&](NodeId id) {
    while (graph[id].is<prim::Map, prim::View>() && consumers[id].size() == 1 &&
           narrowed.contains(consumers[id][0]))
      id = consumers[id][0];
    return graph[id].is<prim::Matmul>();
  };
  for (auto at = narrowed.begin(); at != narrowed.end();) {
    const Node& node = graph[at->first];
    const bool stays_whole =
        !node.is<prim::Matmul>() && prepares_operand(at->first) &&
        std::ranges::none_of(node.inputs, [&](NodeId input) { return narrowed.contains(input); });
    at = stays_whole ? narrowed.erase(at) : std::next(at);
  }
  return narrowed;
}

class Narrower {
 public:
  Narrower(const Graph& graph, std::map<NodeId, Selection> narrowed)
      : graph_(graph), narrowed_(std::move(narrowed)) {}

  // A node that lost rows has no value that equals it.
  Value operator()(const Site& site) {
    const Value lost{&site.graph, kNoNode};
    if (!narrowed_.contains(site.id))
      return std::ranges::count(site.inputs, kNoNode, &Value::id) > 0 ? lost : site.unchanged();
    const Selection& rows = narrowed_.at(site.id);
    if (selection_of(graph_, site.node) == rows) {
      return site.inputs[0].id == kNoNode ? reshape(input(site, 0, rows), site.node.type.shape)
                                          : site.unchanged();
    }
    values_[site.id] = narrow(site, rows);
    return lost;
  }

 private:
  Value narrow(const Site& site, const Selection& rows) const {
    const Node& node = site.node;
    const Shape shape{rows.count, rows.width_of(node).value()};
    Values inputs{input(site, 0, rows)};
    if (node.is<prim::View>()) {
      return reindex(inputs[0], shape,
                     {Expr::index(0, rows.count), column_read(graph_, node, rows).value()});
    }
    if (const auto* how = node.as<prim::Reduce>()) return reduce(how->op, inputs[0], {1});
    for (size_t i = 1; i < site.inputs.size(); ++i)
      inputs.push_back(node.is<prim::Matmul>() ? site.inputs[i] : input(site, i, rows));
    return add_node(node.primitive, {node.type.dtype, shape}, inputs);
  }

  Value input(const Site& site, size_t position, const Selection& rows) const {
    const Value whole = site.inputs[position];
    if (whole.id == kNoNode) return values_.at(site.node.inputs[position]);
    const int64_t width = rows.width_of(whole.node()).value();
    const Shape shape{rows.count, width};
    if (const auto* literal = whole.node().as<prim::Literal>())
      return full(site.graph, shape, literal->value, whole.dtype());
    const Coordinates place = unflatten(rows.row * width + Expr::index(1, width), whole.shape());
    // Straight from its base, so that a bias is still seen to be one.
    const IndexMap source = site.graph.view_of_base(whole.id);
    if (source.valid != 1) return reindex(whole, shape, place);
    return reindex({&site.graph, site.graph.base_of(whole.id)}, shape,
                   at(source.coordinates, place));
  }

  const Graph& graph_;
  const std::map<NodeId, Selection> narrowed_;
  std::map<NodeId, Value> values_;
};

}  // namespace

Graph drop_unread_rows(const Graph& graph) {
  std::map<NodeId, Selection> narrowed = find_narrowed(graph);
  return narrowed.empty() ? graph : rewrite(graph, Narrower(graph, std::move(narrowed)));
}

}  // namespace pumice::passes
