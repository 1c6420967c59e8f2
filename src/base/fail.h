#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "pumice/error.h"

namespace pumice {

template <typename Failure = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Failure(fmt::format(message, std::forward<Args>(args)...));
}

/// Runs `step`, and puts the file's name before any error that it raises.
template <typename Step>
auto naming_file(const std::string& name, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    fail("{}: {}", name, error.what());
  }
}

}  // namespace pumice
