#include "compiler/column_reads.h"

#include <algorithm>

namespace pumice {
namespace {

class ColumnReader {
 public:
  ColumnReader(const Graph& graph, NodeId matrix, const std::function<bool(NodeId)>& is_stored)
      : graph_(graph), matrix_(matrix), is_stored_(is_stored) {}

  // Where in `id` each element of the matrix goes, along a path that loses none of `id`.
  std::optional<IndexMap> place_in(NodeId id) {
    if (id == matrix_) return IndexMap{axes_of(graph_[id].type.shape)};
    if (is_leaf(id) || --steps_left_ < 0) return std::nullopt;
    const Node& node = graph_[id];
    const auto* view = node.as<prim::View>();
    if (view ? !view->inverse || view->source.valid != 1 : !node.is<prim::Map>())
      return std::nullopt;
    for (const NodeId input : node.inputs) {
      if (const auto place = place_in(input)) return view ? view->inverse->after(*place) : place;
    }
    return std::nullopt;
  }

  // Notes where `id`, at `place`, reads the matrix. False if that cannot be told.
  bool follow(NodeId id, const IndexMap& place) {
    if (id == matrix_) reads.push_back(place);
    if (id == matrix_ || is_leaf(id)) return true;
    if (--steps_left_ < 0) return false;
    const Node& node = graph_[id];
    if (const auto* view = node.as<prim::View>())
      return follow(node.inputs[0], view->source.after(place));
    const auto* join = node.as<prim::Concat>();
    const bool is_traced = join || node.is<prim::Map>();
    const size_t known = reads.size();
    Expr start = 0;
    for (const NodeId input : node.inputs) {
      IndexMap own = is_traced ? place : IndexMap{axes_of(graph_[input].type.shape)};
      if (join) {
        const Expr& length = graph_[input].type.shape[join->axis];
        own.coordinates[join->axis] = own.coordinates[join->axis] - start;
        own.valid = own.valid * within(own.coordinates[join->axis], length);
        start = start + length;
      }
      if (!follow(input, own)) return false;
    }
    return is_traced || (node.is<prim::Gather, prim::Decode>() && reads.size() == known);
  }

  std::vector<IndexMap> reads;

 private:
  bool is_leaf(NodeId id) const {
    return graph_[id].inputs.empty() || graph_[id].is_constant || is_stored_(id);
  }

  const Graph& graph_;
  NodeId matrix_;
  const std::function<bool(NodeId)>& is_stored_;
  int steps_left_ = 256;
};

bool varies_only_by_column(const Expr& expr) { return !expr.uses_index(0) && !expr.uses_symbols(); }

}  // namespace

bool ColumnReads::stay_within(int length) const {
  std::map<int64_t, std::set<int64_t>> runs;
  for (const auto& [column, read] : pairs) {
    if (column / length != read / length) return false;
    runs[column / length].insert(column);
  }
  return columns % length == 0 && std::ranges::all_of(runs, [&](const auto& run) {
           return std::ssize(run.second) == length;
         });
}

std::optional<ColumnReads> find_column_reads(const Graph& graph, NodeId scatter, NodeId matrix,
                                             const std::function<bool(NodeId)>& is_stored) {
  constexpr int64_t kMostColumns = 1 << 16;
  const Node& node = graph[scatter];
  const Coordinates axes = axes_of(graph[matrix].type.shape);
  const Expr& columns = graph[matrix].type.shape[1];
  ColumnReader reader(graph, matrix, is_stored);
  const std::optional<IndexMap> update = reader.place_in(node.inputs[1]);
  if (!update || columns.max() > kMostColumns || !columns.is_constant() ||
      !varies_only_by_column(update->valid))
    return std::nullopt;
  for (const NodeId index : std::span(node.inputs).subspan(2)) {
    const IndexMap own = graph.view_of_base(index).after({update->coordinates});
    const auto by_column = [](const Expr& at) { return at.uses_index(1); };
    if (std::ranges::any_of(joined(own.coordinates, Coordinates{own.valid}), by_column) ||
        !reader.follow(index, *update) || !reader.reads.empty())
      return std::nullopt;
  }
  if (!reader.follow(node.inputs[1], {update->coordinates})) return std::nullopt;
  for (const auto& [at, valid] : reader.reads) {
    if (at[0] != axes[0] || !varies_only_by_column(at[1]) || !varies_only_by_column(valid))
      return std::nullopt;
  }
  ColumnReads found{*update, {}, columns.offset()};
  for (int64_t column = 0; column < found.columns; ++column) {
    const std::array<int64_t, 2> place{0, column};
    if (update->valid.evaluate({}, place) == 0) continue;
    for (const auto& [at, valid] : reader.reads) {
      if (valid.evaluate({}, place) != 0)
        found.pairs.emplace_back(column, at[1].evaluate({}, place));
    }
  }
  return found;
}

}  // namespace pumice
