// Chooses how threads and lanes run over a group's elements, and fills in its expressions.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "kernels/rows/rows.h"

namespace pumice::templates {
namespace {

// For each index id, how far a step along it moves `position`. Empty unless every axis moves it.
std::vector<int64_t> strides_of(const Expr& position, const Kernel& probe,
                                const Coordinates& axes) {
  const Expr offset = position.substitute([](const Atom& variable) {
    return variable.kind == Atom::Kind::Symbol ? std::optional<Expr>(variable.hint) : std::nullopt;
  });
  const auto distance_to = [&](int id, int64_t value) {
    std::vector<int64_t> indices(Expr::kIndexIds);
    indices[id] = value;
    return std::abs(offset.evaluate({}, indices) - offset.evaluate({}));
  };
  std::vector<int64_t> strides(index_id::kBatch);
  for (const Expr& axis : axes) {
    if (!axis.atom()) continue;
    // An average over the whole axis, since a single step may cross a wrap or not move at all.
    const int id = axis.atom()->id;
    const int64_t last = std::max<int64_t>(axis.atom()->a.hint() - 1, 1);
    strides[id] = ceil_div(distance_to(id, last), last);
    // Or else it may move by way of an index that is read or computed, as in resampling.
    for (const Scalar& index : probe.scalars) {
      if (strides[id] == 0 && index.kind == Scalar::Kind::Checked && index.uses(id))
        strides[id] = distance_to(index.variable, 1);
    }
    if (strides[id] == 0) return {};
  }
  return strides;
}

// Those of the largest tensor that the kernel reads, or must write in a given layout. Threads
// follow that tensor, and other results are laid out like it.
std::vector<int64_t> leading_strides(const Kernel& probe, const std::vector<Buffer>& buffers,
                                     const Destinations& destinations, const Coordinates& axes) {
  std::vector<int64_t> best;
  std::pair<bool, int64_t> best_rank{false, -1};
  const auto consider = [&](const Buffer& buffer, const Expr& position, int64_t handicap) {
    const std::pair rank{buffer.arena != Arena::Weights, buffer.type.size().hint() / handicap};
    if (rank <= best_rank) return;
    if (auto strides = strides_of(position, probe, axes); !strides.empty())
      std::tie(best, best_rank) = std::tie(strides, rank);
  };
  for (const Scalar& load : probe.scalars) {
    if (load.kind == Scalar::Kind::Load) consider(buffers[load.buffer], load.index, 1);
  }
  constexpr int64_t kClearlyLarger = 2;
  for (const Destination& to : destinations) {
    if (!to.any_order && to.byproduct == kNoNode)
      consider(buffers[to.buffer], buffers[to.buffer].type.offset(to.position), kClearlyLarger);
  }
  return best;
}

// Sets the coordinates of the axes `ids`, outermost first, to run over `position`.
void spread(const Expr& position, const std::vector<int>& ids, const Shape& extents,
            Coordinates& at) {
  Shape shape;
  for (const int id : ids) shape.push_back(extents[id]);
  const Coordinates coordinates = unflatten(position, shape);
  for (size_t i = 0; i < ids.size(); ++i) at[ids[i]] = coordinates[i];
}

Kernel arrange_rows(const KernelBuilder& builder, const Group& group,
                    const Destinations& destinations,
                    const std::function<ScalarId(Inliner&, const Coordinates&)>& compute,
                    const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> column_ids = group.column_ids();
  Shape extents = shape;
  extents.resize(index_id::kBatch, 1);
  for (size_t i = 0; i < column_ids.size(); ++i) extents[column_ids[i]] = group.columns[i];
  Coordinates coordinates = axes_of(extents);
  const auto fill = [&](Kernel& kernel, const Destinations& written) {
    Inliner inliner = builder.inliner(group, kernel);
    for (const int id : group.column_ids()) inliner.column.push_back(coordinates[id]);
    builder.add_stores(kernel, inliner, compute(inliner, part(coordinates, 0, rank)), written,
                       coordinates);
  };

  // A first pass, with an index for each axis, shows how the inputs lie in memory.
  Kernel probe;
  fill(probe, {});
  const auto is_reduce = [](const Scalar& scalar) { return scalar.kind == Scalar::Kind::Reduce; };
  if (!column_ids.empty() && std::ranges::none_of(probe.scalars, is_reduce)) {
    return arrange_rows(builder, {.root = group.root, .byproducts = group.byproducts}, destinations,
                        compute, shape);
  }
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (group.column_axes.empty()) order = joined(order, column_ids);
  if (const auto strides = leading_strides(probe, builder.buffers, destinations, coordinates);
      !strides.empty()) {
    std::ranges::stable_sort(order, std::greater(), [&](int id) {
      return extents[id] == 1 ? std::numeric_limits<int64_t>::max() : strides[id];
    });
    // Where windows slide along memory, neighbouring threads had better take neighbouring windows.
    const auto is_row = [&](int id) { return id < rank; };
    const auto rows = std::views::reverse(order);
    const auto row = std::ranges::find_if(rows, is_row);
    constexpr int64_t kShortSlide = 4;
    if (group.column_axes.empty() && row != rows.end() && extents[*row] != 1 &&
        strides[*row] <= kShortSlide && strides[*row] < extents[order.back()].hint())
      std::ranges::stable_partition(order, std::not_fn(is_row));
  }
  std::vector<int> row_ids;
  std::vector<int> dim_order;
  Kernel kernel{.kind = &rows_template(), .root = group.root, .features = builder.features};
  const auto is_column = [&](int id) { return std::ranges::count(group.column_ids(), id) != 0; };
  column_ids.clear();
  for (const int id : order) {
    if (id < rank) dim_order.push_back(id);
    (is_column(id) ? column_ids : row_ids).push_back(id);
    Expr& total = is_column(id) ? kernel.columns : kernel.rows;
    total = total * extents[id];
  }
  for (const Destination& to : destinations) {
    if (to.any_order) builder.buffers[to.buffer].type.dim_order = dim_order;
  }

  kernel.is_elementwise = kernel.columns == 1;
  kernel.lanes_in_columns = !order.empty() && is_column(order.back());
  const int most_lanes = builder.widest_lanes(destinations, probe);
  kernel.lanes = lanes_dividing(kernel.lanes_in_columns ? kernel.columns : kernel.rows, most_lanes);
  // A workgroup takes a vector of rows at the least, so a few long ones need narrower vectors.
  constexpr int64_t kLongRow = 64;
  if (!kernel.lanes_in_columns && kernel.columns.hint() >= kLongRow && kernel.lanes > 4 &&
      kernel.rows.hint() / kernel.lanes < builder.cores / 2)
    kernel.lanes /= 2;
  const int row_lanes = kernel.lanes_in_columns ? 1 : kernel.lanes;
  spread(with_lanes(index_id::kRow, kernel.rows, row_lanes), row_ids, extents, coordinates);
  spread(with_lanes(index_id::kColumn, kernel.columns, kernel.lanes / row_lanes), column_ids,
         extents, coordinates);
  fill(kernel, destinations);
  const auto is_map = [](const Scalar& scalar) { return scalar.kind == Scalar::Kind::Map; };
  kernel.flops = kernel.rows * kernel.columns *
                 (std::ranges::count_if(kernel.scalars, is_map) +
                  std::ranges::count_if(kernel.scalars, is_reduce));
  return kernel;
}

}  // namespace

Kernel build_rows(const KernelBuilder& builder, const Group& group,
                  const Destinations& destinations) {
  const auto root = [](Inliner& inliner, const Coordinates& at) { return inliner.root(at); };
  return arrange_rows(builder, group, destinations, root, builder.graph[group.root].type.shape);
}

Kernel build_copy(const KernelBuilder& builder, NodeId root, NodeId source, BufferId target) {
  const Shape& shape = builder.graph[source].type.shape;
  return arrange_rows(
      builder, {root}, {{target, axes_of(shape)}},
      [&](Inliner& inliner, const Coordinates& at) { return inliner.value(source, at); }, shape);
}

Kernel build_scatter(const KernelBuilder& builder, NodeId scatter, BufferId target) {
  const Node& node = builder.graph[scatter];
  const prim::Scatter& settings = *node.as<prim::Scatter>();
  if (!settings.has_kernel(node.type.dtype)) fail<DoesNotFit>("its updates cannot be combined");
  const Shape& shape = builder.graph[node.inputs[1]].type.shape;
  Kernel kernel{.kind = &rows_template(),
                .root = scatter,
                .features = builder.features,
                .rows = product(shape),
                .lanes_in_columns = false,
                .is_elementwise = true};
  kernel.flops = kernel.rows;
  const bool is_slice = node.inputs.size() == 2 && !settings.combine;
  if (is_slice) kernel.lanes = lanes_dividing(kernel.rows, builder.widest_lanes({{target}}));
  const Group group{scatter};
  Inliner inliner = builder.inliner(group, kernel);
  const Coordinates at = unflatten(with_lanes(index_id::kRow, kernel.rows, kernel.lanes), shape);
  const Coordinates position = inliner.resolve(settings.target, node, node.type.shape, at);
  kernel.stores.push_back({target, builder.buffers[target].type.offset(position),
                           inliner.value(node.inputs[1], at), inliner.checked_in(~uint64_t{0}),
                           settings.combine});
  return kernel;
}

// Not a part of the scatter's own kernel, where a thread with a repeated index could save what
// another had written.
Kernel build_undo_log(const KernelBuilder& builder, NodeId scatter, BufferId state, BufferId values,
                      BufferId positions) {
  const Node& node = builder.graph[scatter];
  const Shape& shape = builder.graph[node.inputs[1]].type.shape;
  Kernel kernel{.kind = &rows_template(),
                .root = scatter,
                .features = builder.features,
                .rows = product(shape),
                .lanes_in_columns = false,
                .is_elementwise = true,
                .is_undo_log = true};
  const Group group{scatter};
  Inliner inliner = builder.inliner(group, kernel);
  const Expr row = Expr::index(index_id::kRow, kernel.rows);
  const Coordinates position = inliner.resolve(node.as<prim::Scatter>()->target, node,
                                               node.type.shape, unflatten(row, shape));
  const Expr offset = builder.buffers[state].type.offset(position);
  kernel.stores = {{values, row, inliner.load(state, position)},
                   {positions, row, inliner.integer(offset, DType::Int32)}};
  return kernel;
}

}  // namespace pumice::templates
