#pragma once

#include <string>
#include <vector>

#include "base/fail.h"
#include "frontends/source.h"
#include "ir/source.h"

namespace pumice {

/// Runs `step`, and puts the file's name before any error that it raises.
template <typename Step>
auto naming_file(const std::string& name, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    fail("{}: {}", name, error.what());
  }
}

/// The names of the models in a .pt2, or of the methods in a .pte.
std::vector<std::string> methods_in(const Source& source);

/// Reads the model called `method`; if that is empty, the only one, or a .pte's "forward".
SourceProgram read_program(Source source, const std::string& method);

}  // namespace pumice
