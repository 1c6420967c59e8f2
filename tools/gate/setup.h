// What makes two measurements of one model on one device unlike.
#pragma once

#include "tools/gate/results.h"

namespace pumice::perf {

using Setup = std::map<std::string, std::string>;

/// The options that bear on the work, leaving out any that has its default value.
Setup setup_of(const OptionTexts& options);
/// A plan names no device that it ran on, so only this tells whether it was for the CPU.
std::string units_of_plan(const OptionTexts& options);
/// Those of a measured model, with its batch, its type of file and the kind of build of its `run`.
Setup setup_of(const Provenance& run, const ModelResult& model);

/// Phrases such as "weights is int4, not the default".
std::vector<std::string> differences(const Setup& before, const Setup& after);
/// The same for two measured models, and their inputs. What either does not record is left out.
std::vector<std::string> differences(const Provenance& earlier_run, const ModelResult& before,
                                     const Provenance& later_run, const ModelResult& after);

}  // namespace pumice::perf
