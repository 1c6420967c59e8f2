// Other values for some weights, in all that has been made of them.
#pragma once

#include <ranges>

#include "compiler/executable.h"

namespace pumice {

/// Stored arrays, each with the one of the same dtype and shape that takes its place.
class Replacements {
 public:
  /// In place of any earlier one for `old`.
  void add(const StoredArray& old, const StoredArray& next);
  /// Null if it stays.
  const StoredArray* find(const StoredArray& old) const;
  const StoredArray& latest(const StoredArray& old) const { return find(old) ? *find(old) : old; }
  auto pairs() const { return std::views::values(pairs_); }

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
