// Arrays, between Python and the engine.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "runtime/device_array.h"
#include "runtime/named_tensors.h"

namespace pumice {

using HostArray = nanobind::ndarray<nanobind::ro, nanobind::device::cpu>;

/// What a DeviceArray of Python holds.
struct Kept {
  std::shared_ptr<const DeviceArray> array;
};

/// It lasts as long as `array`.
Array borrow(const HostArray& array);
/// Shares the elements of a row-major array. NumPy has no bfloat16, so those come as their bits.
nanobind::ndarray<nanobind::numpy> to_numpy(const Array& array);

/// A weight in memory that the caller keeps. Until the caller has replaced it, that must stay where
/// it is during every load and call, and unchanged during those that use it.
StoredArray lent_weight(uintptr_t address, const std::string& dtype, const Extents& shape,
                        const Extents& strides);

/// Arrays from Python, which last as long as this does. The interpreter's lock is needed to add to
/// it and to destroy it.
class Borrowed {
 public:
  /// An array on the host, a Kept, or what `pickled` made.
  std::shared_ptr<const DeviceArray> add(nanobind::handle value);
  NamedArrays add_all(const nanobind::dict& values);

 private:
  std::vector<HostArray> held_;
};

/// Its dtype's name, its shape and its bytes.
nanobind::tuple pickled(const Array& array);

}  // namespace pumice
