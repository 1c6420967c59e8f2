#pragma once

#include <nlohmann/json.hpp>

#include "ir/source.h"

namespace pumice::reports {

using Json = nlohmann::ordered_json;

/// Bytes that are not UTF-8, as a file's name may have, are replaced.
inline std::string dump(const Json& document, int indent = 2) {
  return document.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// To six digits, which is more than any measurement has.
double rounded(double measured);

/// A row for each object in `records`. Text stays text in a spreadsheet.
std::string format_csv(const Json& records, const std::vector<std::string>& columns);

/// For saving: each absolute path in `document` is cut to its last part.
Json without_folders(Json document);

/// An HTML page, with `data` in the script element that holds `placeholder`.
std::string fill_page(std::string page, std::string_view placeholder, const Json& data);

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
