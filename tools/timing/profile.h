#pragma once

#include "reports/json.h"
#include "runtime/session.h"

namespace pumice::perf {

using reports::Json;

struct Profile {
  Json document;  // docs/json.md has its schema
  Json trace;     // of one typical call, in the Trace Event format that Perfetto opens
  Json plan;      // with the time of each op
};

/// Samples calls for about `seconds`. Resets the session's state.
Profile profile(Session& session, std::span<const Array> inputs, double seconds,
                bool measure_ceilings_again);

/// Each table is cut to its `most_rows` slowest; 0 keeps all.
std::string profile_text(const Json& document, size_t most_rows);
std::string profile_csv(const Json& document);

}  // namespace pumice::perf
