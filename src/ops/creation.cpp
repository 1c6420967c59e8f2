// New tensors, copies and conversions. Devices and memory formats are ours to choose.
#include <cmath>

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

Value arange(const Call& call) {
  const DType natural = promote(call.result_type({"start", "end", "step"}), DType::Int64);
  const DType dtype = call.dtype("dtype", natural);
  if (!is_floating(natural)) {
    const Expr start = call.given("start") ? call.size("start") : 0;
    const Expr step = call.given("step") ? call.size("step") : 1;
    if (step == 0) fail("its step must not be 0");
    const Expr span = call.size("end") - start;
    const Expr length = max(step.hint() > 0 ? ceil_div(span, step) : ceil_div(-span, -step), 0);
    // The arithmetic is on tensors, whose integers are wider than a kernel's indices.
    Value values = iota(call.graph, {length}, Expr::index(0, length), DType::Int64);
    if (step != 1) values = values * iota(call.graph, {}, step, DType::Int64);
    if (start != 0) values = values + iota(call.graph, {}, start, DType::Int64);
    return cast(values, dtype);
  }
  const double start = call.given("start") ? call.real("start") : 0;
  const double step = call.given("step") ? call.real("step") : 1;
  const double count = std::ceil((call.real("end") - start) / step);
  if (!(count >= 0 && count < 0x1p31)) fail("its bounds and step give no possible length");
  const Expr length = static_cast<int64_t>(count);
  return cast(iota(call.graph, {length}, Expr::index(0, length), DType::Float64) * step + start,
              dtype);
}

Value converted(const Call& call) {
  const Value x = call.tensor("self");
  const DType dtype =
      call.given("other") ? call.tensor("other").dtype() : call.dtype("dtype", x.dtype());
  return call.flag("copy") && dtype == x.dtype() ? copy(x) : cast(x, dtype);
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

  table.define("clone lift_fresh_copy alias_copy detach_copy", "self memory_format=None",
               converted);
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
