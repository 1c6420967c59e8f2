#pragma once

#include <map>
#include <optional>

#include "kernels/kernel.h"

namespace pumice {

/// Weights and state that have a place already, which a new schedule uses where it needs the same.
class Layout {
 public:
  std::vector<int64_t> weight_allocations;  // their sizes
  std::vector<int64_t> state_allocations;

  /// `buffer` holds a weight or a state of `graph`, which must outlive this.
  void add(const Graph& graph, const Buffer& buffer);
  /// A buffer of the same type and value as `wanted`, which is of `graph`.
  const Buffer* find(const Graph& graph, const Buffer& wanted) const;
  bool empty() const { return entries_.empty(); }

 private:
  std::multimap<Blob::Place, std::pair<const Graph*, Buffer>> entries_;  // by the first bytes read
};

}  // namespace pumice
