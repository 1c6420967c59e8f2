// Matrix products.
#include <algorithm>

#include "ops/codes.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// One tall product serves every leading axis of `a`, so that weights are read once.
Value times_matrix(Value a, Value matrix, std::optional<Value> bias = {}) {
  const Expr inner = a.shape(-1);
  const Shape leading = part(a.shape(), 0, a.rank() - 1);
  Value rows = matmul(reshape(a, {product(leading), inner}), matrix);
  if (bias) rows = rows + cast(*bias, rows.dtype());
  return reshape(rows, joined(leading, Shape{matrix.shape(1)}));
}

// beta * self + alpha * result.
Value scaled_sum(const Call& call, Value result) {
  if (call.real("alpha") != 1) result = result * call.real("alpha");
  if (call.real("beta") == 0) return result;
  const Value addend = call.operand("self", result.dtype());
  return result + (call.real("beta") == 1 ? addend : addend * call.real("beta"));
}

// A mixture of experts: each run of rows has a matrix of its own, and `offs` says where runs end.
Value grouped_product(const Call& call) {
  const Value x = of_rank(call.tensor("self"), 2, "input");
  const Value matrices = of_rank(call.operand("mat2", x.dtype()), 3, "weight");
  const Value ends = of_rank(call.operand("offs", DType::Int32), 1, "offs");
  if (call.given("bias")) fail("its bias must be None");
  Value result = grouped_matmul(x, matrices, ends);
  const Value rows = along(count_up(call.graph, x.shape(0), DType::Int32), 0, 2);
  result = where(rows < select(pad(ends, 0, 1, 0), 0, ends.shape(0)), result, 0);
  return cast(result, call.dtype("out_dtype", x.dtype()));
}

Value integer_product(const Call& call) {
  const auto operand = [&](std::string_view name) {
    const Value x = of_rank(call.tensor(name), 2, name);
    if (x.dtype() != DType::Int8 && x.dtype() != DType::UInt8) fail("its operands must be bytes");
    return cast(x, DType::Int32);
  };
  return matmul(operand("self"), operand("mat2"));
}

// Despite the operator's name, its weights are plain rows of int8, with a scale for each.
Value product_with_codes(const Call& call) {
  const Value x = call.tensor("self");
  const Value codes = call.tensor("mat2");
  const Value scales = flattened(call.tensor("scales"));
  return linear(x, dequantize_rows(codes, scales, {}, CodeRange::of(codes.dtype()), x.dtype()));
}

Value chain_product(const Call& call) {
  const Values factors = call.tensors("tensors");
  if (factors.empty()) fail("it needs at least one tensor");
  Value result = factors[0];
  for (size_t i = 1; i < factors.size(); ++i) result = general_matmul(result, factors[i]);
  return result;
}

Value matrix_power(const Call& call) {
  Value square = call.tensor("self");
  if (call.integer("n") < 0) square = invoke(call.graph, "linalg_inv", {{square}})[0];
  std::optional<Value> result;
  for (int64_t bits = call.integer("n"); bits != 0; bits /= 2, square = matmul(square, square)) {
    if (bits % 2 != 0) result = result ? matmul(*result, square) : square;
  }
  return result.value_or(identity_like(square));
}

Value vandermonde(const Call& call, bool increases) {
  Value x = as_vector(call.tensor("x"));
  if (!is_floating(x.dtype())) x = cast(x, DType::Int64);
  const int last = x.rank();
  const Shape shape = joined(x.shape(), Shape{call.given("N") ? call.size("N") : x.shape(-1)});
  const Value factors = pad(broadcast_to(unsqueeze(x, last), shape), last, 1, -1, 1.0);
  const Value powers = scan(ReduceOp::Product, factors, last);
  return increases ? powers : flip(powers, last);
}

Value kronecker(const Call& call) {
  const DType dtype = call.result_type({"self", "other"});
  Value a = call.operand("self", dtype);
  Value b = call.operand("other", dtype);
  while (a.rank() < b.rank()) a = unsqueeze(a, 0);
  while (b.rank() < a.rank()) b = unsqueeze(b, 0);
  for (int axis = 0; axis < a.rank(); ++axis) {
    const Expr block = b.shape(axis);
    const Expr length = a.shape(axis) * block;
    a = remap_axis(a, axis, length, [&](const Expr& i) { return i / block; });
    b = remap_axis(b, axis, length, [&](const Expr& i) { return i % block; });
  }
  return a * b;
}

Value cross(const Call& call) {
  const Value a = call.tensor("self");
  const Value b = of_rank(call.operand("other", a.dtype()), a.rank(), "other");
  const auto first_of_three = std::ranges::find(a.shape(), Expr(3)) - a.shape().begin();
  const int axis = wrap_axis(call.given("dim") ? call.integer("dim") : first_of_three, a.rank());
  if (a.shape(axis) != 3 || b.shape(axis) != 3) fail("its vectors must have 3 elements");
  const auto ahead = [&](Value x, int steps) {
    return remap_axis(x, axis, 3, [&](const Expr& i) { return (i + steps) % 3; });
  };
  return ahead(a, 1) * ahead(b, 2) - ahead(a, 2) * ahead(b, 1);
}

}  // namespace

Value general_matmul(Value a, Value b) {
  if (a.rank() == 0 || b.rank() == 0) fail("its operands must have at least one axis");
  if (b.rank() == 1) return squeeze(times_matrix(a, unsqueeze(b, 1)), {a.rank() - 1});
  if (b.rank() == 2) return times_matrix(a, b);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), {b.rank() - 2});
  return matmul(a, b);
}

Value linear(Value x, Value weight, std::optional<Value> bias) {
  if (weight.rank() == 2 && (!bias || bias->rank() <= 1)) {
    return times_matrix(x, transpose(weight, 0, 1), bias);
  }
  const Value result = general_matmul(x, transpose(weight, 0, weight.rank() - 1));
  return bias ? result + cast(*bias, result.dtype()) : result;
}

void define_linear(Table& table) {
  table.define("linear", "input weight bias=None", [](const Call& call) {
    return linear(call.tensor("input"), call.tensor("weight"), optional_tensor(call, "bias"));
  });
  table.define("matmul linalg_matmul mm bmm mv dot vdot", "a b",
               [](const Call& call) { return general_matmul(call.tensor("a"), call.tensor("b")); });
  constexpr std::string_view kScaledSum = "self a b beta=1 alpha=1";
  table.define("addmm baddbmm addmv", kScaledSum, [](const Call& call) {
    return scaled_sum(call, general_matmul(call.tensor("a"), call.tensor("b")));
  });
  table.define("addbmm", kScaledSum, [](const Call& call) {
    const Bound equation{std::string("bij,bjk->ik")};
    return scaled_sum(
        call, invoke(call.graph, "einsum", {equation, {Bound::List{call["a"], call["b"]}}})[0]);
  });
  table.define("addr", kScaledSum, [](const Call& call) {
    const DType dtype = call.result_type({"self", "a", "b"});
    return scaled_sum(call, along(call.operand("a", dtype), 0, 2) * call.operand("b", dtype));
  });
  table.define("linalg_vecdot", "x y dim=-1", [](const Call& call) {
    const Value terms = call.tensor("x") * call.operand("y", call.tensor("x").dtype());
    return invoke(call.graph, "sum.dim_IntList", {{terms}, call["dim"]});
  });
  table.define("_grouped_mm :transformers.grouped_mm_fallback.default",
               "self mat2 offs=None bias=None out_dtype=None", grouped_product);
  table.define("_int_mm", "self mat2", integer_product);
  table.define("_weight_int8pack_mm", "self mat2 scales", product_with_codes);
  table.define("linalg_multi_dot chain_matmul", "tensors", chain_product);
  table.define("matrix_power linalg_matrix_power", "self n", matrix_power);
  table.define("linalg_vander", "x N=None",
               [](const Call& call) { return vandermonde(call, true); });
  table.define("vander", "x N=None increasing=False",
               [](const Call& call) { return vandermonde(call, call.flag("increasing")); });
  table.define("kron", "self other", kronecker);
  table.define("cross", "self other dim=None", cross);
  table.define("linalg_cross", "self other dim=-1", cross);
}

}  // namespace pumice::ops
