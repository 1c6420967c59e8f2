// Counts and reductions by bin.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// The weight of each of `bins` places, or with none the count. One more place is for what is
// outside.
Value tally(Value places, const Expr& bins, std::optional<Value> weights) {
  Graph& graph = *places.graph;
  const Value terms =
      weights ? widen(flattened(*weights)) : full(graph, places.shape(), 1.0, DType::Int32);
  return slice(scatter(full(graph, {bins + 1}, {}, terms.dtype()), terms, {{std::nullopt}},
                       {places}, ReduceOp::Sum),
               0, 0, bins);
}

// The extremes of a vector, which are moved `margin` apart if they are equal.
std::pair<Value, Value> range_of(Value x, double margin) {
  assert_all(abs(x) < kInfinity, "with no range, its input must be finite");
  const Value least = reduce(ReduceOp::Min, x, {0});
  const Value most = reduce(ReduceOp::Max, x, {0});
  return {where(equals(least, most), least - margin, least),
          where(equals(least, most), most + margin, most)};
}

// Equal bounds stand for those of the data.
Value histc(const Call& call) {
  const Value x = widen(flattened(call.tensor("self")));
  const Expr bins = call.size("bins");
  const DType dtype = floating(call.tensor("self").dtype());
  const auto [low, high] =
      call.real("min") == call.real("max")
          ? range_of(x, 1)
          : std::pair{widen(call.operand("min", dtype)), widen(call.operand("max", dtype))};
  const Value bin =
      minimum(floor((x - low) * size_like(x, bins) / (high - low)), size_like(x, bins - 1));
  const Value place = where((bin >= 0) & (x >= low) & (x <= high), bin, size_like(x, bins));
  return cast(tally(cast(place, DType::Int64), bins, {}), call.tensor("self").dtype());
}

Value edges_for(const Call& call, Value x, const Bound& bins, int axis) {
  if (bins.as<Value>()) return of_rank(*bins.as<Value>(), 1, "bins");
  const auto* count = bins.as<int64_t>();
  if (!count || *count < 1) fail("its bins must be fixed and positive");
  Bound::List range{{0.0}, {1.0}};
  if (const auto* given = call["range"].as<Bound::List>()) {
    range = {given->at(2 * size_t(axis)), given->at(2 * size_t(axis) + 1)};
    const auto* low = range[0].as<double>();
    if (low && range[1].as<double>() && *low == *range[1].as<double>())
      range = {{*low - 0.5}, {*low + 0.5}};
  } else if (x.shape(0) != 0) {
    const auto [low, high] = range_of(x, 0.5);
    range = {{reshape(low, {})}, {reshape(high, {})}};
  }
  return invoke(call.graph, "linspace",
                {range[0], range[1], {checked_add(*count, 1)}, {x.dtype()}})[0];
}

// The counts, and then the edges along each axis. `points` has a column for each.
Values histogram(const Call& call, Value points) {
  if (!points.shape(1).is_constant() || points.shape(1).offset() > kMaxRank)
    fail("it has too many axes");
  Value place = full(call.graph, {points.shape(0)}, {}, DType::Int64);
  Value is_inside = full(call.graph, place.shape(), 1.0, DType::Bool);
  Value volumes = full(call.graph, {}, 1.0, points.dtype());
  Values edges;
  for (int axis = 0; axis < points.shape(1).offset(); ++axis) {
    const Value x = select(points, 1, axis);
    const auto* each = call["bins"].as<Bound::List>();
    const Value own =
        edges.emplace_back(edges_for(call, x, each ? each->at(axis) : call["bins"], axis));
    const Expr bins = own.shape(0) - 1;
    is_inside = is_inside & (x >= select(own, 0, 0)) & (x <= select(own, 0, bins));
    place =
        place * size_like(place, bins) + minimum(search(own, x, true), size_like(place, bins)) - 1;
    volumes = unsqueeze(volumes, axis) * (slice(own, 0, 1, bins) - slice(own, 0, 0, bins));
  }
  const Expr cells = volumes.type().size();
  const Value counts = tally(where(is_inside, place, size_like(place, cells)), cells,
                             optional_tensor(call, "weight"));
  Value result = cast(reshape(counts, volumes.shape()), points.dtype());
  if (call.flag("density")) result = result / sum(result, all_axes(result)) / volumes;
  return joined(Values{result}, edges);
}

Value bincount(const Call& call) {
  const Value x = cast(of_rank(call.tensor("self"), 1, "input"), DType::Int64);
  assert_all(x >= 0, "its input must not be negative");
  const Value most = reshape(reduce(ReduceOp::Max, x, {0}), {});
  const Expr least = call.size("minlength");
  const Expr bins = measure_share(maximum(most + 1, size_like(x, least)),
                                  std::numeric_limits<int32_t>::max() - 1, least);
  std::optional<Value> weights = optional_tensor(call, "weights");
  if (weights && weights->dtype() != DType::Float32) weights = cast(*weights, DType::Float64);
  const Value counts = tally(maximum(x, 0), bins, weights);
  return weights ? counts : cast(counts, DType::Int64);
}

Value segment_reduce(const Call& call) {
  const Value data = widen(call.tensor("data"));
  const int axis = call.axis("axis", data.rank());
  const Value offsets =
      call.given("offsets")
          ? call.operand("offsets", DType::Int64)
          : pad(scan(ReduceOp::Sum, call.operand("lengths", DType::Int64), axis), axis, 1, 0);
  const Expr count = of_rank(offsets, axis + 1, "lengths").shape(axis) - 1;
  const auto per_slice = [&](Value x) {
    return reshape(x, joined(x.shape(), Shape(data.rank() - axis - 1, 1)));
  };
  const Shape leading = part(data.shape(), 0, axis + 1);
  // The first place and the last are for what lies outside all segments.
  const Value places =
      search(offsets, iota(call.graph, leading, axes_of(leading).back(), DType::Int64), true);
  const std::string& name = call.text("reduce");
  const ReduceOp op = name == "max"    ? ReduceOp::Max
                      : name == "min"  ? ReduceOp::Min
                      : name == "prod" ? ReduceOp::Product
                                       : ReduceOp::Sum;
  Shape shape = data.shape();
  shape[axis] = count + 2;
  const Coordinates own = axes_of(data.shape());
  IndirectMap target{{own.begin(), own.end()}};
  target.coordinates[axis].reset();
  const Number initial =
      call.given("initial") ? call.number("initial") : identity_of(op, data.dtype());
  Value result = slice(scatter(full(call.graph, shape, initial, data.dtype()), data, target,
                               {per_slice(places)}, op),
                       axis, 1, count);
  if (name == "mean") {
    const Value lengths =
        per_slice(slice(offsets, axis, 1, count) - slice(offsets, axis, 0, count));
    result = result / cast(call.given("initial") ? maximum(lengths, 1) : lengths, data.dtype());
  }
  return cast(result, call.tensor("data").dtype());
}

}  // namespace

void define_histograms(Table& table) {
  constexpr std::string_view kHistogram = "self bins=100 range=None weight=None density=False";
  table.define("histc", "self bins=100 min=0 max=0", histc);
  table.define("histogram.bin_ct histogram.bins_tensor", kHistogram, [](const Call& call) {
    return histogram(call, unsqueeze(flattened(call.tensor("self")), 1));
  });
  table.define("histogramdd histogramdd.int_bins histogramdd.TensorList_bins", kHistogram,
               [](const Call& call) {
                 const Value x = call.tensor("self");
                 return histogram(
                     call, reshape(x, {product(part(x.shape(), 0, x.rank() - 1)), x.shape(-1)}));
               });
  table.define("bincount", "self weights=None minlength=0", bincount);
  table.define(
      "segment_reduce",
      "data reduce lengths=None indices=None offsets=None axis=0 unsafe=False initial=None",
      segment_reduce);
}

}  // namespace pumice::ops
