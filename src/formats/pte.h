#pragma once

#include <string>
#include <vector>

#include "formats/bytes.h"
#include "ir/source.h"

namespace pumice {

/// Whether ExecuTorch wrote this file: a program, or something that is mistaken for one.
bool is_executorch_file(const Bytes& file);

std::vector<std::string> pte_method_names(const Bytes& file);

/// Reads the method called `name`; if that is empty, "forward" or else the only one. Weights stay
/// inside `file`, or inside .ptd files, which are added to `source`. That is null if `file` lies in
/// no folder.
SourceProgram read_pte(const Bytes& file, Source* source, const std::string& name);

}  // namespace pumice
