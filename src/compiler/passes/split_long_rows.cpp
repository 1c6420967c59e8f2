// One workgroup reduces or scans a whole row, so a few long rows would leave most cores idle. Cut
// into runs, they are many short rows, and a second kernel joins the totals of those.
#include <algorithm>
#include <map>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// The shapes at which the added dispatches pay, and the runs that they are cut into.
struct Splitting {
  int64_t least_length;
  int64_t most_rows_for_each_core;
  int64_t run;
  int64_t rows_of_a_workgroup;  // at the least
};

// Where neighbours in memory belong to different rows, a workgroup takes several rows and fewer
// elements of each at a time.
constexpr Splitting kReductionAlong{1 << 15, 2, 256, 1};
constexpr Splitting kReductionAcross{1 << 12, 128, 256, 4};
constexpr Splitting kScanAlong{1 << 14, 2, 2048, 1};
constexpr Splitting kScanAcross{1 << 10, 64, 256, 32};

/// A tensor, and axes of it.
using Rows = std::pair<NodeId, std::vector<int>>;

// The rows of `x`, if the node is the sum of (x - mean)^2. About another centre, an infinite
// element would make the moments NaN where the sum is infinite.
std::optional<Rows> rows_of_spread(const Graph& graph, const Node& node) {
  const auto* sum = node.as<prim::Reduce>();
  if (!sum || sum->op != ReduceOp::Sum || node.type.dtype != DType::Float32 ||
      node.origin.unit != Unit::Gpu)
    return std::nullopt;
  const Node& square = graph[node.inputs[0]];
  if (!square.is(MapOp::Mul) || square.inputs[0] != square.inputs[1]) return std::nullopt;
  const Node& centred = graph[square.inputs[0]];
  if (!centred.is(MapOp::Sub) || centred.origin.unit != Unit::Gpu ||
      square.origin.unit != Unit::Gpu)
    return std::nullopt;
  const Node& mean = graph[graph.base_of(centred.inputs[1])];
  if (!mean.is(MapOp::Div)) return std::nullopt;
  const Node& total = graph[graph.base_of(mean.inputs[0])];
  if (total.primitive != node.primitive || total.inputs[0] != centred.inputs[0])
    return std::nullopt;
  const IndexMap centre = graph.view_of_base(centred.inputs[1]);
  for (const Expr& at : joined(centre.coordinates, Coordinates{centre.valid})) {
    if (std::ranges::any_of(sum->axes, [&](int axis) { return at.uses_index(axis); }))
      return std::nullopt;
  }
  return Rows{centred.inputs[0], sum->axes};
}

class RowSplitter {
 public:
  RowSplitter(const Graph& graph, const DeviceProfile& profile, const Sizes& sizes)
      : graph_(graph), profile_(profile), sizes_(sizes) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (const auto rows = rows_of_spread(graph, graph[id])) moments_[*rows];
    }
  }

  Value operator()(const Site& site) {
    // A run is one more axis.
    if (!site.on_gpu() || site.node.type.rank() >= kMaxRank - 1) return site.unchanged();
    if (const auto* reduction = site.node.as<prim::Reduce>()) {
      if (const auto sum = sum_from_moments(site)) return reshape(*sum, site.node.type.shape);
      const Value x = site.inputs[0];
      const Splitting& how = is_along(x, reduction->axes) ? kReductionAlong : kReductionAcross;
      if (suits(how, x, reduction->axes))
        return reshape(reduce_in_runs(reduction->op, x, reduction->axes, how),
                       site.node.type.shape);
    }
    if (const auto* running = site.node.as<prim::Scan>())
      return scan_in_runs(running->op, site.inputs[0]).value_or(site.unchanged());
    return site.unchanged();
  }

 private:
  /// Of each run along `axis`: its length, its sum, and that of its squares about its own mean.
  struct Moments {
    int axis;
    const Splitting* how;
    Value counts, sums, spreads;
  };

  std::optional<Moments> moments_of(Value x, const std::vector<int>& axes) const {
    const Splitting& how = is_along(x, axes) ? kReductionAlong : kReductionAcross;
    const int axis = std::ranges::max(axes, {}, [&](int each) { return length_of(x, {each}); });
    if (!suits(how, x, axes) || length_of(x, {axis}) < 2 * how.run) return std::nullopt;
    const Value runs = as_runs(x, axis, how.run, ReduceOp::Sum);
    const Expr& run = runs.shape(axis + 1);
    const Coordinates at = axes_of(runs.shape());
    const Expr rest = x.shape(axis) - at[axis] * run;
    const Value sums = reduce(ReduceOp::Sum, runs, {axis + 1});
    const Value counts = iota(*x.graph, sums.shape(), min(rest, run), DType::Float32);
    const Value is_inside = iota(*x.graph, runs.shape(), less(at[axis + 1], rest), DType::Bool);
    const Value centred = where(is_inside, runs - sums / counts, full_like(runs, {}));
    const Value spreads = reduce(ReduceOp::Sum, centred * centred, {axis + 1});
    return Moments{axis, &how, squeeze(counts, {axis + 1}), squeeze(sums, {axis + 1}),
                   squeeze(spreads, {axis + 1})};
  }

  // A mean and then a variance would read the tensor twice. One kernel finds the moments of each
  // run, and both follow from those.
  std::optional<Value> sum_from_moments(const Site& site) {
    const auto& [op, axes] = *site.node.as<prim::Reduce>();
    if (const auto rows = rows_of_spread(graph_, site.node); rows && moments_.at(*rows)) {
      const Value square = site.inputs[0];
      const auto& [axis, how, counts, sums, spreads] = *moments_.at(*rows);
      const Value excess =
          sums - counts * slice(square.input(0).input(1), axis, 0, sums.shape(axis));
      return reduce_in_runs(op, spreads, axes, *how) +
             reduce_in_runs(op, excess * (excess / counts), axes, *how);
    }
    const auto wanted = moments_.find({site.node.inputs[0], axes});
    if (op != ReduceOp::Sum || wanted == moments_.end()) return std::nullopt;
    std::optional<Moments>& moments = wanted->second;
    if (!moments) moments = moments_of(site.inputs[0], axes);
    if (!moments) return std::nullopt;
    return reduce_in_runs(op, moments->sums, axes, *moments->how);
  }

  int64_t length_of(Value x, const std::vector<int>& axes) const {
    int64_t length = 1;
    for (const int axis : axes) length *= x.shape(axis).evaluate(sizes_);
    return length;
  }

  bool suits(const Splitting& how, Value x, const std::vector<int>& axes) const {
    constexpr int64_t kManyElements = 300'000;
    const int64_t length = length_of(x, axes);
    const int64_t size = x.type().size_at(sizes_);
    if (length >= how.least_length)
      return size / length < how.most_rows_for_each_core * profile_.cores;
    // Shorter rows are worth it where they are megabytes in all, and most cores would be idle.
    return size >= kManyElements && length >= 2 * how.run &&
           2 * size / length < how.rows_of_a_workgroup * profile_.cores;
  }

  // Whether a step along one of `axes` reaches the next element of the tensor that `x` comes from.
  bool is_along(Value x, const std::vector<int>& axes) const {
    constexpr int kFarthest = 32;
    const Graph& graph = *x.graph;
    const int64_t size = x.type().size().hint();
    const auto is_whole = [&](NodeId id) {
      const Node& base = graph[graph.base_of(id)];
      return !base.is<prim::Literal, prim::Iota>() && base.type.size().hint() >= size;
    };
    // Numbers in place of indices, so that the expressions do not grow.
    std::vector<Coordinates> places(1 + axes.size(), Coordinates(x.rank()));
    for (size_t i = 0; i < axes.size(); ++i) places[i + 1][axes[i]] = 1;
    for (int step = 0; step < kFarthest; ++step) {
      const Node& node = x.node();
      if (const auto* view = node.as<prim::View>()) {
        for (Coordinates& place : places) place = at(view->source.coordinates, place);
        x = x.input(0);
        continue;
      }
      const auto source = std::ranges::find_if(node.inputs, is_whole);
      if (!node.is<prim::Map>() || source == node.inputs.end()) break;
      x.id = *source;
    }
    const auto offset = [&](const Coordinates& place) { return x.type().offset(place).hint(); };
    return std::ranges::any_of(places, [&](const Coordinates& place) {
      return std::abs(offset(place) - offset(places[0])) == 1;
    });
  }

  // `axis` becomes the runs and their elements. They are alike, so that little is padding.
  Value as_runs(Value x, int axis, int64_t longest, ReduceOp op) const {
    constexpr int64_t kWidestVector = 8;
    const int64_t length = length_of(x, {axis});
    const int64_t run = round_up(ceil_div(length, ceil_div(length, longest)), kWidestVector);
    const Expr runs = ceil_div(x.shape(axis), run);
    Shape shape = x.shape();
    shape[axis] = run;
    shape.insert(shape.begin() + axis, runs);
    return reshape(pad(x, axis, 0, runs * run - x.shape(axis), identity_of(op, x.dtype())), shape);
  }

  // The first kernel keeps the other reduced axes, so its threads can follow any layout.
  Value reduce_in_runs(ReduceOp op, Value x, std::vector<int> axes, const Splitting& how) const {
    while (suits(how, x, axes)) {
      std::ranges::stable_sort(axes, std::greater(),
                               [&](int axis) { return length_of(x, {axis}); });
      if (const int longest = axes[0]; length_of(x, {longest}) >= 2 * how.run) {
        x = squeeze(reduce(op, as_runs(x, longest, how.run, op), {longest + 1}), {longest + 1});
        continue;
      }
      std::vector<int> first;
      while (length_of(x, first) < how.run / 4) first.push_back(axes[first.size()]);
      x = reduce(op, x, first);
    }
    return reduce(op, x, axes);
  }

  // Each run is scanned by itself, and then joined to the total of all before it.
  std::optional<Value> scan_in_runs(ReduceOp op, Value x) const {
    const int last = x.rank() - 1;
    const bool along = is_along(x, {last});
    const Splitting& how = along ? kScanAlong : kScanAcross;
    if (!suits(how, x, {last})) return std::nullopt;
    // Neighbouring rows must stay neighbours.
    const int axis = along ? last : 0;
    const Value runs = move_axis(as_runs(x, last, how.run, op), last, axis);
    const Value totals = move_axis(reduce(op, runs, {last + 1}), axis, last + 1);
    const Value so_far = scan_in_runs(op, totals).value_or(scan(op, totals, last + 1));
    const Value before = pad(so_far, last + 1, 1, -1, identity_of(op, x.dtype()));
    const Value joint =
        map(step_of(op), Values{move_axis(before, last + 1, axis), scan(op, runs, last + 1)});
    Shape padded = x.shape();
    padded[last] = runs.shape(axis) * runs.shape(-1);
    return slice(reshape(move_axis(joint, axis, last), padded), last, 0, x.shape(last));
  }

  const Graph& graph_;
  const DeviceProfile& profile_;
  const Sizes& sizes_;
  std::map<Rows, std::optional<Moments>> moments_;  // of the rows that have a variance
};

}  // namespace

Graph split_long_rows(const Graph& graph, const DeviceProfile& profile, const Settings& settings) {
  return rewrite(graph, RowSplitter(graph, profile, settings.sizes));
}

}  // namespace pumice::passes
