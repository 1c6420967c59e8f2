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
/// inside `file`, or inside the .ptd files beside `path`.
SourceProgram read_pte(const Bytes& file, const std::filesystem::path& path = {},
                       const std::string& name = {});

}  // namespace pumice
