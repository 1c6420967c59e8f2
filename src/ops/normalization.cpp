#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

struct Standardized {
  Value value;
  Value mean;
  Value scale;  // the reciprocal of the standard deviation
};

Standardized standardize(const Call& call, Value x, const std::vector<int>& axes) {
  x = widen(x);
  const Value average = mean(x, axes);
  const Value centred = x - average;
  const Value scale = rsqrt(mean(centred * centred, axes) + call.real("eps"));
  return {centred * scale, average, scale};
}

// Applies the weight and the bias, laid out as `shape`, and returns to the input's dtype.
Value affine(const Call& call, Value x, const Shape& shape) {
  if (call.given("weight")) x = x * reshape(call.operand("weight", x.dtype()), shape);
  if (call.given("bias")) x = x + reshape(call.operand("bias", x.dtype()), shape);
  return cast(x, call.tensor("input").dtype());
}

DType statistics_dtype(const Call& call) {
  return call.tensor(call.given("weight") ? "weight" : "input").dtype();
}

Value channel_affine(const Call& call, Value x) {
  const Expr channels = x.shape(1);
  return affine(call, x, joined(Shape{channels}, Shape(x.rank() - 2, 1)));
}

// One scale and one shift for each channel, so that both fold into the weights before them.
Value use_running_statistics(const Call& call) {
  const Value x = call.tensor("input");
  if (x.rank() < 2) fail("its input needs a batch axis and a channel axis");
  const DType dtype = promote(x.dtype(), DType::Float32);
  Value scale = 1 / sqrt(call.operand("running_var", dtype) + call.real("eps"));
  if (call.given("weight")) scale = scale * call.operand("weight", dtype);
  Value shift = -(call.operand("running_mean", dtype) * scale);
  if (call.given("bias")) shift = shift + call.operand("bias", dtype);
  return cast(widen(x) * along(scale, 1, x.rank()) + along(shift, 1, x.rank()), x.dtype());
}

// Without running statistics there is nothing to train, and those of the batch are used.
Values batch_norm(const Call& call) {
  const Value x = call.tensor("input");
  if (call.given("running_mean")) {
    refuse_training(call.flag("training"));
    const Value empty = full(call.graph, {0}, {}, call.tensor("running_mean").dtype());
    return {use_running_statistics(call), empty, empty};
  }
  std::vector<int> axes = all_axes(x);
  std::erase(axes, 1);
  const Standardized result = standardize(call, x, axes);
  return {channel_affine(call, result.value), flattened(result.mean), flattened(result.scale)};
}

Value instance_norm(const Call& call) {
  if (!call.flag("use_input_stats")) return use_running_statistics(call);
  refuse_training(call.given("running_mean"));
  const Value x = call.tensor("input");
  return channel_affine(call, standardize(call, x, axis_range(2, x.rank())).value);
}

Values group_norm(const Call& call) {
  const Value x = call.tensor("input");
  const Expr channels = x.shape(1);
  const Shape groups{x.shape(0), call.size("num_groups")};
  const Shape members{channels / groups[1], product(part(x.shape(), 2, x.rank()))};
  const Standardized result = standardize(call, reshape(x, joined(groups, members)), {2, 3});
  const DType statistics = statistics_dtype(call);
  return {reshape(affine(call, result.value, {groups[1], members[0], 1}), x.shape()),
          reshape(cast(result.mean, statistics), groups),
          reshape(cast(result.scale, statistics), groups)};
}

std::vector<int> normalized_axes(const Call& call) {
  const int rank = call.tensor("input").rank();
  const int count = static_cast<int>(call.sizes("normalized_shape").size());
  if (count > rank) fail("its normalized_shape has more axes than its input");
  return axis_range(rank - count, rank);
}

Values layer_norm(const Call& call) {
  const Standardized result = standardize(call, call.tensor("input"), normalized_axes(call));
  return {affine(call, result.value, call.sizes("normalized_shape")),
          cast(result.mean, statistics_dtype(call)), cast(result.scale, statistics_dtype(call))};
}

Values rms_norm(const Call& call) {
  const Value x = widen(call.tensor("input"));
  const double precision = x.dtype() == DType::Float64 ? 0x1p-52 : 0x1p-23;
  const Value scale = rsqrt(mean(x * x, normalized_axes(call)) +
                            (call.given("eps") ? call.real("eps") : precision));
  return {affine(call, x * scale, call.sizes("normalized_shape")), scale};
}

}  // namespace

void define_normalization(Table& table) {
  table.define("batch_norm",
               "input weight bias running_mean running_var training momentum eps cudnn_enabled",
               batch_norm);
  table.define("_native_batch_norm_legit_no_training _batch_norm_no_update",
               "input weight bias running_mean running_var momentum eps", batch_norm);
  table.define(
      "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit "
      "_native_batch_norm_legit_functional",
      "input weight bias running_mean running_var training momentum eps", batch_norm);
  table.define("_native_batch_norm_legit.no_stats", "input weight bias training momentum eps",
               batch_norm);
  table.define(
      "instance_norm",
      "input weight bias running_mean running_var use_input_stats momentum eps cudnn_enabled",
      instance_norm);
  table.define("group_norm", "input num_groups weight=None bias=None eps=1e-5 cudnn_enabled=True",
               group_norm);
  table.define("native_group_norm", "input weight bias N C HxW num_groups eps", group_norm);

  table.define("rms_norm _fused_rms_norm", "input normalized_shape weight=None eps=None", rms_norm);
  table.define("layer_norm",
               "input normalized_shape weight=None bias=None eps=1e-5 cudnn_enable=True",
               layer_norm);
  table.define("native_layer_norm", "input normalized_shape weight bias eps", layer_norm);
}

}  // namespace pumice::ops
