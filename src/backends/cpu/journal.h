#pragma once

#include <set>

#include "ir/graph.h"

namespace pumice::cpu {

/// Lets scatters write into a state where it lies, and keeps what they overwrite.
class Journal {
 public:
  explicit Journal(const Graph& graph);

  /// Whether nothing but one scatter reads `id`, which is a state or such a scatter into one.
  bool may_overwrite(NodeId id) const { return writable_.contains(id); }
  /// These elements of `target`, which is dense, are about to be written.
  void save(const Array& target, Extents offsets);
  /// Takes all the writes back, or else makes them again.
  void reverse() noexcept;
  void clear() noexcept { entries_.clear(); }

 private:
  struct Entry {
    Array target;
    Extents offsets;
    std::vector<std::byte> saved;
    std::vector<std::byte> spare;  // so that taking a call back allocates nothing

    void read_into(std::vector<std::byte>& elements) const;
  };

  std::set<NodeId> writable_;
  std::vector<Entry> entries_;
};

}  // namespace pumice::cpu
