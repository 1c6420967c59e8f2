#include "device/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace pumice {

double spills_in(const PipelineStatistics& statistics) {
  // AMD's scalar registers and NVIDIA's predicates spill into other registers, which is cheap.
  constexpr std::array kNames{
      "Spilled VGPRs",                         // RADV
      "Spills to memory",                      // NVK
      "Spill Count",                           // ANV
      "Spills",                                // ANV, Asahi and PanVK
      "STP Count",                             // Turnip
      "resourceUsage.scratchMemUsageInBytes",  // AMD's own drivers
  };
  double most = 0;
  for (const char* name : kNames) {
    if (statistics.contains(name)) most = std::max(most, statistics.at(name));
  }
  // NVIDIA's own driver gives 32 bits of this, and leaves something else above them.
  if (const auto local = statistics.find("Local Memory Size"); local != statistics.end())
    most = std::fmod(local->second, 0x1p32);
  return most;
}

}  // namespace pumice
