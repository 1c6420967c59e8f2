// The names of a classifier's classes, and its best five.
#pragma once

#include <string>
#include <vector>

#include "compiler/executable.h"

namespace pumice::cli {

class Labels {
 public:
  /// UTF-8 text, with one on each line.
  explicit Labels(std::string path);

  /// For each row of the first output that has a score for each label. They are percentages only
  /// if the model's graph or the numbers themselves show what the probabilities are.
  std::string top_five(const Executable& executable, const std::vector<Tensor>& outputs) const;

 private:
  std::string path_;
  std::vector<std::string> names_;
};

}  // namespace pumice::cli
