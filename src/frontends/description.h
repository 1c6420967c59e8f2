#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace pumice {

/// Parses JSON from a model file. What is beyond a limit is refused before any of it is built.
nlohmann::json parse_description(std::string_view text);

}  // namespace pumice
