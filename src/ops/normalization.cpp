#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// One scale and one shift for each channel, so that both fold into the weights before them.
Value batch_norm(const Call& call) {
  refuse_training(call.flag("training"));
  const Value x = call.tensor("input");
  const DType dtype = promote(x.dtype(), DType::Float32);
  Value scale = 1 / sqrt(call.operand("running_var", dtype) + call.real("eps"));
  if (call.given("weight")) scale = scale * call.operand("weight", dtype);
  Value shift = -(call.operand("running_mean", dtype) * scale);
  if (call.given("bias")) shift = shift + call.operand("bias", dtype);
  return cast(widen(x) * along(scale, 1, x.rank()) + along(shift, 1, x.rank()), x.dtype());
}

std::vector<int> normalized_axes(const Call& call) {
  const int rank = call.tensor("input").rank();
  const int count = static_cast<int>(call.sizes("normalized_shape").size());
  if (count > rank) fail("its normalized_shape has more axes than its input");
  return axis_range(rank - count, rank);
}

// The result, the mean and the reciprocal of the standard deviation.
Values layer_norm(const Call& call) {
  const DType dtype = call.tensor("input").dtype();
  const Value x = widen(call.tensor("input"));
  const std::vector<int> axes = normalized_axes(call);
  const Value average = mean(x, axes);
  const Value centred = x - average;
  const Value scale = rsqrt(mean(centred * centred, axes) + call.real("eps"));
  Value result = centred * scale;
  if (call.given("weight")) result = result * call.operand("weight", x.dtype());
  if (call.given("bias")) result = result + call.operand("bias", x.dtype());
  return {cast(result, dtype), average, scale};
}

}  // namespace

void define_normalization(Table& table) {
  table.define("batch_norm",
               "input weight bias running_mean running_var training momentum eps cudnn_enabled",
               batch_norm);
  const auto with_empty_statistics = [](const Call& call) {
    const Value result = batch_norm(call);
    const Value empty = full(call.graph, {0}, {}, call.tensor("running_mean").dtype());
    return Values{result, empty, empty};
  };
  table.define("_native_batch_norm_legit_no_training",
               "input weight bias running_mean running_var momentum eps", with_empty_statistics);
  table.define("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional",
               "input weight bias running_mean running_var training momentum eps",
               with_empty_statistics);

  table.define("layer_norm",
               "input normalized_shape weight=None bias=None eps=1e-5 cudnn_enable=True",
               layer_norm);
  table.define("native_layer_norm", "input normalized_shape weight bias eps", layer_norm);
}

}  // namespace pumice::ops
