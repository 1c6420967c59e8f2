#pragma once

#include <string>

namespace pumice {

/// GLSL, and what its pipeline needs. Nothing from a model file is in it but numbers.
struct Shader {
  std::string source;
  int bindings = 0;
  int push_constant_bytes = 0;
  int subgroup_size = 0;  // 0 if any will do
  bool uses_matrix_units = false;
};

}  // namespace pumice
