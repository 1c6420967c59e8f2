// How a struct lists its fields, once, for whatever writes, reads or adds them up.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

/// Defines `for_each_field`, which calls `visit(name, member)` in the order that documents have.
#define PUMICE_FIELDS(...)                                              \
  void for_each_field(const auto& visit) {                              \
    ::pumice::reports::visit_members(visit, #__VA_ARGS__, __VA_ARGS__); \
  }                                                                     \
  void for_each_field(const auto& visit) const {                        \
    ::pumice::reports::visit_members(visit, #__VA_ARGS__, __VA_ARGS__); \
  }

/// The same after the fields of `Base`, for a struct that is written and never read.
#define PUMICE_MORE_FIELDS(Base, ...)                                   \
  void for_each_field(const auto& visit) const {                        \
    Base::for_each_field(visit);                                        \
    ::pumice::reports::visit_members(visit, #__VA_ARGS__, __VA_ARGS__); \
  }

namespace pumice::reports {

/// A field that is null when it is empty. A plain `std::optional` is then left out.
template <typename T>
struct Nullable : std::optional<T> {
  using std::optional<T>::optional;
};

/// What reports call a value of an enum. `words_of`, beside the enum, lists them in its order.
template <typename Enum>
const char* word_for(Enum value) {
  return words_of(value).at(static_cast<size_t>(value));
}

/// Removes the first of names that commas part, and gives it.
std::string_view take_name(std::string_view& names);

void visit_members(const auto& visit, std::string_view names, auto&... members) {
  (visit(take_name(names), members), ...);
}

/// The names and values of a struct whose fields are all whole numbers.
std::vector<std::pair<std::string_view, int64_t>> amounts_of(const auto& record) {
  std::vector<std::pair<std::string_view, int64_t>> amounts;
  record.for_each_field(
      [&](std::string_view name, int64_t amount) { amounts.emplace_back(name, amount); });
  return amounts;
}

}  // namespace pumice::reports
