// Operators that depend on how numbers are stored.
#include <cmath>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

DType integer_of_width(size_t bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::Int8 : DType::Int16;
  return bytes == 4 ? DType::Int32 : DType::Int64;
}

Value bits_of(Value x) { return reinterpret(x, integer_of_width(size_of(x.dtype()))); }

// Elements are cut up or joined along the last axis, with the first in the lowest bits.
Value with_width(Value x, DType dtype) {
  Graph& graph = *x.graph;
  const auto from = static_cast<int64_t>(size_of(x.dtype()));
  const auto to = static_cast<int64_t>(size_of(dtype));
  if (from == to) return reinterpret(x, dtype);
  Shape shape = x.shape();
  shape.back() = x.shape(-1) * from / to;
  const int pieces = x.rank();
  const DType wide = integer_of_width(std::max(from, to));
  const int64_t narrow_bits = 8 * std::min(from, to);
  const Expr count = std::max(from, to) / std::min(from, to);
  const Value shifts = iota(graph, {count}, Expr::index(0, count) * narrow_bits, wide);
  if (to < from) {
    const Value moved = map(MapOp::ShiftRight, unsqueeze(bits_of(x), pieces), shifts);
    return reshape(reinterpret(cast(moved, integer_of_width(to)), dtype), shape);
  }
  const Value fields = cast(reshape(bits_of(x), joined(shape, Shape{count})), wide) &
                       full(graph, {}, (int64_t{1} << narrow_bits) - 1, wide);
  return reinterpret(squeeze(sum(map(MapOp::ShiftLeft, fields, shifts), {pieces}), {pieces}),
                     dtype);
}

// Either may be complex, and is then pairs.
Value viewed_as(Value x, DType from, DType to) {
  const bool is_single = x.rank() == (is_complex(from) ? 1 : 0);
  if (is_single && size_of(from) != size_of(to)) fail("a tensor of rank 0 must keep its width");
  Shape shape = part(x.shape(), 0, x.rank() - (is_complex(from) ? 1 : 0));
  Shape flat = is_single ? Shape{1} : shape;
  if (is_complex(from)) flat.back() = flat.back() * 2;
  if (!is_single)
    shape.back() =
        shape.back() * static_cast<int64_t>(size_of(from)) / static_cast<int64_t>(size_of(to));
  return reshape(with_width(reshape(x, flat), part_of(to)), as_real(TensorType{to, shape}).shape);
}

Results view_dtype(const Call& call) {
  const auto* pairs = call["self"].as<Complex>();
  const Value x = pairs ? pairs->pairs : call.tensor("self");
  const DType from = pairs ? complex_of(x.dtype()) : x.dtype();
  const DType to = call.dtype("dtype", from);
  return {x,
          {[=](Value source) { return viewed_as(source, from, to); },
           [=](Value result) { return viewed_as(result, to, from); }}};
}

Values fraction_and_exponent(const Call& call) {
  const Value x = widen(call.tensor("self"));
  const auto [digits, bias] =
      x.dtype() == DType::Float64 ? std::pair{52, 1022} : std::pair{23, 126};
  const Value is_tiny = abs(x) < std::ldexp(1.0, -bias);
  const Value bits = bits_of(where(is_tiny, x * std::ldexp(1.0, digits), x));
  const Value field = map(MapOp::ShiftRight, bits, digits) & (2 * bias + 3);
  const Value is_plain = (abs(x) < kInfinity) & ~equals(x, 0);
  const Value exponent = cast(field - bias, DType::Int32) - cast(is_tiny, DType::Int32) * digits;
  const Value fraction = reinterpret(bits + map(MapOp::ShiftLeft, bias - field, digits), x.dtype());
  return {cast(where(is_plain, fraction, x), call.tensor("self").dtype()),
          where(is_plain, exponent, 0)};
}

Value next_after(const Call& call) {
  const DType dtype = call.result_type({"self", "other"});
  const Value x = call.operand("self", dtype);
  const Value goal = call.operand("other", dtype);
  const Value bits = bits_of(x);
  const Value from_zero = where(goal < 0, full_like(bits, lowest(bits.dtype())), 0) + 1;
  const Value next =
      where(equals(x, 0), from_zero, where(equals(x < goal, x > 0), bits + 1, bits - 1));
  return where(is_nan(x) | is_nan(goal), kNotANumber,
               where(equals(x, goal), goal, reinterpret(next, dtype)));
}

}  // namespace

void define_bits(Table& table) {
  table.define_complex("view.dtype", "self dtype", view_dtype);
  table.define_complex("view_copy.dtype", "self dtype",
                       [](const Call& call) { return view_dtype(call).tensors; });
  table.define("frexp.Tensor", "self", fraction_and_exponent);
  table.define("nextafter", "self other", next_after);
}

}  // namespace pumice::ops
