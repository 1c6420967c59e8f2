// Products of matrices in any compute type.
#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"

namespace pumice::cpu {

template <typename T>
void add_scaled(const T* x, int64_t stride, T scale, T* out, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    simd().add_scaled(x, stride, scale, out, count);
  } else {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<T>(Wrapping(out[i]) + Wrapping(scale) * Wrapping(x[i * stride]));
    }
  }
}

template <typename T>
void gemm(Matrix<const T> a, Matrix<const T> b, Matrix<T> out, int64_t rows, int64_t columns,
          int64_t depth) {
  if constexpr (std::is_same_v<T, float>) {
    multiply_floats(a, b, out, rows, columns, depth);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      std::fill_n(out.data + row * out.stride, columns, T{});
      for (int64_t k = 0; k < depth; ++k) {
        add_scaled(b.data + k * (b.column_major ? 1 : b.stride), b.column_major ? b.stride : 1,
                   a.data[row * a.stride + k], out.data + row * out.stride, columns);
      }
    }
  }
}

// The matrices in the last two axes of an array, copied only if their layout demands it.
template <typename T>
class Matrices {
 public:
  Matrices(const Array& array, bool may_be_column_major) : array_(array) {
    const auto is_packed = [&](int inner, int outer) {
      return array.strides.end()[inner] == 1 &&
             array.strides.end()[outer] >= array.shape.end()[inner];
    };
    column_major_ = may_be_column_major && !is_packed(-1, -2) && is_packed(-2, -1);
    if (array.dtype == dtype_of<T>() && (column_major_ || is_packed(-1, -2))) return;
    array_ =
        column_major_ ? swapped(dense(swapped(array), dtype_of<T>())) : dense(array, dtype_of<T>());
  }

  static Array swapped(Array array) {
    std::swap(array.shape.end()[-1], array.shape.end()[-2]);
    std::swap(array.strides.end()[-1], array.strides.end()[-2]);
    return array;
  }

  Matrix<const T> at(int64_t batch, int64_t row, int64_t column) const {
    int64_t offset = row * array_.strides.end()[-2] + column * array_.strides.back();
    for (int axis = array_.rank() - 3; axis >= 0; batch /= array_.shape[axis--]) {
      offset += batch % array_.shape[axis] * array_.strides[axis];
    }
    return {array_.as<T>() + offset, array_.strides.end()[column_major_ ? -1 : -2], column_major_};
  }

 private:
  Array array_;
  bool column_major_;
};

}  // namespace pumice::cpu
