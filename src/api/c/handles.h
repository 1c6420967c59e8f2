// What the handles of the C API hold, and how a function of it meets its caller.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "pumice/c_api.h"
#include "runtime/session.h"

struct pumice_error {
  int32_t code;
  std::string message;
};

struct pumice_options {
  pumice::Options options;
};

struct pumice_context {
  std::shared_ptr<pumice::ResultPool> pool;  // through which the caller's buffers are read
};

struct pumice_tensor {
  std::shared_ptr<const pumice::DeviceArray> array;
};

struct pumice_model {
  explicit pumice_model(pumice::Session loaded);

  pumice::Session session;
  std::string device;
  std::vector<std::string> methods;
  std::array<std::vector<pumice::TensorInfo>, 4> tensors;  // by kind
};

namespace pumice::c {

/// From within a handler.
pumice_error* current_error() noexcept;

pumice_error* guarded(const auto& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

template <typename T>
T& required(T* pointer, const char* name) {
  if (!pointer) fail("{} is NULL", name);
  return *pointer;
}

template <typename T>
std::span<T> list_at(T* items, size_t count, const char* name) {
  return {count == 0 ? items : &required(items, name), count};
}

/// A struct of any release. It may be longer than this one's, if it uses no later field.
/// `least_size` is its size in the first release that had it.
template <typename Struct>
Struct read_struct(const Struct* given, const char* name, size_t least_size = sizeof(Struct)) {
  const size_t size = required(given, name).size;
  constexpr size_t kMostBytes = 4096;
  if (size < least_size || size > kMostBytes)
    fail("the size of {} is {}. Set it to the struct's sizeof", name, size);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, std::identity()))
    fail("{} uses a field of a later release than {}", name, PUMICE_VERSION);
  Struct own{};
  std::memcpy(&own, given, known);
  return own;
}

/// Makes a handle, and sets `*out` to it, or to null if that fails.
template <typename Handle>
pumice_error* give(Handle** out, const auto& make) noexcept {
  return guarded([&] {
    required(out, "the last argument") = nullptr;
    *out = new Handle{make()};
  });
}
/// The same, for a string.
pumice_error* give_text(char** out, const std::function<std::string()>& make) noexcept;

/// Empty if `should_stop` is null.
std::function<bool()> as_function(pumice_should_stop should_stop, void* user);
NamedArrays read_named_tensors(const pumice_named_tensors& given);

}  // namespace pumice::c
