// Each random number is a function of the call's key, of its tensor and of its place there. So it
// is the same on any back end, and however often a kernel computes it.
#include "ops/random.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// The `count` bits above the lowest `skipped`, as a number.
Value bit_field(Value bits, int skipped, int count) {
  const auto number = [&](int64_t value) { return full(*bits.graph, {}, value, DType::Int64); };
  const Value field =
      map(MapOp::ShiftRight, bits, number(skipped)) & number(~uint64_t{0} >> (64 - count));
  return count < 32 ? cast(field, DType::Int32) : field;
}

int digits_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::Float16 ? 11 : 8;
  return dtype == DType::Float64 ? 53 : 24;
}

// Neither 0 nor 1, and finer near 0, where logarithms need that.
Value open_uniform(Value bits, int skipped, DType dtype) {
  const Value value = (cast(bit_field(bits, skipped, 31), dtype) + 0.5) * 0x1p-31;
  return minimum(value, 1 - std::ldexp(1.0, -digits_of(dtype)));
}

// The rest take and give float32 or float64.
Value open_uniform(Graph& graph, const Shape& shape, DType dtype) {
  return open_uniform(random_bits(graph, shape), 0, dtype);
}

// Box and Muller's method.
Value normal(Graph& graph, const Shape& shape, DType dtype) {
  const Value bits = random_bits(graph, shape);
  return sqrt(-2 * log(open_uniform(bits, 0, dtype))) *
         cos(2 * std::numbers::pi * open_uniform(bits, 32, dtype));
}

Value exponential(Graph& graph, const Shape& shape, DType dtype) {
  return -log1p(-open_uniform(graph, shape, dtype));
}

// Marsaglia and Tsang (2000). A try fails with a chance below 1 in 20. At a small order, only
// the logarithm is within a float's range.
Value log_of_gamma(Value order) {
  constexpr int kTries = 7;
  Graph& graph = *order.graph;
  const Value d = where(order < 1, order + 1, order) - 1.0 / 3;
  Value result = d;
  for (int i = 0; i < kTries; ++i) {
    const Value x = normal(graph, d.shape(), d.dtype());
    const Value v = power(1 + x * rsqrt(9 * d), 3);
    const Value u = open_uniform(graph, d.shape(), d.dtype());
    result = where((v > 0) & (log(u) < 0.5 * x * x + d * (1 - v + log(v))), d * v, result);
  }
  return log(result) + where(order < 1, log(open_uniform(graph, d.shape(), d.dtype())) / order, 0);
}

// By inversion, or for a high rate by the Cornish-Fisher expansion of that.
Value poisson_counts(Value rate) {
  constexpr int kHighRate = 48;
  constexpr int kCounts = 96;
  Graph& graph = *rate.graph;
  assert_all(rate >= 0, "its rate must not be negative");
  const int last = rate.rank();
  const Value k = count_up(graph, kCounts, rate.dtype());
  const Value own = unsqueeze(rate, last);
  const Value below = scan(ReduceOp::Sum, exp(x_log_y(k, own) - own - lgamma(k + 1)), last);
  const Value drawn =
      open_uniform(graph, own.shape(), rate.dtype()) * slice(below, last, kCounts - 1, 1);
  const Value counted = squeeze(sum(cast(below < drawn, rate.dtype()), {last}), {last});
  const Value z = normal(graph, rate.shape(), rate.dtype());
  const Value root = sqrt(rate);
  const Value estimate = rate + root * z + (z * z + 2) / 6 - (z * z + 2) * z / (72 * root);
  return where(rate < kHighRate, counted, maximum(floor(estimate), 0));
}

Value bernoulli(Value p, const Shape& shape) {
  assert_all((p >= 0) & (p <= 1), "its probabilities must be from 0 to 1");
  return uniform(*p.graph, shape, widen(p).dtype()) < widen(p);
}

Value multinomial(const Call& call) {
  const Value p = widen(call.tensor("self"));
  const int last = p.rank() - 1;
  const Expr count = call.size("num_samples");
  assert_all((p >= 0) & (p < kInfinity) & (reduce(ReduceOp::Max, p, {last}) > 0),
             "its probabilities must be finite, not negative, and not all zero");
  if (count == 1 || !call.flag("replacement")) {
    // Each class waits for a time that its probability shortens, and the first to come are taken.
    const Value speeds = p / exponential(call.graph, p.shape(), p.dtype());
    return invoke(call.graph, "topk", {{speeds}, call["num_samples"]})[1];
  }
  // Sums are rounded in no fixed order, which must not leave a step at a probability of zero.
  const Value steps = scan(ReduceOp::Max, where(p > 0, scan(ReduceOp::Sum, p, last), 0), last);
  const Value total = reduce(ReduceOp::Max, steps, {last});
  Shape shape = p.shape();
  shape[last] = count;
  return search(steps, open_uniform(call.graph, shape, p.dtype()) * total, false);
}

// Those of `size` or `self`, and `dtype` or that of `self`.
TensorType type_to_draw(const Call& call, DType if_none) {
  if (!call.given("self")) return {call.dtype("dtype", if_none), call.sizes("size")};
  return {call.dtype("dtype", call.tensor("self").dtype()), call.tensor("self").shape()};
}

Value random_integers(const Call& call) {
  const auto [dtype, shape, order] = type_to_draw(call, DType::Int64);
  const Value low = call.given("low") ? call.operand("low", DType::Int64)
                                      : full(call.graph, {}, {}, DType::Int64);
  const Value bits = bit_field(random_bits(call.graph, shape), 0, 63);
  if (!call.given("high") && dtype == DType::Int64 && !call.given("low")) return bits;
  const int64_t most =
      is_floating(dtype) ? int64_t{1} << digits_of(dtype) : std::get<int64_t>(highest(dtype));
  const Value high = call.given("high") ? call.operand("high", DType::Int64) - 1
                                        : full(call.graph, {}, most, DType::Int64);
  assert_all(low <= high, "its range must not be empty");
  const Value count = high - low + 1;  // which wraps if that is 2^63 or more
  const Value wide = random_bits(call.graph, shape);
  return cast(where(count > 0, low + map(MapOp::Rem, bits, count),
                    where((wide >= low) & (wide <= high), wide, low + bits)),
              dtype);
}

using Distribution = std::function<Value(const Call&, const Shape&, DType)>;

// `draw` works in at least float32.
void define_distribution(Table& table, std::string_view overloads, std::string_view schema,
                         const Distribution& draw) {
  table.define(
      overloads,
      fmt::format(
          "{} generator=None dtype=None layout=None device=None pin_memory=None memory_format=None",
          schema),
      [=](const Call& call) {
        const auto [dtype, shape, order] = type_to_draw(call, DType::Float32);
        return cast(draw(call, shape, promote(dtype, DType::Float32)), dtype);
      });
}

Value uniform_between(const Call& call, const Shape& shape, DType wide) {
  const DType dtype = type_to_draw(call, DType::Float32).dtype;
  const Value unit = widen(uniform(call.graph, shape, dtype));
  if (!call.given("from")) return unit;
  const Value from = call.operand("from", wide);
  const Value value = cast(from + unit * (call.operand("to", wide) - from), dtype);
  return where(equals(value, call.operand("to", dtype)), cast(from, dtype), value);
}

Value normal_of(const Call& call, const Shape& shape, DType dtype) {
  const Value x = normal(call.graph, shape, dtype);
  if (!call.given("std")) return x;
  assert_all(call.operand("std", dtype) >= 0, "its std must not be negative");
  return call.operand("mean", dtype) + call.operand("std", dtype) * x;
}

Value drop(const Call& call, bool by_channel, bool keeps_moments) {
  const Value x = call.tensor("self");
  const double p = call.real("p");
  if (!call.flag("train") || p == 0) return x;
  if (!by_channel && !keeps_moments) return dropout(x, p)[0];
  Shape shape = x.shape();
  if (by_channel && shape.size() > 2) std::fill(shape.begin() + 2, shape.end(), 1);
  const Value wide = widen(x);
  if (p == 1) return x * 0;
  const Value kept = cast(uniform(call.graph, shape, DType::Float32) >= p, wide.dtype());
  if (!keeps_moments) return cast(wide * (kept / (1 - p)), x.dtype());
  constexpr double kSaturation = 1.7580993408473766;  // of SELU
  const double scale = 1 / std::sqrt((kSaturation * kSaturation * p + 1) * (1 - p));
  return cast((wide * kept + (kept - (1 - p)) * kSaturation) * scale, x.dtype());
}

}  // namespace

Value random_bits(Graph& graph, const Shape& shape) {
  if (graph.random_key == kNoNode) {
    int inputs = 0;
    for (NodeId id = 0; id < graph.size(); ++id) inputs += graph[id].is<prim::Input>() ? 1 : 0;
    graph.random_key = graph.add(prim::Input{inputs}, {DType::Int64}, {});
    graph[graph.random_key].origin = {};
  }
  // At the tensor's own shape, so that the sum is fused like the rest.
  const Value key = broadcast_to({&graph, graph.random_key}, shape) +
                    full(graph, {}, graph.draws++, DType::Int64);
  return map(MapOp::Philox, key, iota(graph, shape, flatten(axes_of(shape), shape), DType::Int64));
}

Value uniform(Graph& graph, const Shape& shape, DType dtype) {
  const int digits = digits_of(dtype);
  const Value whole = bit_field(random_bits(graph, shape), 0, digits);
  return cast(cast(whole, promote(dtype, DType::Float32)) * std::ldexp(1.0, -digits), dtype);
}

Values dropout(Value x, double p) {
  const Value kept = uniform(*x.graph, x.shape(), DType::Float32) >= p;
  const Value wide = widen(x);
  return {cast(wide * (cast(kept, wide.dtype()) * (p < 1 ? 1 / (1 - p) : 0)), x.dtype()), kept};
}

void define_random(Table& table) {
  using C = const Call&;
  using S = const Shape&;
  const auto define = std::bind_front(define_distribution, std::ref(table));
  define("rand rand.generator", "size", uniform_between);
  define("rand_like rand_like.generator", "self", uniform_between);
  define("uniform", "self from=0 to=1", uniform_between);
  define("randn randn.generator", "size", normal_of);
  define("randn_like randn_like.generator", "self", normal_of);
  define("normal_ normal_functional", "self mean=0 std=1", normal_of);
  define("normal.float_float", "mean std size", normal_of);
  table.define("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor",
               "mean std=1 generator=None", [](C call) {
                 const DType dtype = call.result_type({"mean", "std"});
                 const Shape shape =
                     broadcast_shapes(call.graph, call.operand("mean", dtype).shape(),
                                      call.operand("std", dtype).shape());
                 return cast(normal_of(call, shape, promote(dtype, DType::Float32)), dtype);
               });
  define("log_normal", "self mean=1 std=2",
         [](C call, S shape, DType dtype) { return exp(normal_of(call, shape, dtype)); });
  define("exponential", "self lambd=1", [](C call, S shape, DType dtype) {
    // Half precision must not round it to 0, of which a logarithm often follows.
    const double least = call.tensor("self").dtype() == DType::Float16 ? 0x1p-24 : 0;
    return maximum(exponential(call.graph, shape, dtype) / call.operand("lambd", dtype), least);
  });
  define("cauchy", "self median=0 sigma=1", [](C call, S shape, DType dtype) {
    const Value angle = std::numbers::pi * open_uniform(call.graph, shape, dtype);
    return call.operand("median", dtype) + call.operand("sigma", dtype) * cos(angle) / sin(angle);
  });
  define("geometric", "self p", [](C call, S shape, DType dtype) {
    return -floor(exponential(call.graph, shape, dtype) / log1p(-call.operand("p", dtype)));
  });
  define("bernoulli", "self",
         [](C call, S shape, DType) { return bernoulli(call.tensor("self"), shape); });
  define("bernoulli.p bernoulli.Tensor bernoulli_.float", "self p=0.5",
         [](C call, S shape, DType dtype) { return bernoulli(call.operand("p", dtype), shape); });
  define("poisson", "self",
         [](C call, S, DType dtype) { return poisson_counts(call.operand("self", dtype)); });
  define("_standard_gamma", "self", [](C call, S, DType dtype) {
    return maximum(exp(log_of_gamma(call.operand("self", dtype))),
                   std::numeric_limits<float>::min());
  });
  define("_sample_dirichlet", "self", [](C call, S, DType dtype) {
    const Value logs = log_of_gamma(call.operand("self", dtype));
    const Value shares = exp(logs - reduce(ReduceOp::Max, logs, {logs.rank() - 1}));
    return clamp(shares / sum(shares, {shares.rank() - 1}), std::numeric_limits<float>::min(),
                 1 - std::ldexp(1.0, -digits_of(dtype)));
  });

  const auto integers = [&](std::string_view overloads, std::string_view schema) {
    table.define(overloads,
                 fmt::format("{} generator=None dtype=None layout=None device=None pin_memory=None "
                             "memory_format=None",
                             schema),
                 random_integers);
  };
  integers("randint randint.generator", "high size");
  integers("randint.low randint.low_generator", "low high size");
  integers("randint_like randint_like.Tensor random.to", "self high");
  integers("randint_like.low_dtype random.from", "self low high");
  integers("random", "self");
  table.define("randperm randperm.generator",
               "n generator=None dtype=None layout=None device=None pin_memory=None", [](C call) {
                 return cast(argsort(random_bits(call.graph, {call.size("n")}), 0, false),
                             call.dtype("dtype", DType::Int64));
               });
  table.define("multinomial", "self num_samples replacement=False generator=None", multinomial);

  for (const bool by_channel : {false, true}) {
    for (const bool keeps_moments : {false, true}) {
      table.define(
          fmt::format("{}{}dropout", by_channel ? "feature_" : "", keeps_moments ? "alpha_" : ""),
          "self p train", [=](C call) { return drop(call, by_channel, keeps_moments); },
          Aliasing::Always);
    }
  }
  table.define("native_dropout", "self p train", [](C call) {
    const Value x = call.tensor("self");
    if ((call.flag("train") || !call.given("train")) && call.real("p") > 0)
      return dropout(x, call.real("p"));
    return Values{x, full(call.graph, x.shape(), 1.0, DType::Bool)};
  });
}

}  // namespace pumice::ops
