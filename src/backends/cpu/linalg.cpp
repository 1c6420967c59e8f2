// Elimination, in the order of steps that the GPU takes, so that both choose the same pivots.
#include "backends/cpu/linalg.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

using LinalgKind = prim::Linalg::Kind;

template <typename T>
void factor_lu(DenseMatrix<T> input, DenseMatrix<T> a) {
  const int64_t columns = input.columns;
  for (int64_t i = 0; i < a.rows; ++i) {
    std::copy_n(&input(i, 0), columns, &a(i, 0));
    a(i, columns) = a(i, columns + 1) = static_cast<T>(i);
  }
  for (int64_t k = 0; k < std::min(a.rows, columns); ++k) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < a.rows; ++i) {
      if (std::abs(a(i, k)) > std::abs(a(pivot, k))) pivot = i;
    }
    std::swap_ranges(&a(k, 0), &a(k, columns), &a(pivot, 0));
    std::swap(a(k, columns + 1), a(pivot, columns + 1));
    a(k, columns) = static_cast<T>(pivot);
    for (int64_t i = k + 1; i < a.rows; ++i) {
      const T factor = a(k, k) == 0 ? a(i, k) : a(i, k) /= a(k, k);
      for (int64_t j = k + 1; j < columns; ++j) a(i, j) -= factor * a(k, j);
    }
  }
}

template <typename T>
T dot(const T* a, const T* b, int64_t count) {
  return std::transform_reduce(a, a + count, b, T{0});
}

template <typename T>
void factor_cholesky(DenseMatrix<T> input, DenseMatrix<T> l) {
  for (int64_t i = 0; i < l.rows; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      const T rest = input(i, j) - dot(&l(i, 0), &l(j, 0), j);
      if (j < i) l(i, j) = l(j, j) > 0 ? rest / l(j, j) : 0;
      if (j == i) l(i, j) = rest > 0 ? std::sqrt(rest) : rest;
    }
  }
}

template <typename T>
void substitute(DenseMatrix<T> l, const T* b, T* x) {
  for (int64_t i = 0; i < l.rows; ++i) x[i] = (b[i] - dot(&l(i, 0), x, i)) / l(i, i);
}

template <typename T>
void unpivot(std::span<const T> swaps, T* order) {
  std::iota(order, order + swaps.size(), T{0});
  for (size_t i = 0; i < swaps.size(); ++i) {
    if (swaps[i] >= 0 && swaps[i] < static_cast<T>(swaps.size()))
      std::swap(order[i], order[static_cast<size_t>(swaps[i])]);
  }
}

// The matrices of a batch. One that is repeated, as for many right-hand sides, is held once.
template <typename T>
class MatrixBatch {
 public:
  explicit MatrixBatch(Array array) : batch_(part(array.shape, 0, array.rank() - 2)) {
    for (size_t axis = 0; axis < batch_.size(); ++axis) {
      if (array.strides[axis] == 0) array.shape[axis] = 1;
    }
    array_ = dense(array, dtype_of<T>());
  }

  DenseMatrix<T> operator[](int64_t position) const {
    int64_t offset = 0;
    for (size_t axis = batch_.size(); axis-- > 0; position /= batch_[axis])
      offset += position % array_.shape[axis] * array_.strides[axis];
    return {array_.as<T>() + offset, array_.shape.end()[-2], array_.shape.back()};
  }

 private:
  Extents batch_;
  Array array_;
};

template <typename T>
Array for_each_matrix(LinalgKind kind, Arrays inputs, const Extents& shape) {
  const Array result = Array::allocate(dtype_of<T>(), shape);
  std::fill_n(result.as<T>(), result.size(), T{0});
  const MatrixBatch<T> first(inputs.front());
  const MatrixBatch<T> last = inputs.size() > 1 ? MatrixBatch<T>(inputs.back()) : first;
  const int64_t size = shape.end()[-2] * shape.back();
  const auto work = [&](int64_t position) {
    const DenseMatrix<T> a = first[position];
    const DenseMatrix<T> out{result.as<T>() + position * size, shape.end()[-2], shape.back()};
    switch (kind) {
      case LinalgKind::Lu: return factor_lu(a, out);
      case LinalgKind::Cholesky: return factor_cholesky(a, out);
      case LinalgKind::Substitute: return substitute(a, last[position].data, out.data);
      case LinalgKind::Unpivot: return unpivot(std::span<const T>(a.data, a.columns), out.data);
      default:
        if constexpr (std::is_same_v<T, double>) decompose(kind, a, out);
    }
  };
  parallel_for(result.size() / size, ceil_div(kWorthAThread, size * shape.back()),
               [&](int64_t begin, int64_t end) {
                 for (; begin < end; ++begin) work(begin);
               });
  return dense(result, inputs[0].dtype);
}

}  // namespace

Array run_linalg(const prim::Linalg& linalg, Arrays inputs, const Extents& shape) {
  return linalg.has_kernel() && inputs[0].dtype == DType::Float32
             ? for_each_matrix<float>(linalg.kind, inputs, shape)
             : for_each_matrix<double>(linalg.kind, inputs, shape);
}

}  // namespace pumice::cpu
