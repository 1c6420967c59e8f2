#include "kernels/building/inliner.h"

#include <algorithm>

#include "ir/decode.h"

namespace pumice {

using Kind = Scalar::Kind;

Inliner::Inliner(const Graph& graph, const Group& group, const std::vector<Buffer>& buffers,
                 BufferLookup lookup, Kernel& kernel)
    : graph_(graph), group_(group), buffers_(buffers), lookup_(std::move(lookup)), kernel_(kernel) {
  if (group.anchor != kNoNode) origin_ = graph[group.anchor].origin;
  if (graph[group.root].computes()) origin_.include(graph[group.root].origin);
  kernel_.ops = origin_.ops;
}

ScalarId Inliner::add(Scalar scalar) {
  const uint64_t own = scalar.index.indices() | scalar.guard.indices();
  if (scalar.kind == Kind::Load || scalar.kind == Kind::Index) scalar.inputs = checked_in(own);
  scalar.indices |= own;
  for (const ScalarId used : joined(scalar.inputs, checked_in(own))) {
    scalar.indices |= kernel_.scalars[used].indices;
  }
  if (scalar.kind == Kind::Reduce) {
    scalar.indices &= ~(uint64_t{1} << index_id::kColumn);
    if (kernel_.lanes_in_columns) scalar.indices &= ~(uint64_t{1} << index_id::kLane);
  }
  kernel_.scalars.push_back(std::move(scalar));
  return static_cast<ScalarId>(kernel_.scalars.size()) - 1;
}

std::vector<ScalarId> Inliner::checked_in(uint64_t indices) const {
  std::vector<ScalarId> used;
  for (const auto& [variable, scalar] : checked_) {
    if ((indices >> variable & 1) != 0) used.push_back(scalar);
  }
  return used;
}

ScalarId Inliner::literal(Number number, DType dtype) {
  return add({.kind = Kind::Literal, .dtype = dtype, .literal = convert(number, dtype)});
}

ScalarId Inliner::select(const Expr& condition, ScalarId value, ScalarId otherwise) {
  const Scalar& chosen = kernel_.scalars[value];
  const Scalar& other = kernel_.scalars[otherwise];
  // A load is zero already wherever any guard that it was given fails.
  const bool is_implied =
      chosen.kind == Kind::Load && other.kind == Kind::Literal && as_double(other.literal) == 0;
  if (condition == 1 || is_implied) return value;
  return add({.kind = Kind::Select,
              .dtype = chosen.dtype,
              .inputs = {value, otherwise},
              .guard = condition});
}

ScalarId Inliner::load(BufferId buffer, const Coordinates& coordinates, const Expr& guard) {
  const Buffer& source = buffers_[buffer];
  return add({.kind = Kind::Load,
              .dtype = graph_[source.node].type.dtype,
              .buffer = buffer,
              .index = source.type.offset(coordinates),
              .guard = guard});
}

ScalarId Inliner::integer(const Expr& value, DType dtype) {
  return add({.kind = Kind::Index, .dtype = dtype, .index = value});
}

ScalarId Inliner::root(const Coordinates& coordinates) {
  return compute(group_.root, coordinates, 1);
}

Store Inliner::scatter_from_root(NodeId scatter, BufferId target, const Coordinates& coordinates) {
  const Node& node = graph_[scatter];
  origin_.include(node.origin);
  kernel_.ops = origin_.ops;
  const size_t earlier = kernel_.scalars.size();
  const auto [update, guard] = group_.scatters.at(scatter).after({coordinates});
  const Expr offset = buffers_[target].type.offset(
      resolve(node.as<prim::Scatter>()->target, node, node.type.shape, update, guard));
  const ScalarId stored = value(node.inputs[1], update, guard);
  // A load with no guard need not be waited for until it is used.
  for (Scalar& load : std::span(kernel_.scalars).subspan(earlier)) {
    if (load.kind == Kind::Load && load.guard == guard &&
        within(load.index, buffers_[load.buffer].type.size()) == 1)
      load.guard = 1;
  }
  return {.buffer = target,
          .offset = offset,
          .value = stored,
          .checked = checked_in(offset.indices()),
          .guard = guard};
}

ScalarId Inliner::value(NodeId id, const Coordinates& coordinates, const Expr& guard) {
  if (guard == 0) return literal({}, graph_[id].type.dtype);
  size_t hash = hash_combine(id, guard.hash());
  for (const Expr& at : coordinates) hash = hash_combine(hash, at.hash());
  for (auto [visit, end] = visits_.equal_range(hash); visit != end; ++visit) {
    const Visit& earlier = visit->second;
    if (earlier.id == id && earlier.coordinates == coordinates && earlier.guard == guard &&
        earlier.multiplied == multiplied)
      return earlier.scalar;
  }
  const bool is_own =
      group_.byproducts.contains(id) || (id == group_.root && !group_.scatters.empty());
  std::optional<BufferId> buffer = is_own ? std::nullopt : lookup_(id);
  // A buffer that was updated in place is another node's, and its copy is stale.
  if (buffer && id == multiplied && buffers_[*buffer].node == id)
    buffer = buffers_[*buffer].half_copy.value_or(*buffer);
  const ScalarId scalar =
      buffer ? load(*buffer, coordinates, guard) : compute(id, coordinates, guard);
  visits_.emplace(hash, Visit{id, coordinates, guard, multiplied, scalar});
  return scalar;
}

ScalarId Inliner::value_or_zero(NodeId id, const Coordinates& coordinates, const Expr& guard) {
  const ScalarId inner = value(id, coordinates, guard);
  return select(guard, inner, literal({}, graph_[id].type.dtype));
}

Coordinates Inliner::resolve(const IndirectMap& map, const Node& node, const Shape& shape,
                             const Coordinates& coordinates, const Expr& guard) {
  auto index = node.inputs.end() - std::ranges::count_if(map.coordinates, std::logical_not());
  Coordinates position;
  for (const std::optional<Expr>& direct : map.coordinates) {
    if (direct) {
      position.push_back(direct->at(coordinates));
      continue;
    }
    const Expr& extent = shape[position.size()];
    const ScalarId raw = value(*index++, coordinates, guard);
    const int variable = index_id::kFirstLoaded + static_cast<int>(checked_.size());
    checked_[variable] = add({.kind = Kind::Checked,
                              .dtype = DType::Int32,
                              .inputs = {raw},
                              .index = extent,
                              .guard = guard,
                              .variable = variable,
                              .wraps_negative = map.wraps_negative,
                              .ops = node.origin.ops});
    // With an extent of 1 the index would simplify away, and its check with it.
    position.push_back(Expr::index(variable, max(extent, 2)));
  }
  return position;
}

ScalarId Inliner::concat(const Node& node, const Coordinates& coordinates, const Expr& guard) {
  const int axis = node.as<prim::Concat>()->axis;
  std::optional<ScalarId> result;
  Expr start = 0;
  for (const NodeId input : node.inputs) {
    Coordinates inside = coordinates;
    inside[axis] = inside[axis] - start;
    const Expr& length = graph_[input].type.shape[axis];
    start = start + length;
    const Expr here = within(inside[axis], length);
    if (here == 0) continue;
    const ScalarId piece = value(input, inside, guard * here);
    result = result ? select(here, piece, *result) : piece;
  }
  return result ? *result : literal({}, node.type.dtype);
}

ScalarId Inliner::elementwise(const Graph& graph, const Node& node, const Coordinates& coordinates,
                              const Expr& guard, const Reader& read) {
  const DType dtype = node.type.dtype;
  if (const auto* number = node.as<prim::Literal>()) return literal(number->value, dtype);
  if (const auto* iota = node.as<prim::Iota>()) return integer(iota->value.at(coordinates), dtype);
  if (const auto* view = node.as<prim::View>()) {
    const Expr valid = view->source.valid.at(coordinates);
    if (valid == 0) return literal(view->fill, dtype);
    const ScalarId inner =
        read(node.inputs[0], at(view->source.coordinates, coordinates), guard * valid);
    return valid == 1 ? inner : select(valid, inner, literal(view->fill, dtype));
  }
  if (const auto* map = node.as<prim::Map>()) {
    std::vector<ScalarId> inputs;
    for (const NodeId input : node.inputs) inputs.push_back(read(input, coordinates, guard));
    const DType source = graph[node.inputs[0]].type.dtype;
    const bool keeps_value = source == dtype || (is_half(source) && dtype == DType::Float32) ||
                             (!rounds_to_half && source == DType::Float32 && is_half(dtype));
    if (map->op == MapOp::Cast && keeps_value) {
      return inputs[0];  // Half values are computed as float32 already.
    }
    return add({.kind = Kind::Map, .dtype = dtype, .inputs = inputs, .op = map->op});
  }
  fail("no kernel computes a {}", name_of(node.primitive));
}

// Inlines its definition, and notes which scalars the parts of that have become.
ScalarId Inliner::decode(const Node& node, const Coordinates& coordinates, const Expr& guard) {
  const WeightFormat& format = node.as<prim::Decode>()->format;
  const Decoding decoding = define_decoding(format, node.type.shape);
  std::map<NodeId, ScalarId> scalars;
  const Reader read = [&](NodeId id, const Coordinates& at, const Expr& valid) {
    const Node& plain = decoding.graph[id];
    const auto* input = plain.as<prim::Input>();
    return scalars[id] = input ? value(node.inputs[input->position], at, valid)
                               : elementwise(decoding.graph, plain, at, valid, read);
  };
  const ScalarId weight = read(decoding.weight, coordinates, guard);
  // Lanes beyond the end of a short row may have a shift beyond the word, which no shortcut takes.
  const Expr shift = decoding.shift.at(coordinates);
  if (shift.min() >= 0 && shift.max() + decoding.field_bits <= kWordBits) {
    kernel_.decoded_weights.push_back({weight, scalars.at(decoding.code), scalars.at(decoding.step),
                                       scalars.at(decoding.base), scalars.at(decoding.word), shift,
                                       decoding.field_bits, format.largest_code()});
  }
  return weight;
}

ScalarId Inliner::compute(NodeId id, const Coordinates& coordinates, const Expr& guard) {
  const Node& node = graph_[id];
  const DType dtype = node.type.dtype;
  if (node.computes()) {
    origin_.include(node.origin);
    kernel_.ops = origin_.ops;
  }
  if (id == group_.anchor) {
    const uint64_t position = uint64_t{0xf} << index_id::kBatch;
    return add({.kind = Kind::Accumulator,
                .dtype = dtype,
                .index = result_number(coordinates),
                .indices = position});
  }
  if (const auto* reduce = node.as<prim::Reduce>()) {
    const ScalarId body = value(
        node.inputs[0], reduced_coordinates(graph_, node, coordinates, column, group_.columns));
    return add({.kind = Kind::Reduce, .dtype = dtype, .inputs = {body}, .reduction = reduce->op});
  }
  if (const auto* gather = node.as<prim::Gather>()) {
    const Shape& shape = graph_[node.inputs[0]].type.shape;
    if (product(shape) == 0) fail<DoesNotFit>("it indexes an empty tensor");
    return value(node.inputs[0], resolve(gather->source, node, shape, coordinates, guard), guard);
  }
  if (node.is<prim::Concat>()) return concat(node, coordinates, guard);
  if (node.is<prim::Decode>()) return decode(node, coordinates, guard);
  return elementwise(graph_, node, coordinates, guard, std::bind_front(&Inliner::value, this));
}

}  // namespace pumice
