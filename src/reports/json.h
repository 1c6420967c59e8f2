#pragma once

#include <nlohmann/json.hpp>

#include "ir/source.h"

namespace pumice::reports {

using Json = nlohmann::ordered_json;

/// Bytes that are not UTF-8, as a file's name may have, are replaced.
inline std::string dump(const Json& document, int indent = 2) {
  return document.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// What every report says of a source op.
inline Json identity_of(const SourceOp& op) {
  const Module module = op.modules.empty() ? Module() : op.modules.back();
  return {{"name", op.name},
          {"op", op.target},
          {"module_path", module.path},
          {"module_type", module.type},
          {"source", op.location}};
}

}  // namespace pumice::reports
