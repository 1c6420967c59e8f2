#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/source.h"

namespace pumice::ops {

struct Lowered {
  /// Its outputs are the user's, then the new value of each of `mutated_inputs`.
  Graph graph;
  std::vector<int> mutated_inputs;
  /// The positions of the outputs that stand for complex tensors.
  std::set<size_t> complex_outputs;
  /// The payloads that it writes to.
  std::vector<StoredArray> written;
  /// Why each op that is needed and could not be lowered was not, by its position.
  std::map<int, std::string> unsupported;
  /// For the user.
  std::vector<std::string> notes;

  bool draws() const { return graph.random_key != kNoNode; }
};

/// Turns ATen calls into a functional graph of primitives, each of which records its one op.
/// The payloads that it writes to become state, and so do those in `written_elsewhere`.
Lowered lower(const SourceProgram& program, const std::vector<StoredArray>& written_elsewhere = {});

}  // namespace pumice::ops
