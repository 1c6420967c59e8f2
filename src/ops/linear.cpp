// Matrix products.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// One tall product serves every leading axis of `a`, so that weights are read once.
Value times_matrix(Value a, Value matrix, std::optional<Value> bias = {}) {
  const Expr inner = a.shape(-1);
  const Shape leading = part(a.shape(), 0, a.rank() - 1);
  Value rows = matmul(reshape(a, {product(leading), inner}), matrix);
  if (bias) rows = rows + *bias;
  return reshape(rows, joined(leading, Shape{matrix.shape(1)}));
}

Value general_matmul(Value a, Value b) {
  if (b.rank() == 1) return squeeze(times_matrix(a, unsqueeze(b, 1)), {a.rank() - 1});
  if (b.rank() == 2) return times_matrix(a, b);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), {b.rank() - 2});
  return matmul(a, b);
}

Value scaled_sum(const Call& call) {
  Value result = general_matmul(call.tensor("a"), call.tensor("b"));
  if (call.real("alpha") != 1) result = result * call.real("alpha");
  if (call.real("beta") == 0) return result;
  const Value addend = call.operand("self", result.dtype());
  return result + (call.real("beta") == 1 ? addend : addend * call.real("beta"));
}

}  // namespace

Value linear(Value x, Value weight, std::optional<Value> bias) {
  if (weight.rank() == 2 && (!bias || bias->rank() <= 1)) {
    return times_matrix(x, transpose(weight, 0, 1), bias);
  }
  const Value result = general_matmul(x, transpose(weight, 0, weight.rank() - 1));
  return bias ? result + *bias : result;
}

void define_linear(Table& table) {
  table.define("linear", "input weight bias=None", [](const Call& call) {
    return linear(call.tensor("input"), call.tensor("weight"),
                  call.given("bias") ? std::optional(call.tensor("bias")) : std::nullopt);
  });
  table.define("matmul linalg_matmul mm bmm mv dot vdot", "a b",
               [](const Call& call) { return general_matmul(call.tensor("a"), call.tensor("b")); });
  table.define("addmm baddbmm addmv", "self a b beta=1 alpha=1", scaled_sum);
}

}  // namespace pumice::ops
