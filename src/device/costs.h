#pragma once

#include <map>
#include <string>

namespace pumice {

/// The numbers from which the compiler estimates times, by name.
using Costs = std::map<std::string, double>;

/// Every cost, as it is on an H100 or H200.
const Costs& default_costs();

/// The costs whose names start with `prefix` and a dot.
struct CostGroup {
  const Costs& costs;
  std::string prefix;

  double operator()(const char* name) const { return costs.at(prefix + "." + name); }
};

}  // namespace pumice
