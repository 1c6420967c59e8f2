#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/source.h"

namespace pumice::ops {

struct Lowered {
  /// Its outputs are the user's, then the new value of each of `mutated_inputs`.
  Graph graph;
  std::vector<int> mutated_inputs;
  /// Why each op that is needed and could not be lowered was not, by its position.
  std::map<int, std::string> unsupported;
};

/// Turns ATen calls into a functional graph of primitives, each of which records its one op.
Lowered lower(const SourceProgram& program);

}  // namespace pumice::ops
