#pragma once

#include <string>
#include <vector>

#include "frontends/source.h"
#include "ir/source.h"

namespace pumice {

/// Whether ExecuTorch wrote this file: a program, or something that is mistaken for one.
bool is_executorch_file(const Blob& file);

std::vector<std::string> pte_method_names(const Blob& file);

/// Reads the method called `name`; if that is empty, "forward" or else the only one. Weights stay
/// inside the model, or inside .ptd files, which are added to `source`.
SourceProgram read_pte(Source& source, const std::string& name);

}  // namespace pumice
