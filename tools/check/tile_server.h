// What benchmarks/fit_costs.py talks to, so that it fits the very estimates that the compiler uses.
//
// Each line is JSON. The first is {"format_version", "profile", "problems": [{"name", "tiles"}]},
// where "tiles" is a count. A tile's number is its rank under the profile's costs. Then each
// request gets a list, with an entry for each problem:
//
//   {"costs": {...}, "most": N, "among": [null or numbers, ...]}  the first N under these costs
//   {"time": [null or number, ...]}  microseconds; no list but null if the model's result is wrong
#pragma once

#include <iosfwd>

#include "tools/check/tile_timer.h"

namespace pumice::reports {

/// Answers until `requests` ends.
void serve_tiles(TileTimer& timer, std::istream& requests, std::ostream& replies);
/// The same with no device, so it only ranks.
void serve_tiles(const Executable& executable, std::istream& requests, std::ostream& replies);

}  // namespace pumice::reports
