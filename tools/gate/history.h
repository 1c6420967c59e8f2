// A history has one line of JSON for each run. docs/json.md has its schema, and a trend's.
#pragma once

#include "tools/gate/results.h"

namespace pumice::perf {

/// Creates the file if need be. Throws if it cannot be written, or holds something else.
void prepare_history(const std::filesystem::path& path);

/// Never touches earlier lines, so a kill can only cut this one short, and readers skip that.
void append_to_history(const std::filesystem::path& path, const Json& results);

/// A series for each model, device and setup, with its change points.
Json read_trend(const std::filesystem::path& path);
std::string trend_text(const Json& trend);
std::string trend_page(const Json& trend);

}  // namespace pumice::perf
