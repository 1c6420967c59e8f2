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
  /// The payloads that it writes to.
  std::vector<StoredArray> written;
  /// Why each op that is needed and could not be lowered was not, by its position.
  std::map<int, std::string> unsupported;
};

/// Turns ATen calls into a functional graph of primitives, each of which records its one op.
/// The payloads that it writes to become state, and so do those in `written_elsewhere`.
Lowered lower(const SourceProgram& program, const std::vector<StoredArray>& written_elsewhere = {});

}  // namespace pumice::ops
