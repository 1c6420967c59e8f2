// A size that depends on data is known only between two stages of a call, when memory has long been
// planned. So it is planned for what earlier calls measured, and a call that outgrows that starts
// over.
#pragma once

#include "compiler/executable.h"

namespace pumice {

/// The call is to be taken back and made again.
class OutOfRoom : public std::exception {};

class ExpectedSizes {
 public:
  explicit ExpectedSizes(const Executable& executable);

  /// What to plan for. `sizes` are those that the host knows before the first stage.
  Sizes for_call(Sizes sizes) const;
  /// Makes room for the sizes that are known before `stage`, for which a plan had none.
  void grow(const Sizes& sizes, int stage);
  /// Gives up the room to spare, after a plan was too large. False if there was none.
  bool tighten();
  /// As before the first call.
  void forget();

 private:
  double bytes_at(const Sizes& sizes) const;

  const Executable& executable_;
  std::vector<int> stages_;  // before which each is known
  Sizes expected_;
  Sizes needed_;  // by the last call that had to grow
};

}  // namespace pumice
