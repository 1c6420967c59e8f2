// Other values for some weights, in all that has been made of them.
#pragma once

#include "compiler/executable.h"

namespace pumice {

/// Stored arrays, each with the one of the same dtype and shape that takes its place.
class Replacements {
 public:
  void add(const StoredArray& old, const StoredArray& next);
  /// Null if it stays.
  const StoredArray* find(const StoredArray& old) const;

 private:
  std::multimap<Blob::Place, std::pair<StoredArray, StoredArray>> pairs_;
};

SourceProgram replace_weights(SourceProgram program, const Replacements& replacements);
/// With the same kernels, and every weight in the same place. Nothing if those were chosen for the
/// values of a weight, or if the body of a loop holds one.
std::optional<Executable> replace_weights(const Executable& executable,
                                          const Replacements& replacements);

/// For each node, whether it is a constant whose value changes.
std::vector<bool> find_changed_constants(const Graph& graph, const Replacements& replacements);

}  // namespace pumice
