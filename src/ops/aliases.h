#pragma once

#include <vector>

#include "ir/value.h"

namespace pumice::ops {

/// Makes PyTorch's shared, mutable memory functional. A tensor is either memory of its own or a
/// view of another tensor; a write makes a new value for the memory, which every view then sees.
class Aliases {
 public:
  using Handle = int;

  Handle fresh(Value value);
  /// `result` as a view of `source` if only views lead from one to the other, and fresh if not.
  Handle derive(Handle source, Value result);
  Value read(Handle tensor);
  void write(Handle tensor, Value value);
  bool was_written(Handle tensor) const { return entries_[entries_[tensor].root].version > 0; }

 private:
  struct Entry {
    Handle root;
    Handle parent;
    Value value;  // for a view, as of `version`
    int version;
  };
  std::vector<Entry> entries_;
};

/// `base`, with `update` in place of `window`, which is a view of it.
Value overwrite(Value base, Value window, Value update);
/// The same value as `selection`. If that is PyTorch's decomposition of `select_scatter`, a Where
/// whose condition is that a position equals a number, it may become a scatter, as in `overwrite`.
Value as_overwrite(Value selection);

}  // namespace pumice::ops
