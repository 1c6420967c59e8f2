#pragma once

#include "compiler/passes/passes.h"
#include "ir/source.h"
#include "pumice/options.h"

namespace pumice {

/// What `options` ask of how the numbers of these ops are stored.
passes::Settings storage_for(const std::vector<SourceOp>& ops, const Options& options,
                             std::vector<std::string>& notes);

}  // namespace pumice
