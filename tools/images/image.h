// A picture, made into one of a model's inputs.
#pragma once

#include <string>
#include <vector>

#include "ir/source.h"
#include "tools/images/picture.h"

namespace pumice::cli {

/// What is 0 or empty was not given, and follows from the model's input.
struct Preprocessing {
  int resize = 0;
  int crop = 0;
  std::vector<float> mean;
  std::vector<float> deviation;
};

struct PreparedImage {
  Array array;
  /// What was done to it, for a note.
  std::string description;
};

/// The shape that `picture` has as `input`, if it keeps its size. Fails if that takes no image.
Extents own_shape(const Picture& picture, const UserInput& input);

/// Resizes its shorter side, crops its centre and normalises it. Unless `settings` ask for it,
/// there is no resizing or cropping if it has the example's size, or if the model `takes_own_size`.
PreparedImage prepare_image(const Picture& picture, const UserInput& input,
                            const Preprocessing& settings, bool takes_own_size);

}  // namespace pumice::cli
