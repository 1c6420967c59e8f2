#include "arrays.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "backends/cpu/blocks.h"

namespace nb = nanobind;

namespace pumice {
namespace {

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_floating(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::Bool) code = Code::Bool;
  if (dtype == DType::UInt8) code = Code::UInt;
  if (is_complex(dtype)) code = Code::Complex;
  if (dtype == DType::BFloat16) code = Code::Bfloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

std::optional<DType> dtype_named(std::string_view name) {
  for (int code = 0; code <= static_cast<int>(DType::Complex128); ++code) {
    if (name_of(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

Array unpickled(nb::handle saved) {
  const auto [name, shape, bytes] = nb::cast<std::tuple<std::string, Extents, nb::bytes>>(saved);
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype || element_count(shape) * size_of(*dtype) != bytes.size())
    fail("a saved weight is damaged");
  const Array array = Array::allocate(*dtype, shape);
  std::copy_n(bytes.c_str(), bytes.size(), array.as<char>());
  return array;
}

}  // namespace

Array borrow(const HostArray& array) {
  for (int code = 0; code <= static_cast<int>(DType::Complex128); ++code) {
    if (dlpack_type(static_cast<DType>(code)) != array.dtype()) continue;
    return {static_cast<DType>(code), Extents(array.shape_ptr(), array.shape_ptr() + array.ndim()),
            Extents(array.stride_ptr(), array.stride_ptr() + array.ndim()),
            const_cast<std::byte*>(static_cast<const std::byte*>(array.data()))};
  }
  fail(
      "an input has a dtype that is not supported; accepted are bool, uint8, signed integers, "
      "floats and complex numbers");
}

StoredArray lent_weight(uintptr_t address, const std::string& dtype, const Extents& shape,
                        const Extents& strides) {
  const std::optional<DType> known = dtype_named(dtype);
  if (!known) fail("it has a weight of {}", dtype);
  Array array{*known, shape, row_major_strides(shape), std::bit_cast<std::byte*>(address)};
  // A stride that is never taken may be anything.
  for (int axis = 0; axis < array.rank() && array.size() > 0; ++axis) {
    if (shape[axis] > 1) array.strides[axis] = strides.at(axis);
  }
  return as_weight(array);
}

nb::ndarray<nb::numpy> to_numpy(const Array& array) {
  const nb::capsule owner(new std::shared_ptr<void>(array.owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
  return {array.data,   shape.size(),
          shape.data(), owner,
          nullptr,      dlpack_type(array.dtype == DType::BFloat16 ? DType::Int16 : array.dtype)};
}

std::shared_ptr<const DeviceArray> Borrowed::add(nb::handle value) {
  if (nb::isinstance<Kept>(value)) return nb::cast<Kept>(value).array;
  if (nb::isinstance<nb::tuple>(value)) return std::make_shared<DeviceArray>(unpickled(value));
  return std::make_shared<DeviceArray>(borrow(held_.emplace_back(nb::cast<HostArray>(value))));
}

NamedArrays Borrowed::add_all(const nb::dict& values) {
  NamedArrays arrays;
  for (const auto& [name, value] : values) {
    const std::shared_ptr<const DeviceArray> array = add(value);
    Array& own = arrays[nb::cast<std::string>(name)];
    const nb::gil_scoped_release unlocked;
    own = array->on_host();
  }
  return arrays;
}

nb::tuple pickled(const Array& array) {
  return nb::make_tuple(name_of(array.dtype), array.shape,
                        nb::bytes(cpu::dense(array).data, array.nbytes()));
}

}  // namespace pumice
