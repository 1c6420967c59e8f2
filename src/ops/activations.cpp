#include <numbers>

#include "ops/functions.h"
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

Value log_softmax(Value x, int axis) {
  const Value shifted = x - reduce(ReduceOp::Max, x, {axis});
  return shifted - log(sum(exp(shifted), {axis}));
}

}  // namespace

Value softmax(Value x, int axis) {
  const Value weights = exp(x - reduce(ReduceOp::Max, x, {axis}));
  return weights / sum(weights, {axis});
}

void refuse_training(bool training) {
  if (training) fail("the model was exported in training mode. Call model.eval() before exporting");
}

void define_activations(Table& table) {
  using C = const Call&;
  table.define("relu", "self", [](C call) { return maximum(call.tensor("self"), 0); });
  table.define("relu6", "self", [](C call) { return clamp(call.tensor("self"), 0, 6); });
  table.define("hardtanh", "self min_val=-1 max_val=1", [](C call) {
    return clamp(call.tensor("self"), call.real("min_val"), call.real("max_val"));
  });
  define_activation(table, "sigmoid special_expit", "self", [](Value x, C) { return sigmoid(x); });
  define_activation(table, "silu", "self", [](Value x, C) { return x / (1 + exp(-x)); });
  define_activation(table, "gelu", "self approximate='none'", gelu);
  define_activation(table, "hardsigmoid", "self", [](Value x, C) { return hard_sigmoid(x); });
  define_activation(table, "hardswish", "self", [](Value x, C) { return x * hard_sigmoid(x); });
  define_activation(table, "leaky_relu", "self negative_slope=0.01", [](Value x, C call) {
    return where(x > 0, x, x * call.real("negative_slope"));
  });

  define_softmax(table, "softmax.int special_softmax", "self dim dtype=None", softmax);
  define_softmax(table, "_softmax", "self dim half_to_float", softmax);
  define_softmax(table, "log_softmax.int special_log_softmax", "self dim dtype=None", log_softmax);
  define_softmax(table, "_log_softmax", "self dim half_to_float", log_softmax);

  table.define(
      "dropout feature_dropout alpha_dropout feature_alpha_dropout", "self p train",
      [](C call) {
        refuse_training(call.flag("train") && call.real("p") > 0);
        return call.tensor("self");
      },
      Aliasing::Always);
  table.define("native_dropout", "self p train", [](C call) {
    refuse_training((call.flag("train") || !call.given("train")) && call.real("p") > 0);
    const Value x = call.tensor("self");
    return Values{x, full(call.graph, x.shape(), 1.0, DType::Bool)};
  });
}

}  // namespace pumice::ops
