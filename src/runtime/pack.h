#pragma once

#include "base/os/output_file.h"
#include "frontends/source.h"
#include "pumice/options.h"

namespace pumice {

/// Writes all the methods of `source` as one file, with their weights rounded as `options` say. It
/// needs no device. Gives the file's size.
uint64_t pack(const Source& source, const Options& options, const std::filesystem::path& path,
              os::Purpose purpose = os::Purpose::UserFile);

}  // namespace pumice
