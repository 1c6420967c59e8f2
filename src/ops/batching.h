// Work that was lowered for one slice becomes work on all of them, with one more axis in front.
#pragma once

#include <map>

#include "ir/value.h"

namespace pumice::ops {

class Batcher {
 public:
  /// Adds nodes to `target`, which may be `source` itself. With `needs_new_draws`, each slice must
  /// have random numbers of its own.
  Batcher(const Graph& source, Graph& target, Expr count, bool needs_new_draws = false);

  /// `value` stands for the node `id`: for each slice if `is_stacked`, and otherwise for all.
  void bind(NodeId id, Value value, bool is_stacked);
  /// The node's value for each slice.
  Value stacked(NodeId id);
  /// Has the assertions that were made since it was opened hold for each slice.
  void close();

 private:
  struct Known {
    Value value;
    bool is_stacked;
  };
  const Known& known(NodeId id);
  Known convert(const Node& node);
  Value as_stacked(const Known& x) const;
  Value batch(const Node& node, const std::vector<Known>& inputs) const;

  const Graph* source_;
  Graph* target_;
  Expr count_;
  bool needs_new_draws_;
  NodeId first_;  // nodes before it are the same for all slices
  size_t first_assertion_;
  std::map<NodeId, Known> known_;
};

bool can_batch(const Graph& body);
/// The outputs of `body` for `count` slices. The first `sliced` operands have that axis in front.
Values run_batched(const Graph& body, const Values& operands, size_t sliced, const Expr& count);

}  // namespace pumice::ops
