// What a classifier's numbers mean, as far as its graph says.
#pragma once

#include <cstddef>
#include <cstdint>

#include "compiler/executable.h"

namespace pumice::cli {

enum class Scores : uint8_t {
  Unknown,
  Logits,  // from a layer with weights, through nothing but scaling, pooling and the like
  Probabilities,
  LogProbabilities,
  // Cosines become logits only once they are scaled. The other two are steps on the way to them.
  Cosines,
  Lengths,
  UnitVectors,
};

Scores scores_of(const Executable& executable, size_t output);

}  // namespace pumice::cli
