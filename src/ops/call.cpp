#include "ops/call.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace pumice::ops {
namespace {

[[noreturn]] void wrong_kind(std::string_view name, const Bound& got, std::string_view wanted) {
  if (const auto* opaque = got.as<Opaque>()) fail("its {} is a {}", name, opaque->kind);
  if (got.as<Complex>() || got.as<std::complex<double>>()) fail("its {} must be real", name);
  fail("its {} must be {}", name, wanted);
}

template <typename T>
const T& expect(std::string_view name, const Bound& argument, std::string_view wanted) {
  if (!argument.as<T>()) wrong_kind(name, argument, wanted);
  return *argument.as<T>();
}

Expr as_size(std::string_view name, const Bound& argument) {
  if (const auto* flag = argument.as<bool>()) return *flag;
  if (const auto* integer = argument.as<int64_t>()) return *integer;
  const auto& scalar = expect<Scalar>(name, argument, "an integer");
  if (is_floating(scalar.dtype) && (scalar.tensor || scalar.denominator != 1))
    wrong_kind(name, argument, "an integer");
  if (scalar.tensor) return measure_integer(*scalar.tensor, scalar.example);
  return scalar.numerator;
}

int64_t fixed(std::string_view name, const Expr& size) {
  if (!size.is_constant()) fail("its {} must not depend on a dynamic size or on data", name);
  return size.offset();
}

int category(DType dtype) {
  return is_floating(dtype) ? 2 : static_cast<int>(dtype != DType::Bool);
}

Value value_of_scalar(Graph& graph, const Scalar& scalar, DType dtype) {
  const DType own = scalar.tensor ? scalar.tensor->dtype() : DType::Float32;
  std::optional<OnHost> on_host;
  if (own == DType::Float64 || dtype == DType::Float64) on_host.emplace(graph);
  if (scalar.tensor) return cast(*scalar.tensor, dtype);
  // The result of `item()` is at hand as a tensor, of any magnitude and with no wait.
  if (const Atom* size = scalar.numerator.atom(); size && scalar.denominator == 1 &&
                                                  size->kind == Atom::Kind::Symbol &&
                                                  size->id >= graph.first_measured_symbol) {
    const Value count =
        Value{&graph, graph.measured[size->id - graph.first_measured_symbol]}.input(0);
    if (count.dtype() != DType::Float64) return cast(cast(count, DType::Int64), dtype);
  }
  if (scalar.denominator == 1) {
    if (!scalar.numerator.is_constant()) return iota(graph, {}, scalar.numerator, dtype);
    return full(graph, {}, rounded(scalar.numerator.offset(), dtype), dtype);
  }
  const DType wide = promote(dtype, DType::Float32);
  return cast(iota(graph, {}, scalar.numerator, wide) / iota(graph, {}, scalar.denominator, wide),
              dtype);
}

}  // namespace

Expr measure_integer(Value x, std::optional<double> example) {
  const int64_t least = std::get<int64_t>(lowest(DType::Int64)) / 4;
  const int64_t most = std::get<int64_t>(highest(DType::Int64)) / 4 + 1;
  if (!example || !(std::abs(*example) < 0x1p53)) return measure(x, least, most);
  return measure(x, least, most, static_cast<int64_t>(*example));
}

Number rounded(Number number, DType dtype) {
  if (!is_floating(dtype) || dtype == DType::Float64) return convert(number, dtype);
  const double single = static_cast<float>(as_double(number));
  if (dtype == DType::Float32 || single == 0 || !std::isfinite(single)) return single;
  const auto [fraction_bits, most_exponent] =
      dtype == DType::Float16 ? std::pair{10, 15} : std::pair{7, 127};
  const double step =
      std::ldexp(1.0, std::max(std::ilogb(single), 1 - most_exponent) - fraction_bits);
  const double nearest = std::nearbyint(single / step) * step;
  const bool overflows = std::abs(nearest) >= std::ldexp(2.0, most_exponent);
  return overflows ? std::copysign(HUGE_VAL, nearest) : nearest;
}

int wrap_axis(int64_t axis, int rank) {
  const int count = std::max(rank, 1);
  if (axis < -count || axis >= count) fail("dim {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

Value value_of(Graph& graph, const Bound& operand, DType dtype) {
  if (const auto* tensor = operand.as<Value>()) return cast(*tensor, dtype);
  if (const auto* real = operand.as<double>()) return full(graph, {}, rounded(*real, dtype), dtype);
  if (const auto* scalar = operand.as<Scalar>()) return value_of_scalar(graph, *scalar, dtype);
  return value_of_scalar(graph, {.numerator = as_size("operand", operand)}, dtype);
}

const Bound& Call::operator[](std::string_view name) const {
  const auto found = std::ranges::find(arguments_, name, &Arguments::value_type::first);
  if (found == arguments_.end()) fail("internal error: its schema has no {}", name);
  return found->second;
}

bool Call::given(std::string_view name) const {
  const auto found = std::ranges::find(arguments_, name, &Arguments::value_type::first);
  return found != arguments_.end() && !found->second.as<std::monostate>();
}

Call Call::changed(const std::function<Bound(std::string_view, const Bound&)>& change) const {
  Arguments arguments;
  for (const auto& [name, value] : arguments_) arguments.emplace_back(name, change(name, value));
  return {graph, std::move(arguments)};
}

Value Call::tensor(std::string_view name) const {
  return expect<Value>(name, (*this)[name], "a tensor");
}

Values Call::tensors(std::string_view name) const {
  Values values;
  for (const Bound& item : expect<Bound::List>(name, (*this)[name], "a list of tensors")) {
    values.push_back(expect<Value>(name, item, "a list of tensors"));
  }
  return values;
}

Value Call::operand(std::string_view name, DType dtype) const {
  if ((*this)[name].as<Opaque>()) wrong_kind(name, (*this)[name], "a number");
  return value_of(graph, (*this)[name], dtype);
}

DType Call::result_type(std::initializer_list<std::string_view> names) const {
  // Tensors with axes outrank those without, which outrank numbers. A lower rank counts only if
  // it is of a higher category: boolean, integer, float.
  std::array<std::optional<DType>, 3> by_rank;
  const auto note = [&](size_t rank, DType dtype) {
    by_rank.at(rank) = promote(by_rank.at(rank).value_or(dtype), dtype);
  };
  for (const std::string_view name : names) {
    if (!given(name)) continue;
    const Bound& argument = (*this)[name];
    if (const auto* tensor = argument.as<Value>()) {
      note(tensor->rank() > 0 ? 0 : 1, tensor->dtype());
    } else if (const auto* scalar = argument.as<Scalar>()) {
      note(2, is_floating(scalar->dtype) ? DType::Float32 : scalar->dtype);
    } else if (argument.as<double>()) {
      note(2, DType::Float32);
    } else {
      note(2, argument.as<bool>() ? DType::Bool : DType::Int64);
    }
  }
  DType result = DType::Bool;
  for (const std::optional<DType> dtype : by_rank) {
    if (dtype && category(*dtype) > category(result)) result = *dtype;
  }
  return result;
}

Expr Call::size(std::string_view name) const { return as_size(name, (*this)[name]); }

Shape Call::sizes(std::string_view name) const {
  const auto* items = (*this)[name].as<Bound::List>();
  if (!items) return {size(name)};
  Shape shape;
  for (const Bound& item : *items) shape.push_back(as_size(name, item));
  return shape;
}

int64_t Call::integer(std::string_view name) const { return fixed(name, size(name)); }

Extents Call::integers(std::string_view name) const {
  Extents values;
  for (const Expr& size : sizes(name)) values.push_back(fixed(name, size));
  return values;
}

Extents Call::integers(std::string_view name, int count) const {
  Extents values = integers(name);
  if (values.size() == 1) values.assign(count, int64_t{values[0]});
  if (std::ssize(values) != count) fail("its {} must have 1 or {} values", name, count);
  // These describe windows, and are added and multiplied with no further check.
  constexpr int64_t kLargest = 1 << 30;
  if (std::ranges::any_of(values, [](int64_t x) { return x < -kLargest || x > kLargest; }))
    fail("its {} is beyond the limit of {}", name, kLargest);
  return values;
}

Number Call::number(std::string_view name) const {
  if (const auto* real = (*this)[name].as<double>()) return *real;
  return integer(name);
}

bool Call::flag(std::string_view name) const { return given(name) && integer(name) != 0; }

const std::string& Call::text(std::string_view name) const {
  return expect<std::string>(name, (*this)[name], "a string");
}

DType Call::dtype(std::string_view name, DType if_none) const {
  return given(name) ? expect<DType>(name, (*this)[name], "a dtype") : if_none;
}

int Call::axis(std::string_view name, int rank) const { return wrap_axis(integer(name), rank); }

std::vector<int> Call::axes(std::string_view name, int rank) const {
  std::vector<int> wrapped;
  for (const int64_t axis : integers(name)) {
    if (const int positive = wrap_axis(axis, rank); rank > 0) wrapped.push_back(positive);
  }
  return wrapped;
}

}  // namespace pumice::ops
