#pragma once

#include <array>

#include "base/bytes.h"

namespace pumice {

/// Host memory for one large result, which is used again once its owner has let go of it. Fresh
/// pages take several times as long to fault in as to fill.
class ResultMemory {
 public:
  Bytes take(size_t bytes);

 private:
  // A caller mostly holds one result until it has the next. Latest first.
  std::array<Bytes, 2> blocks_;
};

}  // namespace pumice
