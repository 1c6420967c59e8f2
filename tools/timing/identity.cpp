#include "tools/timing/identity.h"

#include "base/os/system.h"
#include "base/threads.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {

DeviceIdentity device_identity(const Executable& executable) {
  if (!executable.uses_gpu) {
    return {.name = fmt::format("{}, {} threads", os::processor_name(), thread_count()),
            .architecture = kCpuArchitecture,
            .type = "cpu"};
  }
  const DeviceProfile& device = executable.profile;
  return {.name = device.name,
          .architecture = architecture_of(device),
          .type = device.type,
          .vendor = device.vendor,
          .driver = device.driver + " " + device.driver_version,
          .uuid = device.uuid};
}

}  // namespace pumice::perf
