#pragma once

#include <stdexcept>
#include <string>

#include "pumice/export.h"

namespace pumice {

/// Every failure: a bad file, input or option, or an operator that cannot run.
class PUMICE_EXCEPTION Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The device failed or is missing.
class PUMICE_EXCEPTION DeviceError : public Error {
 public:
  using Error::Error;
};

/// The caller's `should_stop` said so. Nothing has changed. It is no Error, since nothing failed.
class PUMICE_EXCEPTION Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("it was cancelled") {}
};

}  // namespace pumice
