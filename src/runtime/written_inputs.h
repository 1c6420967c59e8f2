// Inputs that a model writes in place. It computes on values, and they are written back last.
#pragma once

#include <span>

#include "compiler/executable.h"

namespace pumice {

/// Whether any element of one is an element of the other. Those with no data have none.
bool share_memory(const Array& a, const Array& b);
bool overlaps_itself(const Array& array);

/// Refuses a call in which a written input shares memory with another input or with itself, since
/// the model was exported for tensors that are apart.
void check_written_inputs(const Executable& executable, std::span<const Array> inputs);

/// What a call has made of one of the caller's arrays.
class WriteBack {
 public:
  /// `before` is a copy of `input` as the call saw it. It and `after` are in the model's dtype,
  /// which need not be that of `input`.
  WriteBack(const Array& input, const Array& before, const Array& after);
  /// For all the elements.
  WriteBack(const Array& output, const Array& value);

  /// Leaves the elements that did not change alone, so that a conversion does not round them, and
  /// what another thread has written to them stays.
  void apply() noexcept;

 private:
  Array target_;
  Array before_;  // with no data, if all are written
  Array after_;
  Extents position_;  // so that `apply` allocates nothing
};

}  // namespace pumice
