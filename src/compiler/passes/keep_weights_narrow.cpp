// Until here, half and low-bit weights are constants like any others, which would be stored as the
// floats that their products take.
#include "compiler/passes/coded_weights.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "ir/decode.h"

namespace pumice::passes {
namespace {

// `x`, whose Decode kernels now compute.
Value staying_coded(Value x) {
  Primitive primitive = x.node().primitive;
  std::vector<NodeId> inputs = x.node().inputs;
  if (auto* how = std::get_if<prim::Decode>(&primitive)) {
    how->stays_coded = true;
  } else {
    inputs[0] = staying_coded(x.input(0)).id;
  }
  return {x.graph, x.graph->add(primitive, x.type(), inputs)};
}

// [G, rows, items] to [G, panels, items, rows of a panel].
Value in_panels(Value plane) {
  constexpr int64_t kRows = prim::Panels::kRows;
  const Expr panels = ceil_div(plane.shape(1), kRows);
  plane = pad(plane, 1, 0, panels * kRows - plane.shape(1));
  return copy(transpose(reshape(plane, {plane.shape(0), panels, kRows, plane.shape(2)}), 2, 3));
}

// `rows` is a Decode, or halves.
Values panels_of(Value rows) {
  const int leading = rows.rank() - 1;
  const auto as_stack = [&](Value plane) {
    return in_panels(reshape(plane, {product(part(rows.shape(), 0, leading - 1)), rows.shape(-2),
                                     product(part(plane.shape(), leading, plane.rank()))}));
  };
  const auto* how = rows.node().as<prim::Decode>();
  if (!how) return {as_stack(rows)};
  Values panels;
  Values scales;
  for (int i = 0; i < std::ssize(rows.node().inputs); ++i) {
    const bool has_codes = i < how->format.code_planes();
    has_codes ? panels.push_back(as_stack(rows.input(i))) : scales.push_back(rows.input(i));
  }
  const auto [step, base] = how->format.packing->lines(how->format, scales);
  const int last = step.rank();
  panels.push_back(as_stack(concat({unsqueeze(step, last), unsqueeze(base, last)}, last)));
  return panels;
}

// The weights as `panels_of` takes them, alike for a table and for the product that it is tied to.
std::optional<Value> rows_for_panels(Value rows) {
  constexpr int64_t kFewestHalves = 1 << 12;
  Graph& graph = *rows.graph;
  const Value base{&graph, graph.base_of(rows.id)};
  const int64_t count = rows.type().size().offset();
  if (base.type().size().offset() < count) return std::nullopt;  // It is a broadcast.
  if (base.node().is<prim::Decode>()) return as_one_decode(rows);
  const IndexMap map = graph.view_of_base(rows.id);
  if (!is_half(rows.dtype()) || count < kFewestHalves || map.valid != 1) return std::nullopt;
  return reindex(base, rows.shape(), map.coordinates);
}

// The numbers of the rows, if a lookup takes whole rows of a table.
std::optional<Value> rows_looked_up(const Site& site) {
  const auto& source = site.node.as<prim::Gather>()->source.coordinates;
  const Shape& shape = site.node.type.shape;
  if (source.size() != 2 || source[0] || shape.empty() || shape.back() != site.inputs[0].shape(1) ||
      source[1] != axes_of(shape).back() || without_repeats(site.inputs[1]).shape(-1) != 1)
    return std::nullopt;
  return select(site.inputs[1], site.node.type.rank() - 1, 0);
}

std::optional<Value> on_panels(const Site& site, Value weights) {
  const std::optional<Value> rows = rows_for_panels(depth_last(site.node, weights));
  if (!rows) return std::nullopt;
  const auto* how = rows->node().as<prim::Decode>();
  prim::Panels panels{prim::Panels::Kind::Product, how ? how->format : WeightFormat(),
                      rows->shape(-2).offset()};
  const TensorType& type = site.node.type;
  if (const auto* lookup = site.node.as<prim::Gather>()) {
    const std::optional<Value> numbers = rows_looked_up(site);
    if (!numbers) return std::nullopt;
    panels.kind = prim::Panels::Kind::Lookup;
    panels.wraps_negative = lookup->source.wraps_negative;
    return add_node(panels, type, joined(Values{*numbers}, panels_of(*rows)));
  }
  const Value x = site.inputs[0];
  const Expr count = product(part(x.shape(), 0, x.rank() - 1));
  const Expr batch = product(part(x.shape(), 0, x.rank() - 2));
  const Expr end = batch == 1 ? 0 : (Expr::index(0, batch) + 1) * x.shape(-2);
  const Value ends = site.node.is<prim::GroupedMatmul>()
                         ? site.inputs[2]
                         : iota(site.graph, {batch}, end, DType::Int64);
  const Values inputs = joined(Values{reshape(x, {count, x.shape(-1)}), ends}, panels_of(*rows));
  return reshape(add_node(panels, {type.dtype, {count, type.shape.back()}}, inputs), type.shape);
}

}  // namespace

Graph keep_weights_narrow(const Graph& graph, const Settings& settings) {
  return rewrite(graph, [&](const Site& site) {
    const std::optional<int> position = weights_position(graph, site.node);
    if (!position) return site.unchanged();
    Values inputs = site.inputs;
    Value& weights = inputs[*position];
    if (const auto coded = find_decoded(weights); coded && !coded->factors) {
      weights = site.on_gpu() ? staying_coded(coded->weights) : coded->weights;
    } else if (const std::optional<Value> halves = find_halves(weights)) {
      // A product that rounds to the other kind of half has that done at load.
      const bool converts = site.on_gpu() && !site.node.is<prim::Gather>() &&
                            settings.rounds(site.node) && halves->dtype() != settings.half_dtype;
      if (!converts) weights = *halves;
    }
    if (!site.on_gpu()) {
      const std::optional<Value> result = on_panels(site, weights);
      return result ? *result : site.unchanged();
    }
    const DType dtype = site.node.type.dtype;
    return cast(add_node(site.node.primitive, {inputs[0].dtype(), site.node.type.shape}, inputs),
                dtype);
  });
}

}  // namespace pumice::passes
