// Inputs that a model writes in place. It computes on values, and they are written back last.
#pragma once

#include <span>

#include "compiler/executable.h"

namespace pumice {

/// Refuses a call in which a written input shares memory with another input or with itself, since
/// the model was exported for tensors that are apart.
void check_written_inputs(const Executable& executable, std::span<const Array> inputs);

/// What a call has made of one input.
class WriteBack {
 public:
  /// `before` is a copy of `input` as the call saw it. It and `after` are in the model's dtype,
  /// which need not be that of `input`.
  WriteBack(const Array& input, const Array& before, const Array& after);

  /// Leaves the elements that did not change alone, so that a conversion does not round them, and
  /// what another thread has written to them stays.
  void apply() noexcept;

 private:
  Array input_;
  Array before_;
  Array after_;
  Extents position_;  // so that `apply` allocates nothing
};

}  // namespace pumice
