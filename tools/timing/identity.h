#pragma once

#include "compiler/executable.h"
#include "reports/document.h"

namespace pumice::perf {

struct DeviceIdentity {
  std::string name, architecture, type;
  std::optional<std::string> vendor, driver, uuid;  // of a GPU
  reports::Document unknown;
  PUMICE_FIELDS(name, architecture, type, vendor, driver, uuid)
};

/// The `type` of a device that was planned for, and on which nothing ran.
constexpr const char* kPlannedType = "planned";

/// Of the GPU that a model was planned for, or else of this machine's processor.
DeviceIdentity device_identity(const Executable& executable);

}  // namespace pumice::perf
