// New tensors, copies and conversions. Devices and memory formats are ours to choose.
#include <cmath>
#include <numbers>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

std::string with_options(std::string_view schema) {
  return fmt::format("{} dtype=None layout=None device=None pin_memory=None memory_format=None",
                     schema);
}

Value filled(const Call& call, const Shape& shape, DType dtype, double otherwise) {
  dtype = call.dtype("dtype", dtype);
  if (!call.given("value")) return full(call.graph, shape, otherwise, dtype);
  const Value value = call.operand("value", dtype);
  const auto* literal = value.node().as<prim::Literal>();
  return literal ? full(call.graph, shape, literal->value, dtype) : broadcast_to(value, shape);
}

void define_fill(Table& table, std::string_view name, double number) {
  const bool takes_value = name == "full";
  const std::string_view value = takes_value ? " value" : "";
  table.define(name == "empty" ? "empty.memory_format" : name,
               with_options(fmt::format("size{}", value)), [=](const Call& call) {
                 const DType dtype = takes_value ? call.result_type({"value"}) : DType::Float32;
                 return filled(call, call.sizes("size"), dtype, number);
               });
  table.define(fmt::format("{}_like", name), with_options(fmt::format("self{}", value)),
               [=](const Call& call) {
                 const Value like = call.tensor("self");
                 return filled(call, like.shape(), like.dtype(), number);
               });
  table.define(fmt::format("new_{}", name), with_options(fmt::format("self size{}", value)),
               [=](const Call& call) {
                 return filled(call, call.sizes("size"), call.tensor("self").dtype(), number);
               });
}

// An argument that is a whole number, even if it is written as a float.
std::optional<Expr> whole(const Call& call, std::string_view name, int64_t if_none) {
  if (!call.given(name)) return if_none;
  const auto* real = call[name].as<double>();
  if (!real) return call.size(name);
  if (*real != std::floor(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*real);
}

Value arange(const Call& call) {
  const DType natural = promote(call.result_type({"start", "end", "step"}), DType::Int64);
  const DType dtype = call.dtype("dtype", natural);
  const std::optional<Expr> whole_start = whole(call, "start", 0);
  const std::optional<Expr> whole_end = whole(call, "end", 0);
  const std::optional<Expr> whole_step = whole(call, "step", 1);
  if (whole_start && whole_end && whole_step) {
    const Expr& start = *whole_start;
    const Expr& step = *whole_step;
    if (step == 0) fail("its step must not be 0");
    const Expr span = *whole_end - start;
    const Expr sign = 1 - 2 * less(step, 0);
    assert_sizes(call.graph, (1 - equal(step, 0)) * less(-1, span * sign),
                 "its step must lead from its start towards its end");
    const Expr length = max(ceil_div(span * sign, max(max(step, -step), 1)), 0);
    // The arithmetic is on tensors, whose integers are wider than a kernel's indices.
    Value values = iota(call.graph, {length}, Expr::index(0, length), DType::Int64);
    if (step != 1) values = values * iota(call.graph, {}, step, DType::Int64);
    if (start != 0) values = values + iota(call.graph, {}, start, DType::Int64);
    return cast(values, dtype);
  }
  if (!is_floating(dtype)) fail("for an integer dtype, its bounds and step must be whole numbers");
  const double start = call.given("start") ? call.real("start") : 0;
  const double step = call.given("step") ? call.real("step") : 1;
  const double count = std::ceil((call.real("end") - start) / step);
  if (!(count >= 0 && count < 0x1p31)) fail("its bounds and step give no possible length");
  const Expr length = static_cast<int64_t>(count);
  return cast(iota(call.graph, {length}, Expr::index(0, length), DType::Float64) * step + start,
              dtype);
}

// Fixed lengths are computed once, at load, where float64 costs nothing.
DType working_dtype(const Expr& length, DType dtype) {
  return length.is_constant() ? DType::Float64 : promote(dtype, DType::Float32);
}

// Counts from the nearer end, so that both ends are exact.
Value evenly_spaced(const Call& call, DType dtype) {
  const Expr steps = call.size("steps");
  const bool from_data = call["start"].as<Value>() || call["end"].as<Value>() ||
                         call["start"].as<Scalar>() || call["end"].as<Scalar>();
  // Where the values are cut to integers, PyTorch's last bit in float64 decides.
  const bool truncates = !is_floating(dtype);
  const DType usual = from_data ? promote(dtype, DType::Float32) : working_dtype(steps, dtype);
  const DType wide = truncates ? DType::Float64 : usual;
  const auto bound = [&](std::string_view name) {
    return truncates ? cast(call.operand(name, dtype), wide) : call.operand(name, wide);
  };
  const Value own = count_up(call.graph, steps, wide);
  const Value last = size_like(own, max(steps - 1, 1));
  const Value step = (bound("end") - bound("start")) / last;
  return where(2 * own < last, bound("start") + own * step, bound("end") - (last - own) * step);
}

Value eye(const Call& call) {
  const Shape shape{call.size("n"), call.size(call.given("m") ? "m" : "n")};
  return iota(call.graph, shape, equal(Expr::index(0, shape[0]), Expr::index(1, shape[1])),
              call.dtype("dtype", DType::Float32));
}

// a0 - a1 cos(t) + a2 cos(2 t), over one turn.
void define_window(Table& table, std::string_view name, double a0, double a1, double a2) {
  const auto lower = [=](const Call& call) {
    const Expr length = call.size("window_length");
    const DType dtype = call.dtype("dtype", DType::Float32);
    const Value own = count_up(call.graph, length, working_dtype(length, dtype));
    const Value turn = size_like(own, max(length - (call.flag("periodic") ? 0 : 1), 1));
    const Value angle = own * (2 * std::numbers::pi) / turn;
    const Value values = a0 - a1 * map(MapOp::Cos, angle) + a2 * map(MapOp::Cos, 2 * angle);
    return cast(where(equals(size_like(own, length), 1), 1, values), dtype);
  };
  table.define(fmt::format("{0}_window {0}_window.periodic", name),
               with_options("window_length periodic=True"), lower);
}

Value converted(const Call& call) {
  const Value x = call.tensor("self");
  const DType dtype =
      call.given("other") ? call.tensor("other").dtype() : call.dtype("dtype", x.dtype());
  if (dtype == x.dtype()) return call.flag("copy") ? copy(x) : x;
  return cast(before_widening(x), dtype);
}

}  // namespace

void define_creation(Table& table) {
  define_fill(table, "zeros", 0);
  define_fill(table, "ones", 1);
  define_fill(table, "empty", 0);
  define_fill(table, "full", 0);
  table.define("scalar_tensor", with_options("value"),
               [](const Call& call) { return filled(call, {}, DType::Float32, 0); });
  const auto fill_self = [](const Call& call) {
    return filled(call, call.tensor("self").shape(), call.tensor("self").dtype(), 0);
  };
  table.define("fill.Scalar fill.Tensor", "self value", fill_self);
  table.define("copy", "self value non_blocking=False", fill_self);
  table.define("zero", "self", fill_self);
  table.define("arange", with_options("end"), arange);
  table.define("arange.start", with_options("start end"), arange);
  table.define("arange.start_step", with_options("start end step=1"), arange);
  table.define(
      "empty_strided empty_permuted", with_options("size arrangement"),
      [](const Call& call) { return filled(call, call.sizes("size"), DType::Float32, 0); });
  table.define("new_empty_strided", with_options("self size stride"), [](const Call& call) {
    return filled(call, call.sizes("size"), call.tensor("self").dtype(), 0);
  });
  table.define("eye", with_options("n"), eye);
  table.define("eye.m", with_options("n m"), eye);
  for (const char* overload : {"default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"}) {
    table.define(fmt::format("linspace.{}", overload), with_options("start end steps"),
                 [](const Call& call) {
                   const DType dtype = call.dtype("dtype", DType::Float32);
                   return cast(evenly_spaced(call, dtype), dtype);
                 });
    table.define(fmt::format("logspace.{}", overload), with_options("start end steps base=10.0"),
                 [](const Call& call) {
                   const DType dtype = call.dtype("dtype", DType::Float32);
                   return cast(map(MapOp::Pow, call.real("base"), evenly_spaced(call, dtype)),
                               dtype);
                 });
  }
  table.define("bartlett_window bartlett_window.periodic",
               with_options("window_length periodic=True"), [](const Call& call) {
                 const Expr length = call.size("window_length");
                 const Value own = count_up(call.graph, length, DType::Float32);
                 const Value ramp =
                     2 * own / size_like(own, max(length - (call.flag("periodic") ? 0 : 1), 1));
                 return cast(where(equals(size_like(own, length), 1), 1, minimum(ramp, 2 - ramp)),
                             call.dtype("dtype", DType::Float32));
               });
  define_window(table, "hann", 0.5, 0.5, 0);
  define_window(table, "hamming", 0.54, 0.46, 0);
  define_window(table, "blackman", 0.42, 0.5, 0.08);

  table.define("clone _conj_physical lift_fresh_copy alias_copy detach_copy",
               "self memory_format=None", converted);
  table.define("_to_copy", with_options("self") + " non_blocking=False", converted);
  const auto define_to = [&](std::string_view overload, std::string_view leading) {
    table.define(overload,
                 fmt::format("{} non_blocking=False copy=False memory_format=None", leading),
                 converted, Aliasing::IfStridesAllow);
  };
  define_to("to.dtype", "self dtype");
  define_to("to.device", "self device dtype");
  define_to("to.other type_as", "self other");
  define_to("to.dtype_layout", "self dtype=None layout=None device=None pin_memory=None");
}

}  // namespace pumice::ops
