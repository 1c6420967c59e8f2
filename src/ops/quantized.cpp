// The quantized_decomposed operators, which PyTorch's quantisation leaves in a graph.
// Each keeps PyTorch's order of operations, since that decides which way a tie is rounded.
#include "ops/quantized.h"

#include "ops/codes.h"
#include "ops/functions.h"

namespace pumice::ops {
namespace {

Value nearest(Value x) { return map(MapOp::Round, x); }

// The integers that stand for the elements of `x`. The parameters broadcast against it.
struct Grid {
  Value x;
  Value scale;
  std::optional<Value> zero_point;

  // PyTorch computes in float64 if the scales are. That is free for what is folded at load, but
  // would cost anything else its place on the GPU.
  DType real_type() const {
    const DType exact = floating(promote(x.dtype(), scale.dtype()));
    const bool may_be_double = x.node().is_constant || x.dtype() == DType::Float64;
    return exact == DType::Float64 && !may_be_double ? DType::Float32 : exact;
  }
  Value steps(DType dtype) const { return cast(x, dtype) * cast(1 / scale, dtype); }
  Value shifted(Value steps) const {
    return zero_point ? steps + cast(*zero_point, steps.dtype()) : steps;
  }
};

// The scale and zero point of a call, each laid out by `arrange`.
Grid grid_of(const Call& call, Value x, const std::function<Value(Value)>& arrange) {
  const Value scales = before_widening(call.tensor("scales"));
  if (!call.given("zero_points")) return {x, arrange(scales)};
  return {x, arrange(scales), arrange(call.tensor("zero_points"))};
}

Grid per_tensor(const Call& call, Value x) {
  const auto parameter = [&](std::string_view name, DType dtype) {
    const auto* tensor = call[name].as<Value>();
    if (!tensor) return call.operand(name, dtype);
    const Value number = reshape(before_widening(*tensor), {});
    // PyTorch takes it out as a Python number.
    return number.node().is_constant ? cast(number, dtype) : number;
  };
  const Value scale = widen(parameter("scale", DType::Float64));
  return {x, scale, cast(parameter("zero_point", DType::Int64), DType::Int64)};
}

Grid per_channel(const Call& call, Value x) {
  const int axis = call.axis("axis", x.rank());
  if (x.rank() == 0) fail("its input must have an axis of channels");
  return grid_of(call, x, [&](Value parameter) { return along(parameter, axis, x.rank()); });
}

Grid per_token(const Call& call) {
  return grid_of(call, call.tensor("input"), [](Value parameter) { return parameter; });
}

// Each group becomes a row of its own.
Grid per_group(const Call& call) {
  const Value x = of_rank(call.tensor("input"), 2, "input");
  Expr size = call.integer("group_size");
  if (call.tensor("scales").type().size() == x.shape(0)) size = x.shape(1);
  if (size.min() < 1) fail("group_size must be positive");
  const Expr groups = x.shape(1) / size;
  require_equal(call.graph, groups * size, x.shape(1), "a row and its whole groups");
  return grid_of(call, reshape(x, {x.shape(0), groups, size}),
                 [&](Value parameter) { return reshape(parameter, {x.shape(0), groups, 1}); });
}

Value within_range(const Call& call, Value levels) {
  const auto limit = [&](std::string_view name) {
    return reshape(call.operand(name, levels.dtype()), {});
  };
  return clamp(levels, limit("quant_min"), limit("quant_max"));
}

Value round_then_shift(const Call& call, const Grid& grid, DType dtype) {
  return within_range(call, grid.shifted(nearest(grid.steps(dtype))));
}

Value shift_then_round(const Call& call, const Grid& grid) {
  return within_range(call, nearest(grid.shifted(grid.steps(grid.real_type()))));
}

Value in_dtype(const Call& call, Value x) { return cast(x, call.dtype("dtype", DType::Int8)); }

Value from_grid(const Call& call, const Grid& grid, DType dtype) {
  const DType result =
      call.dtype(call.given("output_dtype") ? "output_dtype" : "out_dtype", DType::Float32);
  const CodeRange range = stated_range(call, grid.x.dtype());
  if (!grid.zero_point) return cast(dequantize(grid.x, grid.scale, {}, range, dtype), result);

  // PyTorch subtracts in the integers' own dtype, where narrow ones may wrap around, and where
  // wide ones keep digits that a float would lose.
  const DType difference = promote(grid.x.dtype(), grid.zero_point->dtype());
  const bool may_wrap =
      difference < DType::Int32 &&
      (difference == DType::UInt8 || range.least < CodeRange::of(difference).least / 2 ||
       range.most > CodeRange::of(difference).most / 2);
  if (may_wrap || (grid.x.dtype() >= DType::Int32 && !is_floating(difference))) {
    const DType exact = std::min(difference, DType::Int32);
    const Value steps = cast(grid.x, exact) - cast(*grid.zero_point, exact);
    return cast(dequantize(steps, grid.scale, {}, CodeRange::of(exact), dtype), result);
  }
  return cast(dequantize(grid.x, grid.scale, grid.zero_point, range, dtype), result);
}

Value from_grid(const Call& call, const Grid& grid) {
  return from_grid(call, grid, promote(grid.real_type(), DType::Float32));
}

// The extremes along `axes`, stretched to take in zero.
struct Range {
  Value low;
  Value high;

  Range(Value x, const std::vector<int>& axes)
      : low(minimum(reduce(ReduceOp::Min, x, axes), 0)),
        high(maximum(reduce(ReduceOp::Max, x, axes), 0)) {}
  Value magnitude() const { return maximum(-low, high); }
};

Values as_parameters(Value scale, Value zero_point) {
  return {cast(scale, DType::Float64), cast(zero_point, DType::Int64)};
}

Values choose_for_tensor(const Call& call, bool is_symmetric) {
  const Range range(flattened(call.tensor("input")), {0});
  const double least = call.real("quant_min");
  const double most = call.real("quant_max");
  if (least >= most) fail("quant_min must be below quant_max");
  if (is_symmetric) {
    const Value scale = maximum(widen(range.magnitude() / ((most - least) / 2)), call.real("eps"));
    const bool is_unsigned = call.dtype("dtype", DType::Int8) == DType::UInt8;
    return as_parameters(scale, full_like(scale, is_unsigned ? 128.0 : 0.0));
  }
  const Value scale = maximum(widen((range.high - range.low) / (most - least)), call.real("eps"));
  return as_parameters(scale, clamp(least - nearest(widen(range.low) / scale), least, most));
}

Range range_of_tokens(const Call& call) {
  const Value x = as_vector(call.tensor("input"));
  return {x, {x.rank() - 1}};
}

Values choose_for_tokens(const Call& call) {
  const Value scale = maximum(widen(range_of_tokens(call).magnitude()), 1e-5) / 127;
  return as_parameters(scale, full_like(scale, 0.0));
}

Values choose_asymmetric_for_tokens(const Call& call) {
  constexpr double kLeast = -128;
  constexpr double kMost = 127;
  const Range range = range_of_tokens(call);
  const Value scale =
      maximum((range.high - range.low) / (kMost - kLeast), std::numeric_limits<float>::epsilon());
  const Value low = range.low / scale;
  const Value high = range.high / scale;
  const Value zero_point = where((kLeast + low) + (kMost + high) > 0, kLeast - low, kMost - high);
  return as_parameters(scale, nearest(clamp(zero_point, kLeast, kMost)));
}

}  // namespace

void define_quantized(Table& table) {
  const auto define = [&](std::string_view name, std::initializer_list<const char*> overloads,
                          std::string_view schema, const Lowering& lower) {
    for (const char* overload : overloads)
      table.define(fmt::format(":quantized_decomposed.{}.{}", name, overload), schema, lower);
  };

  define("quantize_per_tensor", {"default", "tensor", "tensor2"},
         "input scale zero_point quant_min quant_max dtype", [](const Call& call) {
           const Grid grid = per_tensor(call, widen(call.tensor("input")));
           return in_dtype(call, round_then_shift(call, grid, grid.x.dtype()));
         });
  define("dequantize_per_tensor", {"default", "tensor", "tensor2"},
         "input scale zero_point quant_min quant_max dtype out_dtype=None", [](const Call& call) {
           const DType dtype = promote(call.dtype("out_dtype", DType::Float32), DType::Float32);
           return from_grid(call, per_tensor(call, call.tensor("input")), dtype);
         });

  define("quantize_per_channel", {"default"},
         "input scales zero_points axis quant_min quant_max dtype", [](const Call& call) {
           const Grid grid = per_channel(call, widen(call.tensor("input")));
           return in_dtype(call, round_then_shift(call, grid, grid.real_type()));
         });
  define("dequantize_per_channel", {"default"},
         "input scales zero_points axis quant_min quant_max dtype out_dtype=None",
         [](const Call& call) { return from_grid(call, per_channel(call, call.tensor("input"))); });
  define("fake_quant_per_channel", {"default"}, "input scales zero_points axis quant_min quant_max",
         [](const Call& call) {
           Grid grid = per_channel(call, call.tensor("input"));
           grid.scale = cast(grid.scale, DType::Float32);
           const Value levels = round_then_shift(call, grid, DType::Float32);
           return dequantize(levels, grid.scale, grid.zero_point, stated_range(call, DType::Int32),
                             DType::Float32);
         });

  define("quantize_per_token", {"default"}, "input scales zero_points quant_min quant_max dtype",
         [](const Call& call) { return in_dtype(call, shift_then_round(call, per_token(call))); });
  define("dequantize_per_token", {"default"},
         "input scales zero_points quant_min quant_max dtype output_dtype",
         [](const Call& call) { return from_grid(call, per_token(call)); });

  define("quantize_per_channel_group", {"default"},
         "input scales zero_points quant_min quant_max dtype group_size", [](const Call& call) {
           const Value levels = shift_then_round(call, per_group(call));
           return reshape(in_dtype(call, levels), call.tensor("input").shape());
         });
  define("dequantize_per_channel_group", {"default"},
         "input scales zero_points quant_min quant_max dtype group_size output_dtype",
         [](const Call& call) {
           return reshape(from_grid(call, per_group(call)), call.tensor("input").shape());
         });

  define("choose_qparams", {"tensor"}, "input quant_min quant_max eps dtype",
         [](const Call& call) { return choose_for_tensor(call, false); });
  define("choose_qparams_symmetric", {"tensor"}, "input quant_min quant_max eps dtype",
         [](const Call& call) { return choose_for_tensor(call, true); });
  define("choose_qparams_per_token", {"default"}, "input dtype", choose_for_tokens);
  for (const char* name :
       {"choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"}) {
    define(name, {"default"}, "input dtype", choose_asymmetric_for_tokens);
  }
  define("convert_element_type", {"no_fuse"}, "input dtype",
         [](const Call& call) { return in_dtype(call, call.tensor("input")); });
}

std::string_view remedy_for_quantized(std::string_view target) {
  if (target.find("int4pack") != std::string::npos || target.starts_with("aten._dyn_quant_") ||
      target.starts_with("torchao._") || target.starts_with("llama.quantized_moe")) {
    return "the order of its packed weights depends on the processor that packed them, which the "
           "file does not name. Quantise with torchao's IntxWeightOnlyConfig(torch.int4, "
           "PerGroup(32)) instead";
  }
  if (target.find("fused_moving_avg_obs") != std::string::npos) {
    return "it writes to its observer. Call run_decompositions() on the exported program before "
           "saving it, or finish quantising with convert_pt2e";
  }
  return {};
}

}  // namespace pumice::ops
