#include "ir/stored_array.h"

namespace pumice {
namespace {

size_t bytes_spanned(DType dtype, const Extents& shape, const Extents& strides) {
  return element_count(shape) == 0 ? 0 : (offset_range(shape, strides).second + 1) * size_of(dtype);
}

}  // namespace

StoredArray::StoredArray(DType dtype, Extents shape, Extents strides, const Blob& from)
    : dtype(dtype),
      shape(std::move(shape)),
      strides(std::move(strides)),
      bytes(from.part(0, bytes_spanned(dtype, this->shape, this->strides))) {}

StoredArray::StoredArray(const Array& array)
    : dtype(array.dtype),
      shape(array.shape),
      strides(array.strides),
      bytes(Bytes{{array.data, bytes_spanned(dtype, shape, strides)}, array.owner}) {}

Array StoredArray::read() const {
  const Bytes elements = bytes.read(size_of(dtype));
  return {dtype, shape, strides, elements.data.data(), elements.owner};
}

}  // namespace pumice
