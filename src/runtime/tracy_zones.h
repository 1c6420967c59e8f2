// Zones for the Tracy profiler. They do nothing unless the build has PUMICE_TRACY.
#pragma once

#include "runtime/call_log.h"

namespace pumice {

bool has_tracy();

/// Does `job` inside a zone of the host.
void tracy_zone(const char* name, const std::function<void()>& job);
void tracy_zone(const Executable& executable, CallLog::Work work, int id,
                const std::function<void()>& job);

/// Gives each kernel a zone on the device's timeline. `adapter` is null for the CPU.
Observer tracy_observer(const vulkan::Adapter* adapter);

}  // namespace pumice
