// The names that options have outside C++, shared by the command and the Python package.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "pumice/options.h"

namespace pumice {

struct OptionName {
  const char* name;  // with underscores
  const char* help;
  bool is_list;
};

const std::vector<OptionName>& option_names();

/// Sets an option from its text: one value, or any number for a list.
void set_option(Options& options, const std::string& name, const std::vector<std::string>& values);

}  // namespace pumice
