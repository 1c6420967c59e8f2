// Quantised graphs spell their weights out in arithmetic, which would be folded into floats at
// load.
#include <algorithm>
#include <set>

#include "compiler/passes/coded_weights.h"
#include "ir/decode.h"
#include "ir/encode.h"
#include "ir/weight_formats.h"

namespace pumice::passes {
namespace {

// `(integers - zero) * factors...`, all in one shape. Only the integers are stored in that shape.
struct Affine {
  Value integers;
  int bits;
  int64_t least;
  Values zero;  // at most one
  Values factors;
};

bool is_zero(Value x) {
  const auto* literal = (*x.graph)[x.graph->base_of(x.id)].as<prim::Literal>();
  return literal && as_double(literal->value) == 0;
}

std::optional<Affine> find_affine(Value x) {
  const Node& node = x.node();
  if (!node.is_constant) return std::nullopt;
  if (const auto* view = node.as<prim::View>()) {
    std::optional<Affine> found = view->source.valid == 1 ? find_affine(x.input(0)) : std::nullopt;
    if (!found) return std::nullopt;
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
    const bool keeps_value = is_floating(x.dtype()) ||
                             (!is_floating(x.input(0).dtype()) && x.dtype() >= x.input(0).dtype());
    return keeps_value ? find_affine(x.input(0)) : std::nullopt;
  }
  const bool scales = node.is(MapOp::Mul) && is_floating(x.dtype());
  if (!scales && !node.is(MapOp::Sub)) return std::nullopt;
  std::optional<Affine> found = find_affine(x.input(0));
  if (!found) return std::nullopt;
  if (scales) {
    found->factors.push_back(x.input(1));
  } else if (!found->zero.empty() || !found->factors.empty()) {
    return std::nullopt;
  } else if (!is_zero(x.input(1))) {
    found->zero = {x.input(1)};
  }
  return found;
}

// `x` without the casts that were done after it was spread out.
Value as_spread(Value x) {
  const Value base{x.graph, x.graph->base_of(x.id)};
  const IndexMap map = x.graph->view_of_base(x.id);
  if (!base.node().is(MapOp::Cast) || map.valid != 1 || !is_floating(base.dtype()) ||
      is_half(base.dtype()))
    return x;
  return as_spread(reindex(base.input(0), x.shape(), map.coordinates));
}

// `x` as [leading..., groups], if it is the same all through each group of `size`.
std::optional<Value> for_each_group(Value x, int64_t size) {
  x = as_spread(x);
  const int last = x.rank() - 1;
  const Value base{x.graph, x.graph->base_of(x.id)};
  Shape shape = x.shape();
  shape.back() = ceil_div(shape.back(), size);
  if (const auto* literal = base.node().as<prim::Literal>())
    return full(*x.graph, shape, as_double(literal->value), DType::Float32);
  Coordinates place = axes_of(shape);
  place.back() = place.back() * size + Expr::index(last + 1, size);
  const IndexMap map = x.graph->view_of_base(x.id).after({place});
  const auto varies = [&](const Expr& at) { return at.uses_index(last + 1); };
  if (map.valid != 1 || std::ranges::any_of(map.coordinates, varies)) return std::nullopt;
  return cast(reindex(base, shape, map.coordinates), DType::Float32);
}

// The longest first: a whole row, the sizes that divide it, and those that leave a short last
// group.
std::set<int64_t, std::greater<>> likely_group_sizes(int64_t length) {
  constexpr int64_t kLongest = 4096;
  std::set<int64_t, std::greater<>> sizes{round_up(length, int64_t{kCodesInRun})};
  for (int64_t size = kCodesInRun; size < std::min(length, kLongest + 1); size += kCodesInRun) {
    if (length % size == 0 || (size & (size - 1)) == 0) sizes.insert(size);
  }
  return sizes;
}

std::optional<Value> decode_affine(const Affine& affine, int64_t size, const TensorType& type) {
  Values shared;
  for (const Value each : joined(affine.zero, affine.factors)) {
    const std::optional<Value> own = for_each_group(each, size);
    if (!own) return std::nullopt;
    shared.push_back(*own);
  }
  Shape groups = type.shape;
  groups.back() = ceil_div(groups.back(), size);
  Value step = full(*affine.integers.graph, groups, 1.0, DType::Float32);
  for (size_t i = affine.zero.size(); i < shared.size(); ++i) step = step * shared[i];

  const bool is_centred = affine.zero.empty() && affine.least == -(1 << (affine.bits - 1));
  const WeightFormat format = (is_centred ? centred_format : step_and_base_format)(
      affine.bits, static_cast<int>(size), DType::Float32);
  Value scales = copy(step);
  if (!is_centred) {
    const auto least = static_cast<double>(affine.least);
    const Value base = affine.zero.empty() ? step * least : (least - shared[0]) * step;
    scales = concat({unsqueeze(step, type.rank()), unsqueeze(base, type.rank())}, type.rank());
  }
  return decode({format}, joined(pack_codes(affine.integers, format, affine.least), Values{scales}),
                type);
}

}  // namespace

std::optional<Value> find_dequantized(Value rows) {
  constexpr int64_t kLongestRow = 1 << 24;
  const int64_t length = rows.shape(-1).offset();
  const std::optional<Affine> affine =
      length >= kCodesInRun && length <= kLongestRow ? find_affine(rows) : std::nullopt;
  if (!affine) return std::nullopt;
  for (const int64_t size : likely_group_sizes(length)) {
    if (const std::optional<Value> decoded = decode_affine(*affine, size, rows.type()))
      return decoded;
  }
  return std::nullopt;
}

}  // namespace pumice::passes
