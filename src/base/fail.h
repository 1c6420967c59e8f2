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

}  // namespace pumice
