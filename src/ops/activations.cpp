#include <numbers>

#include "ops/functions.h"
#include "ops/random.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// Computes in at least float32 and rounds once, as PyTorch does.
void define_activation(Table& table, std::string_view overloads, std::string_view schema,
                       const std::function<Value(Value, const Call&)>& function) {
  table.define(overloads, schema, [=](const Call& call) {
    const Value x = call.tensor("self");
    return cast(function(widen(x), call), floating(x.dtype()));
  });
}

Value gelu(Value x, const Call& call) {
  constexpr double kCubicWeight = 0.044715;
  constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (call.text("approximate") == "tanh") {
    return 0.5 * x * (1 + tanh(kRootTwoOverPi * (x + kCubicWeight * (x * x * x))));
  }
  return 0.5 * x * (1 + map(MapOp::Erf, x * (1 / std::numbers::sqrt2)));
}

Value hard_sigmoid(Value x) { return clamp(x + 3, 0, 6) / 6; }

void define_softmax(Table& table, std::string_view overloads, std::string_view schema,
                    Value (*function)(Value, int)) {
  table.define(overloads, schema, [=](const Call& call) {
    const DType dtype = call.dtype("dtype", call.tensor("self").dtype());
    const Value x = call.operand("self", dtype);
    const Value rows = widen(x.rank() == 0 ? unsqueeze(x, 0) : x);
    const Value result = reshape(function(rows, call.axis("dim", x.rank())), x.shape());
    return cast(result, call.flag("half_to_float") ? DType::Float32 : dtype);
  });
}

// A row that is wholly masked gives zeros.
Value safe_softmax(Value x, int axis) {
  return where(equals(reduce(ReduceOp::Max, x, {axis}), -kInfinity), 0, softmax(x, axis));
}

Value elu(Value x, double alpha, double scale, double input_scale) {
  return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
}

Value randomized_relu(Value x, const Call& call) {
  const double lower = call.real("lower");
  const double upper = call.real("upper");
  if (!call.flag("training")) return where(x > 0, x, x * ((lower + upper) / 2));
  refuse_training(call.given("noise"));  // It would have to write its slopes there.
  return where(x > 0, x, x * (lower + (upper - lower) * uniform(call.graph, x.shape(), x.dtype())));
}

Value gated_linear_unit(Value x, const Call& call) {
  const int axis = call.axis("dim", x.rank());
  const Expr half = x.shape(axis) / 2;
  return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
}

}  // namespace

Value softmax(Value x, int axis) {
  const Value weights = exp(x - reduce(ReduceOp::Max, x, {axis}));
  return weights / sum(weights, {axis});
}

Value log_softmax(Value x, int axis) {
  const Value shifted = x - reduce(ReduceOp::Max, x, {axis});
  return shifted - log(sum(exp(shifted), {axis}));
}

void refuse_training(bool training) {
  if (training) fail("the model was exported in training mode. Call model.eval() before exporting");
}

void define_activations(Table& table) {
  using C = const Call&;
  table.define("relu", "self", [](C call) { return maximum(call.tensor("self"), 0); });
  table.define("relu6", "self", [](C call) { return clamp(call.tensor("self"), 0, 6); });
  table.define("hardtanh", "self min_val=-1 max_val=1", [](C call) {
    const Value x = call.tensor("self");
    return clamp(x, call.operand("min_val", x.dtype()), call.operand("max_val", x.dtype()));
  });
  define_activation(table, "sigmoid special_expit", "self", [](Value x, C) { return sigmoid(x); });
  define_activation(table, "silu", "self", [](Value x, C) { return x / (1 + exp(-x)); });
  define_activation(table, "gelu", "self approximate='none'", gelu);
  define_activation(table, "hardsigmoid", "self", [](Value x, C) { return hard_sigmoid(x); });
  define_activation(table, "hardswish", "self", [](Value x, C) { return x * hard_sigmoid(x); });
  define_activation(table, "leaky_relu", "self negative_slope=0.01", [](Value x, C call) {
    return where(x > 0, x, x * call.real("negative_slope"));
  });
  define_activation(table, "prelu", "self weight", [](Value x, C call) {
    const Value slope = call.operand("weight", x.dtype());
    return where(x > 0, x, x * (x.rank() > 1 ? along(slope, 1, x.rank()) : reshape(slope, {})));
  });
  define_activation(table, "_prelu_kernel", "self weight", [](Value x, C call) {
    return where(x > 0, x, x * call.operand("weight", x.dtype()));
  });
  const std::string slopes = "lower=0.125 upper=0.3333333333333333 training=False generator=None";
  define_activation(table, "rrelu", "self " + slopes, randomized_relu);
  define_activation(table, "rrelu_with_noise rrelu_with_noise_functional", "self noise " + slopes,
                    randomized_relu);
  define_activation(table, "elu", "self alpha=1 scale=1 input_scale=1", [](Value x, C call) {
    return elu(x, call.real("alpha"), call.real("scale"), call.real("input_scale"));
  });
  define_activation(table, "celu", "self alpha=1", [](Value x, C call) {
    return elu(x, call.real("alpha"), 1, 1 / call.real("alpha"));
  });
  define_activation(table, "selu", "self",
                    [](Value x, C) { return elu(x, 1.6732632423543772, 1.0507009873554805, 1); });
  define_activation(table, "softplus", "self beta=1 threshold=20", [](Value x, C call) {
    const Value scaled = x * call.real("beta");
    return where(scaled > call.real("threshold"), x, log1p(exp(scaled)) / call.real("beta"));
  });
  define_activation(table, "mish", "self", [](Value x, C) { return x * tanh(log1p(exp(x))); });
  define_activation(table, "log_sigmoid log_sigmoid_forward", "self",
                    [](Value x, C) { return log_sigmoid(x); });
  define_activation(table, "glu", "self dim=-1", gated_linear_unit);
  define_activation(table, "hardshrink", "self lambd=0.5", [](Value x, C call) {
    return where(
        abs(x) <= as_double(rounded(call.real("lambd"), floating(call.tensor("self").dtype()))), 0,
        x);
  });
  define_activation(table, "softshrink", "self lambd=0.5", [](Value x, C call) {
    return x - clamp(x, -call.real("lambd"), call.real("lambd"));
  });
  table.define("threshold", "self threshold value", [](C call) {
    const Value x = call.tensor("self");
    // Unlike a comparison, it does not round its threshold to 16 bits.
    const Value wide = is_half(x.dtype()) ? widen(x) : x;
    return where(wide <= call.operand("threshold", wide.dtype()), call.operand("value", x.dtype()),
                 x);
  });

  define_softmax(table, "_safe_softmax", "self dim dtype=None", safe_softmax);
  define_softmax(table, "softmax.int special_softmax", "self dim dtype=None", softmax);
  define_softmax(table, "_softmax", "self dim half_to_float", softmax);
  define_softmax(table, "log_softmax.int special_log_softmax", "self dim dtype=None", log_softmax);
  define_softmax(table, "_log_softmax", "self dim half_to_float", log_softmax);
}

}  // namespace pumice::ops
