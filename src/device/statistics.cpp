#include "device/statistics.h"

#include <algorithm>
#include <array>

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
  return most;
}

}  // namespace pumice
