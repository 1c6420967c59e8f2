// torchao's affine quantisation, in which each block of a tensor has a scale and a zero point.
// It keeps torchao's order of operations, since that decides which way a tie is rounded.
#include <cmath>

#include "ops/codes.h"
#include "ops/functions.h"
#include "ops/quantized.h"

namespace pumice::ops {
namespace {

// A tensor in which each axis that has several blocks is split in two.
struct Blocks {
  explicit Blocks(const Call& call) : whole(call.tensor("input")) {
    const Shape block = call.sizes("block_size");
    if (std::ssize(block) != whole.rank()) fail("its block_size must have a size for each axis");
    Shape shape;
    for (int axis = 0; axis < whole.rank(); ++axis) {
      const Expr& length = whole.shape(axis);
      if (block[axis] == 1) {
        counts.push_back(length);
        shape.push_back(length);
        continue;
      }
      // As in torchao, a size below 1 takes the whole axis.
      const Expr size = block[axis].max() < 1 ? length : block[axis];
      counts.push_back(size == length ? 1 : length / size);
      require_equal(call.graph, counts.back() * size, length, "an axis and its whole blocks");
      if (size != length) shape.push_back(counts.back());
      inner_axes.push_back(static_cast<int>(shape.size()));
      shape.push_back(size);
    }
    split = reshape(whole, shape);
  }

  /// A value for each block, ready to broadcast.
  Value arranged(Value parameter) const {
    Shape shape = split.shape();
    for (const int axis : inner_axes) shape[axis] = 1;
    return reshape(parameter, shape);
  }

  Value whole;
  Value split;
  std::vector<int> inner_axes;  // of `split`
  Shape counts;                 // of blocks, along each axis of `whole`
};

std::optional<Value> zero_points_of(const Call& call, const Blocks& blocks) {
  if (!call.given("zero_point") || call.tensor("zero_point").type().size() == 0) return {};
  return blocks.arranged(call.tensor("zero_point"));
}

// Fused arithmetic in a 16-bit float keeps more bits than PyTorch does, which would change codes.
Value rounded_to(DType dtype, Value wide) { return widen(cast(wide, dtype)); }

Value quantize_affine(const Call& call) {
  const Blocks blocks(call);
  const Value scale = blocks.arranged(call.tensor("scale"));
  const DType result = call.dtype("output_dtype", DType::Int8);
  const CodeRange range = stated_range(call, result);
  const DType dtype = floating(promote(blocks.split.dtype(), scale.dtype()));
  const Value inverse = rounded_to(floating(scale.dtype()), 1 / widen(scale));
  const Value product = widen(cast(blocks.split, dtype));
  Value levels = map(MapOp::Round, rounded_to(dtype, product * cast(inverse, product.dtype())));
  if (const std::optional<Value> zero_point = zero_points_of(call, blocks))
    levels = levels + cast(*zero_point, levels.dtype());
  levels = clamp(levels, static_cast<double>(range.least), static_cast<double>(range.most));
  return reshape(cast(levels, result), blocks.whole.shape());
}

Value dequantize_affine(const Call& call) {
  const Blocks blocks(call);
  const Value scale = blocks.arranged(call.tensor("scale"));
  const DType result = call.dtype("output_dtype", DType::Float32);
  const Value real =
      dequantize(blocks.split, scale, zero_points_of(call, blocks),
                 stated_range(call, blocks.split.dtype()), promote(result, scale.dtype()));
  return cast(reshape(real, blocks.whole.shape()), result);
}

Values choose_affine(const Call& call) {
  const Blocks blocks(call);
  const DType dtype = blocks.split.dtype();
  if (!is_floating(dtype)) fail("its input must be of a floating dtype");
  const CodeRange range = stated_range(call, call.dtype("target_dtype", DType::Int8));
  const auto least = static_cast<double>(range.least);
  const auto most = static_cast<double>(range.most);
  const double smallest = dtype == DType::Float16 ? 0x1p-14 : std::numeric_limits<float>::min();
  const double eps = call.given("eps") ? call.real("eps") : smallest;

  // Blocks of one element make torchao reduce over no axes, which means all of them.
  const std::vector<int> axes =
      blocks.inner_axes.empty() ? all_axes(blocks.split) : blocks.inner_axes;
  const Value low = minimum(reduce(ReduceOp::Min, widen(blocks.split), axes), 0);
  const Value high = maximum(reduce(ReduceOp::Max, widen(blocks.split), axes), 0);
  const auto at_least_eps = [&](Value scale) { return rounded_to(dtype, maximum(scale, eps)); };

  const std::string& mapping = call.text("mapping_type");
  Value scale;
  if (mapping == "ASYMMETRIC") {
    scale = at_least_eps(rounded_to(dtype, high - low) / (most - least));
  } else if (mapping == "SYMMETRIC") {
    scale = at_least_eps(maximum(-low, high) / ((most - least) / 2));
  } else if (mapping == "SYMMETRIC_NO_CLIPPING_ERR") {
    scale = at_least_eps(where(low / least > high / most, low / least, high / most));
  } else {
    fail("its mapping_type must be ASYMMETRIC, SYMMETRIC or SYMMETRIC_NO_CLIPPING_ERR");
  }
  const bool is_symmetric = mapping != "ASYMMETRIC";
  const Value zero_point =
      is_symmetric
          ? broadcast_to(full_like(scale, std::trunc((most + least + 1) / 2)), scale.shape())
          : clamp(least - map(MapOp::Round, rounded_to(dtype, low / scale)), least, most);

  const auto finished = [&](Value parameter, DType result) {
    parameter = cast(parameter, result);
    return call.flag("keepdim") ? reshape(parameter, blocks.counts) : squeeze(parameter, axes);
  };
  return {
      finished(scale, call.dtype("scale_dtype", dtype)),
      finished(zero_point, call.dtype("zero_point_dtype", is_symmetric ? dtype : DType::Int32))};
}

}  // namespace

void define_torchao(Table& table) {
  table.define(":torchao.quantize_affine.default",
               "input block_size scale zero_point output_dtype quant_min=None quant_max=None",
               quantize_affine);
  table.define(":torchao.dequantize_affine.default",
               "input block_size scale zero_point input_dtype quant_min=None quant_max=None "
               "output_dtype=None",
               dequantize_affine);
  table.define(":torchao.choose_qparams_affine.default",
               "input mapping_type block_size target_dtype quant_min=None quant_max=None eps=None "
               "scale_dtype=None zero_point_dtype=None keepdim=False",
               choose_affine);
}

}  // namespace pumice::ops
