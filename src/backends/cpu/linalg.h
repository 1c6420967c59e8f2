#pragma once

#include "ir/primitives.h"

namespace pumice::cpu {

/// Row-major elements.
template <typename T>
struct DenseMatrix {
  T* data;
  int64_t rows;
  int64_t columns;

  T& operator()(int64_t row, int64_t column) const { return data[row * columns + column]; }
};

/// The kinds that have no GPU kernel. `result` starts as zeros.
void decompose(prim::Linalg::Kind kind, DenseMatrix<double> input, DenseMatrix<double> result);

}  // namespace pumice::cpu
