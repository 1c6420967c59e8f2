#pragma once

#include <map>
#include <string>

namespace pumice {

/// What a driver says of a pipeline that it compiled, in its own words. Empty if it says nothing.
using PipelineStatistics = std::map<std::string, double>;

/// How much of the pipeline's values it keeps in memory for lack of registers: 0 if none, or if it
/// does not say. Only figures of one driver can be compared.
double spills_in(const PipelineStatistics& statistics);

}  // namespace pumice
