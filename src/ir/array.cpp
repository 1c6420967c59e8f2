#include "ir/array.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/fail.h"
#include "base/overflow.h"

namespace pumice {

int64_t element_count(const Extents& shape) {
  constexpr int64_t kMostElements = int64_t{1} << 56;
  int64_t nonzero = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    nonzero = exact_product(nonzero, size == 0 ? 1 : size).value_or(-1);
    if (nonzero < 0 || nonzero > kMostElements) fail("{} is not a possible shape", shape);
  }
  return empty ? 0 : nonzero;
}

Extents row_major_strides(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::pair<int64_t, int64_t> offset_range(const Extents& shape, const Extents& strides) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    (strides[axis] < 0 ? lowest : highest) += strides[axis] * (shape[axis] - 1);
  return {lowest, highest};
}

std::vector<int> axes_by_stride(const Extents& shape, const Extents& strides) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] > 1) axes.push_back(axis);
  }
  std::ranges::stable_sort(axes, {}, [&](int axis) { return std::abs(strides[axis]); });
  return axes;
}

bool is_nested(const Extents& shape, const Extents& strides) {
  int64_t reach = 0;
  for (const int axis : axes_by_stride(shape, strides)) {
    if (std::abs(strides[axis]) <= reach) return false;
    reach += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  return true;
}

Tensor::Tensor(DType dtype, std::vector<int64_t> shape)
    : dtype_(dtype), shape_(std::move(shape)), data_(nullptr) {
  owner_ = Bytes::try_allocate(nbytes()).owner;
  data_ = owner_.get();
  if (!data_) fail("out of host memory for a {} tensor of shape {}", name_of(dtype), shape_);
}

Tensor::Tensor(DType dtype, std::vector<int64_t> shape, void* data, std::shared_ptr<void> owner)
    : dtype_(dtype), shape_(std::move(shape)), owner_(std::move(owner)), data_(data) {}

int64_t Tensor::size() const { return element_count(shape_); }

Array as_complex(Array pairs) {
  pairs.dtype = complex_of(pairs.dtype);
  pairs.shape.pop_back();
  pairs.strides = row_major_strides(pairs.shape);
  return pairs;
}

Array Array::allocate(DType dtype, const Extents& shape) { return of(Tensor(dtype, shape)); }

Array Array::of(const Tensor& tensor) {
  return {tensor.dtype(), tensor.shape(), row_major_strides(tensor.shape()),
          tensor.data<std::byte>(), std::make_shared<Tensor>(tensor)};
}

int64_t Array::size() const { return element_count(shape); }

bool Array::is_contiguous() const {
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return size() == 0;
    expected *= shape[axis];
  }
  return true;
}

}  // namespace pumice
