#pragma once

#include <string>
#include <vector>

#include "base/blob.h"
#include "ir/source.h"

namespace pumice {

/// The names of the models in a file written by `torch.export.save` or `package_pt2`.
std::vector<std::string> pt2_model_names(const Blob& file);

/// Reads the model called `name`; if that is empty, the only one. Weights stay inside `file`.
SourceProgram read_pt2(const Blob& file, const std::string& name = {});

/// A model's JSON by itself. Its weights keep no names, so methods share them only by identity.
SourceProgram read_pt2_description(std::string_view description,
                                   const std::map<std::string, StoredArray>& weights);

}  // namespace pumice
