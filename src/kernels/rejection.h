#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "pumice/error.h"

namespace pumice {

/// A kernel is beyond what the device or its template can hold, which is nobody's fault.
class DoesNotFit : public Error {
 public:
  using Error::Error;
};

/// A kernel that cannot be had. Its ops are given a plainer plan.
struct Rejection {
  Rejection(std::vector<int> ops, const Error& cause)
      : ops(std::move(ops)),
        reason(cause.what()),
        is_fault(dynamic_cast<const DoesNotFit*>(&cause) == nullptr) {}

  std::vector<int> ops;
  std::string reason;
  bool is_fault;  // so the user is told
};

/// It is no Error, since it never reaches the user.
class KernelsRejected : public std::runtime_error {
 public:
  explicit KernelsRejected(std::vector<Rejection> all)
      : std::runtime_error(all.at(0).reason), rejections(std::move(all)) {}
  std::vector<Rejection> rejections;
  /// All the sizes of the call, if it had some from data. Other calls of its shape may still fit.
  std::vector<int64_t> measured_at;
};

}  // namespace pumice
