#pragma once

#include <string_view>

namespace pumice {

/// Whether `glob` matches the dotted `path`, or a path that it is under. As in a shell, there are
/// `*`, `?`, `[a-z]`, `[!a-z]` and `\`, and none of them reaches beyond a segment.
bool matches_glob(std::string_view glob, std::string_view path);

}  // namespace pumice
