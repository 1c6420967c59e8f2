#pragma once

#include "runtime/session.h"

namespace pumice::reports {

struct TuneResult {
  TunedTiles winners;
  int tried = 0;
  int rounds_discarded = 0;  // for a wrong result, or a tile that did not compile
  /// The device's time for one call.
  double microseconds_before = 0;
  double microseconds_after = 0;
};

/// Times other tiles for each kernel until `seconds` have passed. `on_round` gets the progress.
TuneResult tune(Session& session, std::span<const Array> inputs, double seconds,
                const std::function<void(const TuneResult&)>& on_round);

}  // namespace pumice::reports
