#pragma once

#include <vector>

#include "base/bytes.h"
#include "ir/source.h"

namespace pumice::cli {

/// Sizes of 0 follow from the model's input.
struct Preprocessing {
  int resize = 0;
  int crop = 0;
  std::vector<float> mean;
  std::vector<float> deviation;
};

bool is_image(const Bytes& file);

/// Decodes a JPEG or PNG, resizes its shorter side, crops its centre and normalises it.
Array read_image(const Bytes& file, const UserInput& input, const Preprocessing& settings);

}  // namespace pumice::cli
