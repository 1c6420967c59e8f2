#pragma once

#include <string>
#include <vector>

#include "base/fail.h"
#include "frontends/source.h"
#include "ir/source.h"

namespace pumice {

/// The names of the models in a .pt2, or of the methods in a .pte.
std::vector<std::string> methods_in(const Source& source);

/// Reads the model called `method`; if that is empty, the only one, or "forward". In a .pt2,
/// "model" comes before that.
SourceProgram read_program(Source source, const std::string& method);

}  // namespace pumice
