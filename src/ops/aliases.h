#pragma once

#include <vector>

#include "ir/value.h"

namespace pumice::ops {

/// How one tensor shows in another that has its memory, where that is no matter of positions.
struct Lens {
  std::function<Value(Value)> forward;
  std::function<Value(Value)> backward;
};

/// Makes PyTorch's shared, mutable memory functional. A tensor is either memory of its own or a
/// view of another tensor; a write makes a new value for the memory, which every view then sees.
class Aliases {
 public:
  using Handle = int;

  Handle fresh(Value value);
  /// `result` as a view of `source` if only views lead from one to the other, and fresh if not.
  Handle derive(Handle source, Value result);
  /// The same for `result`, which `lens` has made of `source`.
  Handle derive(Handle source, Value result, Lens lens);
  Value read(Handle tensor);
  void write(Handle tensor, Value value);
  bool was_written(Handle tensor) const { return entries_[entries_[tensor].root].version > 0; }

 private:
  struct Entry {
    Handle root;
    Handle parent;
    Value value;  // for a view, as of `version`
    int version;
    std::optional<Lens> lens;
  };
  std::vector<Entry> entries_;
};

/// The elements of the vector `memory` that these strides reach. If they nest, it can be written.
Value strided_view(Value memory, const Shape& shape, const Shape& strides, const Expr& offset);

/// `base`, with `update` in place of `window`, which is a view of it.
Value overwrite(Value base, Value window, Value update);
/// The same value as `selection`. If that is PyTorch's decomposition of `select_scatter`, a Where
/// whose condition is that a position equals a number, it may become a scatter, as in `overwrite`.
Value as_overwrite(Value selection);

}  // namespace pumice::ops
