#pragma once

#include "compiler/passes/passes.h"
#include "ir/source.h"
#include "pumice/options.h"

namespace pumice {

/// What `options` ask of how the numbers of these ops are stored.
passes::Settings storage_for(const std::vector<SourceOp>& ops, const Options& options,
                             std::vector<std::string>& notes);

/// Gives `options` those that a file was packed with, if it was. Says so if they asked for others.
std::optional<std::string> adopt_packing(const PackedWith& packed, Options& options);

}  // namespace pumice
