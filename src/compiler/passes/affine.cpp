#include "compiler/passes/affine.h"

#include <algorithm>
#include <cmath>

#include "compiler/passes/premises.h"

namespace pumice::passes {
namespace {

// `x` without the casts that were done after it was spread out, and lose nothing.
Value as_spread(Value x) {
  const Value base{x.graph, x.graph->base_of(x.id)};
  const IndexMap map = x.graph->view_of_base(x.id);
  if (!base.node().is(MapOp::Cast) || map.valid != 1 || base.dtype() != DType::Float32 ||
      base.input(0).dtype() == DType::Float64)
    return x;
  return as_spread(reindex(base.input(0), x.shape(), map.coordinates));
}

std::optional<double> literal_in(Value x) {
  const auto* literal = (*x.graph)[x.graph->base_of(x.id)].as<prim::Literal>();
  if (!literal || x.graph->view_of_base(x.id).valid != 1) return std::nullopt;
  return as_double(literal->value);
}

// The one value of `x` as a tensor of rank 0, if it has only one.
std::optional<Value> only_value(Value x) {
  if (const std::optional<double> number = literal_in(x))
    return full(*x.graph, {}, *number, x.dtype());
  const Value base{x.graph, x.graph->base_of(x.id)};
  return base.type().size() == 1 ? std::optional(reshape(base, {})) : std::nullopt;
}

// A padding of 0 is one of the zero point, if that is known at load and the same everywhere.
std::optional<Affine> padded(Affine affine, const Shape& shape, prim::View view) {
  if (as_double(view.fill) != 0) return std::nullopt;
  for (Values* all : {&affine.zero, &affine.factors}) {
    for (Value& each : *all) {
      const std::optional<Value> one = only_value(each);
      if (!one || (all == &affine.zero && !one->node().is_constant)) return std::nullopt;
      if (all == &affine.zero) view.fill = number_of(*one->graph, one->id, one->graph->premises);
      each = broadcast_to(*one, shape);
    }
  }
  const double fill = as_double(view.fill);
  const DType dtype = affine.integers.dtype();
  if (!(fill >= as_double(lowest(dtype)) && fill <= as_double(highest(dtype))) ||
      fill != std::trunc(fill))
    return std::nullopt;
  affine.integers = pumice::view(affine.integers, shape, view);
  return affine;
}

// A lowering needs few steps, and a long chain of other work is not followed.
std::optional<Affine> find_affine_within(Value x, int steps) {
  const Node& node = x.node();
  const int side = main_input(*x.graph, node);
  const auto before = [&] {
    return steps > 0 ? find_affine_within(x.input(side), steps - 1) : std::nullopt;
  };
  if (const auto* view = node.as<prim::View>()) {
    std::optional<Affine> found = before();
    if (!found) return std::nullopt;
    if (view->source.valid != 1) return padded(*found, x.shape(), *view);
    const auto move = [&](Value& own) { own = pumice::view(own, x.shape(), *view); };
    move(found->integers);
    std::ranges::for_each(found->zero, move);
    std::ranges::for_each(found->factors, move);
    return found;
  }
  if (const auto* how = node.as<prim::Encode>(); how && how->kind == prim::Encode::Kind::Bounded)
    return Affine{x.input(0), how->format.code_bits, how->start};
  if (x.dtype() == DType::Int8 || x.dtype() == DType::UInt8)
    return Affine{x, 8, std::get<int64_t>(lowest(x.dtype()))};
  if (node.is(MapOp::Cast)) {
    const DType from = x.input(0).dtype();
    return is_floating(x.dtype()) || (!is_floating(from) && x.dtype() >= from) ? before()
                                                                               : std::nullopt;
  }
  const bool scales = node.is(MapOp::Mul) && is_floating(x.dtype());
  const bool shifts = node.is(MapOp::Sub) && x.dtype() >= DType::Int32;  // A narrower one may wrap.
  std::optional<Affine> found = scales || shifts ? before() : std::nullopt;
  if (!found) return std::nullopt;
  if (scales) {
    found->factors.push_back(x.input(1 - side));
  } else if (!found->zero.empty() || !found->factors.empty()) {
    return std::nullopt;
  } else if (literal_in(x.input(1)) != 0) {
    found->zero = {x.input(1)};
  }
  return found;
}

}  // namespace

std::optional<Affine> find_affine(Value x) {
  constexpr int kMostSteps = 48;
  return find_affine_within(x, kMostSteps);
}

int main_input(const Graph& graph, const Node& node) {
  const auto stored = [&](int side) {
    const Node& base = graph[graph.base_of(node.inputs[side])];
    return base.is<prim::Literal>() ? 0 : base.type.size().hint();
  };
  return node.is(MapOp::Mul) && stored(1) > stored(0) ? 1 : 0;
}

bool has_whole_values(Value x) {
  x = as_spread(x);
  const std::optional<double> number = literal_in(x);
  return number ? *number == std::trunc(*number) : !is_floating(x.dtype());
}

std::optional<Value> for_each_group(Value x, int64_t size, DType dtype) {
  x = as_spread(x);
  const int last = x.rank() - 1;
  Shape shape = x.shape();
  shape.back() = ceil_div(shape.back(), size);
  if (const std::optional<double> number = literal_in(x))
    return full(*x.graph, shape, *number, dtype);
  Coordinates place = axes_of(shape);
  place.back() = place.back() * size + Expr::index(last + 1, size);
  const IndexMap map = x.graph->view_of_base(x.id).after({place});
  const auto varies = [&](const Expr& at) { return at.uses_index(last + 1); };
  if (map.valid != 1 || std::ranges::any_of(map.coordinates, varies)) return std::nullopt;
  return reindex(cast({x.graph, x.graph->base_of(x.id)}, dtype), shape, map.coordinates);
}

}  // namespace pumice::passes
