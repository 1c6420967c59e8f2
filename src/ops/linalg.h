// What the lowerings of linear algebra share.
#pragma once

#include "ops/call.h"
#include "ops/functions.h"

namespace pumice::ops {

inline Shape batch_of(Value matrices) { return part(matrices.shape(), 0, matrices.rank() - 2); }

inline Value upper_half(Value x) { return where(from_diagonal_up(*x.graph, x.shape()), x, 0); }
inline Value last_reduced(ReduceOp op, Value x) {
  return squeeze(reduce(op, x, {x.rank() - 1}), {x.rank() - 1});
}

/// In at least float32.
inline Value matrix_argument(const Call& call, std::string_view name) {
  const Value x = call.tensor(name);
  if (x.rank() < 2 || !is_floating(x.dtype())) fail("its {} must be matrices of floats", name);
  return widen(x);
}

inline Value matrix_function(prim::Linalg::Kind kind, const Values& inputs, const Expr& rows,
                             const Expr& columns) {
  return add_node(prim::Linalg{kind},
                  {inputs[0].dtype(), joined(batch_of(inputs[0]), Shape{rows, columns})}, inputs);
}

/// Those of each matrix, descending.
Value singular_values(Value matrices);

}  // namespace pumice::ops
