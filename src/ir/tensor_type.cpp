#include "ir/tensor_type.h"

#include <numeric>

#include "base/fail.h"

namespace pumice {

Expr TensorType::size() const { return product(shape); }

Expr TensorType::nbytes() const { return size() * static_cast<int64_t>(size_of(dtype)); }

int64_t TensorType::size_at(const Sizes& sizes) const {
  int64_t count = 1;
  for (const Expr& extent : shape) count = checked_multiply(count, extent.evaluate(sizes));
  return count;
}

int64_t TensorType::nbytes_at(const Sizes& sizes) const {
  return checked_multiply(size_at(sizes), static_cast<int64_t>(size_of(dtype)));
}

Shape TensorType::strides() const {
  Shape strides(shape.size());
  Expr stride = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    const int axis = dim_order.empty() ? i : dim_order[i];
    strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return strides;
}

Expr TensorType::offset(std::span<const Expr> coordinates) const {
  const Shape steps = strides();
  Expr position = 0;
  for (int axis = 0; axis < rank(); ++axis) position = position + coordinates[axis] * steps[axis];
  return rejoin_digits(position);
}

TensorType as_real(TensorType type) {
  if (!is_complex(type.dtype)) return type;
  return {part_of(type.dtype), joined(type.shape, Shape{2})};
}

Expr product(std::span<const Expr> sizes) {
  Expr result = 1;
  for (const Expr& size : sizes) result = result * size;
  return result;
}

Coordinates axes_of(const Shape& shape, int first_id) {
  Coordinates axes;
  for (const Expr& size : shape) axes.push_back(Expr::index(first_id++, size));
  return axes;
}

Expr flatten(std::span<const Expr> coordinates, const Shape& shape) {
  return TensorType{.shape = shape}.offset(coordinates);
}

Coordinates unflatten(const Expr& position, const Shape& shape) {
  Coordinates coordinates(shape.size());
  Expr rest = position;
  size_t outermost = 0;
  while (outermost + 1 < shape.size() && shape[outermost] == 1) ++outermost;
  for (size_t axis = shape.size(); axis-- > outermost;) {
    coordinates[axis] = axis == outermost ? rest : rest % shape[axis];
    rest = rest / shape[axis];
  }
  return coordinates;
}

Coordinates at(const Coordinates& coordinates, std::span<const Expr> values) {
  Coordinates result;
  for (const Expr& coordinate : coordinates) result.push_back(coordinate.at(values));
  return result;
}

std::vector<int64_t> evaluate(const Shape& shape, const Sizes& sizes) {
  std::vector<int64_t> result;
  for (const Expr& size : shape) result.push_back(size.evaluate(sizes));
  return result;
}

std::string to_string(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Expr& size : shape) sizes.push_back(to_string(size));
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

std::string to_string(const TensorType& type) {
  return std::string(name_of(type.dtype)) + to_string(type.shape);
}

std::vector<int> axis_range(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace pumice
