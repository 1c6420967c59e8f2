#include "perf/identity.h"

#include <fstream>

#include "cpu/threads.h"
#include "perf/architectures.h"

namespace pumice::perf {
namespace {

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace

Json device_identity(const Blueprint& blueprint) {
  if (!blueprint.uses_gpu()) {
    return {{"name", fmt::format("{}, {} threads", processor_name(), cpu::thread_count())},
            {"architecture", kCpuArchitecture},
            {"type", "cpu"}};
  }
  const DeviceProfile& device = blueprint.profile();
  return {{"name", device.name},
          {"architecture", architecture_of(device)},
          {"type", device.type},
          {"vendor", device.vendor},
          {"driver", device.driver + " " + device.driver_version},
          {"uuid", device.uuid}};
}

}  // namespace pumice::perf
