// Chooses how threads and lanes run over a group's elements, and fills in its expressions.
#include "kernels/kernel_builder.h"

#include <algorithm>
#include <numeric>

#include "compiler/schedule/few_rows.h"
#include "kernels/half_range.h"

namespace pumice {
namespace {

int lanes_dividing(const Expr& extent, int most) {
  while (most > 1 && !exact_quotient(extent, most)) most /= 2;
  return most;
}

// The position of an element when each value of index `id` stands for `lanes` of them.
Expr with_lanes(int id, const Expr& extent, int lanes) {
  return Expr::index(id, ceil_div(extent, lanes)) * lanes + Expr::index(index_id::kLane, lanes);
}

// As many lanes as make 16 bytes of the narrowest tensor, short of what would crowd registers.
int widest_lanes(const std::vector<Buffer>& buffers, const std::vector<BufferId>& touched,
                 const std::vector<Scalar>& scalars) {
  const auto is_narrow = [&](BufferId id) { return size_of(buffers[id].type.dtype) < 4; };
  const auto is_long_sum = [](const Scalar& s) {
    return s.kind == Scalar::Kind::Reduce && s.dtype == DType::Int64;
  };
  return std::ranges::any_of(touched, is_narrow) && std::ranges::none_of(scalars, is_long_sum) ? 8
                                                                                               : 4;
}

// For each index id, how far a step along it moves in the largest tensor that the kernel reads.
// Threads follow that tensor, and the result is laid out like it.
std::vector<int64_t> leading_strides(const Kernel& probe, const std::vector<Buffer>& buffers,
                                     const std::vector<Expr>& axes) {
  std::vector<int64_t> best;
  std::pair<bool, int64_t> best_rank{false, -1};
  for (const Scalar& load : probe.scalars) {
    if (load.kind != Scalar::Kind::Load) continue;
    const Expr offset = load.index.substitute([](const Atom& variable) {
      return variable.kind == Atom::Kind::Symbol ? std::optional<Expr>(variable.hint)
                                                 : std::nullopt;
    });
    std::vector<int64_t> strides(index_id::kBatch);
    bool moves_with_all = true;
    for (const Expr& axis : axes) {
      if (!axis.atom()) continue;
      // An average over the whole axis, since a single step may cross a wrap or not move at all.
      std::vector<int64_t> position(index_id::kBatch);
      const int64_t last = std::max<int64_t>(axis.atom()->a.hint() - 1, 1);
      position[axis.atom()->id] = last;
      const int64_t distance = std::abs(offset.evaluate({}, position) - offset.evaluate({}));
      strides[axis.atom()->id] = ceil_div(distance, last);
      moves_with_all &= distance != 0;
    }
    const Buffer& buffer = buffers[load.buffer];
    const std::pair rank{buffer.arena != Arena::Weights, buffer.type.size().hint()};
    if (moves_with_all && rank > best_rank) std::tie(best, best_rank) = std::tie(strides, rank);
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

void add_stores(Kernel& kernel, const std::vector<Buffer>& buffers, Inliner& inliner,
                ScalarId value, const std::vector<Destination>& destinations,
                const Coordinates& coordinates) {
  for (const Destination& to : destinations) {
    const Coordinates position = at(to.position, coordinates);
    kernel.stores.push_back(
        {to.buffer, buffers[to.buffer].type.offset(position),
         to.byproduct == kNoNode ? value : inliner.value(to.byproduct, position)});
  }
}

std::vector<BufferId> buffers_of(const std::vector<Destination>& destinations) {
  std::vector<BufferId> ids;
  for (const Destination& to : destinations) ids.push_back(to.buffer);
  return ids;
}

}  // namespace

Kernel KernelBuilder::build(const Group& group,
                            const std::vector<Destination>& destinations) const {
  const auto root = [](Inliner& inliner, const Coordinates& at) { return inliner.root(at); };
  if (group.anchor == kNoNode)
    return build_rows(group, destinations, root, graph[group.root].type.shape);
  const Node& anchor = graph[group.anchor];
  if (anchor.is<prim::Scan, prim::Sort>()) return build_scan_or_sort(group, destinations);
  return build_product(
      group, destinations,
      anchor.is<prim::Matmul>() ? Kernel::Template::Matmul : Kernel::Template::Attention);
}

Kernel KernelBuilder::build_matrix_vector(Group group, const std::vector<Destination>& destinations,
                                          const Group* norm) const {
  KernelBuilder builder = *this;
  if (norm) {
    group.columns = norm->columns;
    builder.lookup = [&](NodeId id) { return id == norm->root ? std::nullopt : lookup(id); };
  }
  return builder.build_product(group, destinations, Kernel::Template::MatrixVector);
}

Kernel KernelBuilder::build_copy(NodeId root, NodeId source, BufferId target) const {
  const Shape& shape = graph[source].type.shape;
  return build_rows(
      {root}, {{target, axes_of(shape)}},
      [&](Inliner& inliner, const Coordinates& at) { return inliner.value(source, at); }, shape);
}

Kernel KernelBuilder::build_rows(
    const Group& group, const std::vector<Destination>& destinations,
    const std::function<ScalarId(Inliner&, const Coordinates&)>& compute,
    const Shape& shape) const {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> column_ids = group.column_ids();
  Shape extents = shape;
  extents.resize(index_id::kBatch, 1);
  for (size_t i = 0; i < column_ids.size(); ++i) extents[column_ids[i]] = group.columns[i];
  Coordinates coordinates = axes_of(extents);
  const auto fill = [&](Kernel& kernel, const std::vector<Destination>& written) {
    Inliner inliner(graph, group, buffers, lookup, kernel);
    for (const int id : group.column_ids()) inliner.column.push_back(coordinates[id]);
    add_stores(kernel, buffers, inliner, compute(inliner, part(coordinates, 0, rank)), written,
               coordinates);
  };

  // A first pass, with an index for each axis, shows how the inputs lie in memory.
  Kernel probe;
  fill(probe, {});
  const auto is_reduce = [](const Scalar& scalar) { return scalar.kind == Scalar::Kind::Reduce; };
  if (!column_ids.empty() && std::ranges::none_of(probe.scalars, is_reduce)) {
    return build_rows({.root = group.root, .byproducts = group.byproducts}, destinations, compute,
                      shape);
  }
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (group.column_axes.empty()) order = joined(order, column_ids);
  if (const auto strides = leading_strides(probe, buffers, coordinates); !strides.empty()) {
    std::ranges::stable_sort(order, std::greater(), [&](int id) {
      return extents[id] == 1 ? std::numeric_limits<int64_t>::max() : strides[id];
    });
  }
  std::vector<int> row_ids;
  std::vector<int> dim_order;
  Kernel kernel{.root = group.root, .features = features};
  const auto is_column = [&](int id) { return std::ranges::count(group.column_ids(), id) != 0; };
  column_ids.clear();
  for (const int id : order) {
    if (id < rank) dim_order.push_back(id);
    (is_column(id) ? column_ids : row_ids).push_back(id);
    Expr& total = is_column(id) ? kernel.columns : kernel.rows;
    total = total * extents[id];
  }
  for (const Destination& to : destinations) {
    if (to.any_order) buffers[to.buffer].type.dim_order = dim_order;
  }

  kernel.lanes_in_columns = !order.empty() && is_column(order.back());
  const int most_lanes =
      widest_lanes(buffers, joined(probe.reads(), buffers_of(destinations)), probe.scalars);
  kernel.lanes = lanes_dividing(kernel.lanes_in_columns ? kernel.columns : kernel.rows, most_lanes);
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

Kernel KernelBuilder::build_scatter(NodeId scatter, BufferId target) const {
  const Node& node = graph[scatter];
  const prim::Scatter& settings = *node.as<prim::Scatter>();
  if (settings.combine && node.type.dtype == DType::Int64 && settings.combine != ReduceOp::Sum) {
    fail<DoesNotFit>("of int64 updates, a kernel can only add");
  }
  const Shape& shape = graph[node.inputs[1]].type.shape;
  Kernel kernel{
      .root = scatter, .features = features, .rows = product(shape), .lanes_in_columns = false};
  kernel.flops = kernel.rows;
  const Group group{scatter};
  Inliner inliner(graph, group, buffers, lookup, kernel);
  const Coordinates at = unflatten(Expr::index(index_id::kRow, kernel.rows), shape);
  const Coordinates position = inliner.resolve(settings.target, node, node.type.shape, at);
  kernel.stores.push_back({target, buffers[target].type.offset(position),
                           inliner.value(node.inputs[1], at), inliner.checked_in(~uint64_t{0}),
                           settings.combine});
  return kernel;
}

// Not a part of the scatter's own kernel, where a thread with a repeated index could save what
// another had written.
Kernel KernelBuilder::build_undo_log(NodeId scatter, const UndoLog& log) const {
  const Node& node = graph[scatter];
  const Shape& shape = graph[node.inputs[1]].type.shape;
  Kernel kernel{.root = scatter,
                .features = features,
                .rows = product(shape),
                .lanes_in_columns = false,
                .is_undo_log = true};
  const Group group{scatter};
  Inliner inliner(graph, group, buffers, lookup, kernel);
  const Expr row = Expr::index(index_id::kRow, kernel.rows);
  const Coordinates position = inliner.resolve(node.as<prim::Scatter>()->target, node,
                                               node.type.shape, unflatten(row, shape));
  const Expr offset = buffers[log.state].type.offset(position);
  kernel.stores = {{log.values, row, inliner.load(log.state, position)},
                   {log.positions, row, inliner.integer(offset, DType::Int32)}};
  return kernel;
}

Kernel KernelBuilder::build_scan_or_sort(const Group& group,
                                         const std::vector<Destination>& destinations) const {
  const Node& anchor = graph[group.anchor];
  const Shape leading = part(anchor.type.shape, 0, anchor.type.rank() - 1);
  Kernel kernel{.kind = anchor.is<prim::Scan>() ? Kernel::Template::Scan : Kernel::Template::Sort,
                .root = group.root,
                .features = features,
                .rows = product(leading),
                .columns = anchor.type.shape.back(),
                .primitive = anchor.primitive};
  kernel.flops = kernel.rows * kernel.columns;
  Inliner inliner(graph, group, buffers, lookup, kernel);
  Coordinates at = unflatten(Expr::index(index_id::kRow, kernel.rows), leading);
  at.push_back(Expr::index(index_id::kColumn, kernel.columns));
  kernel.operands.push_back(inliner.value(anchor.inputs[0], at));
  if (anchor.is<prim::Sort>()) {
    // It sorts in place, in its first destination.
    kernel.operands.push_back(
        inliner.load(destinations[0].buffer, pumice::at(destinations[0].position, at)));
  }
  add_stores(kernel, buffers, inliner, inliner.root(at), destinations, at);
  return kernel;
}

Kernel KernelBuilder::build_product(const Group& group,
                                    const std::vector<Destination>& destinations,
                                    Kernel::Template kind) const {
  const Node& anchor = graph[group.anchor];
  const Shape& shape = anchor.type.shape;
  const int rank = anchor.type.rank();
  const Shape leading = part(shape, 0, rank - 2);
  Kernel kernel{.kind = kind,
                .root = group.root,
                .anchor = group.anchor,
                .features = features,
                .batch = product(leading),
                .rows = shape[rank - 2],
                .columns = shape.back(),
                .depth = graph[anchor.inputs[0]].type.shape.back(),
                .columns_per_result = group.columns_per_result,
                .primitive = anchor.primitive};
  const bool is_vector = kind == Kernel::Template::MatrixVector;
  kernel.uses_matrix_units = features.cooperative_matrix && !is_vector &&
                             (anchor.type.dtype == DType::Float16 || anchor.multiplies_halves);
  kernel.operand_lanes = kVectorBytes / (kernel.uses_matrix_units || is_vector ? 2 : 4);
  // Low-bit weights are small, so it takes more of them to be worth a load.
  if (is_vector && !graph[anchor.inputs[1]].is_constant)
    kernel.operand_lanes =
        std::max(lanes_dividing(kernel.depth, kVectorBytes), kernel.operand_lanes);
  Inliner inliner(graph, group, buffers, lookup, kernel);
  inliner.rounds_to_half = group.columns.empty();
  inliner.column = {with_lanes(index_id::kColumn, kernel.depth, kernel.operand_lanes)};

  const Coordinates batch = unflatten(Expr::index(index_id::kBatch, kernel.batch), leading);
  const auto add_operand = [&](NodeId id, bool transposed) {
    const Shape& own = graph[id].type.shape;
    const Expr& depth = own[rank - (transposed ? 2 : 1)];
    const Expr row = Expr::index(index_id::kRow, own[rank - (transposed ? 1 : 2)]);
    const Expr column = depth == 1 && !is_floating(graph[id].type.dtype)
                            ? 0
                            : with_lanes(index_id::kColumn, depth, kernel.operand_lanes);
    const Coordinates at =
        joined(batch, transposed ? Coordinates{column, row} : Coordinates{row, column});
    kernel.operands.push_back(inliner.value_or_zero(id, at, less(column, depth)));
  };
  constexpr size_t kMostFactors = 3;  // The rest of an Attention's inputs are its mask.
  for (size_t i = 0; i < anchor.inputs.size(); ++i) {
    const NodeId base = graph.base_of(anchor.inputs[i]);
    const bool is_rounded = anchor.multiplies_halves && i < kMostFactors;
    inliner.multiplied = is_rounded && graph[base].has_half_copy ? base : kNoNode;
    add_operand(anchor.inputs[i], anchor.is<prim::Matmul>() && i == 1);
    // The host checks the range of low-bit weights, which would cost as much as decoding them.
    if (is_rounded && kernel.uses_matrix_units && !is_decoded_weight(graph, anchor.inputs[i]) &&
        !is_in_half_range(kernel, kernel.operands.back(), buffers))
      kernel.watched_operands.push_back(kernel.operands.back());
  }
  inliner.multiplied = kNoNode;
  inliner.rounds_to_half = true;

  int most_lanes = widest_lanes(buffers, buffers_of(destinations), {});
  kernel.flops = 2 * kernel.batch * kernel.rows * kernel.columns * kernel.depth;
  if (anchor.is<prim::Attention>()) {
    kernel.keys = graph[anchor.inputs[1]].type.shape[rank - 2];
    kernel.flops = 2 * kernel.batch * kernel.rows * kernel.keys * (kernel.columns + kernel.depth);
    most_lanes = 4;
  }
  kernel.lanes = lanes_dividing(kernel.columns, most_lanes);
  const Expr results = kernel.columns / group.columns_per_result;
  const Coordinates at = joined(
      batch,
      Coordinates{Expr::index(index_id::kRow, kernel.rows),
                  with_lanes(index_id::kColumn, results, kernel.lanes / group.columns_per_result)});
  inliner.result_number = [](const Coordinates& own) {
    return own.back().with_index(index_id::kColumn, 0);
  };
  add_stores(kernel, buffers, inliner, inliner.root(at), destinations, at);
  return kernel;
}

}  // namespace pumice
