#include "runtime/tuning_file.h"

#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/cache.h"
#include "base/os/output_file.h"
#include "base/os/paths.h"
#include "runtime/devices.h"

namespace pumice {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Tile, threads, rows, columns, depth, row_units,
                                                column_units, depth_units, prefetch, copies, passes,
                                                in_fragments, shares_operands, is_vector)

namespace {

constexpr int kFormatVersion = 1;

std::string key_of(const DeviceProfile& profile) {
  return fmt::format("{}, {} {}", profile.name, profile.driver, profile.driver_version);
}

struct Damaged : Error {
  using Error::Error;
};

constexpr const char* kNoTuning = "/dev/null";

nlohmann::json read_document(const std::filesystem::path& path) {
  try {
    nlohmann::json document = nlohmann::json::parse(read_file(path).text());
    if (document.at("format_version").get<int>() > kFormatVersion)
      fail("{} is from a later release", utf8(path));
    std::ignore = document.at("devices").get<std::map<std::string, TunedTiles>>();
    return document;
  } catch (const nlohmann::json::exception& error) {
    fail<Damaged>("{} is not a tuning file: {}", utf8(path), error.what());
  }
}

// The one in the cache is started anew if it is damaged. The user's own may be any other file.
nlohmann::json document_to_add_to(const Options& options) {
  try {
    std::error_code ignored;
    if (std::filesystem::exists(tuning_path(options), ignored))
      return read_document(tuning_path(options));
  } catch (const Damaged&) {
    if (!options.tuning.empty()) throw;
  }
  return {{"format_version", kFormatVersion}, {"devices", nlohmann::json::object()}};
}

}  // namespace

std::filesystem::path tuning_path(const Options& options) {
  return options.tuning.empty() ? cache_root() / "tuning.json" : utf8_path(options.tuning);
}

TunedTiles read_tuning(const Options& options, const DeviceProfile& profile) {
  std::error_code ignored;
  if (options.tuning == kNoTuning) return {};
  if (options.tuning.empty() && !std::filesystem::exists(tuning_path(options), ignored)) return {};
  try {
    return read_document(tuning_path(options)).at("devices").value(key_of(profile), TunedTiles());
  } catch (const Error& error) {
    if (!options.tuning.empty()) throw;
    note(options, fmt::format("no tuning is used: {}", error.what()));
    return {};
  }
}

Options prepare_tuning(Options options) {
  std::ignore = document_to_add_to(options);
  const std::filesystem::path path = tuning_path(options);
  if (options.tuning.empty()) os::create_private_folder(path.parent_path());
  std::error_code reported_next;
  std::filesystem::create_directories(path.parent_path(), reported_next);
  os::require_writable(path);
  if (!std::filesystem::exists(path)) options.tuning = kNoTuning;
  return options;
}

void save_tuning(const Options& options, const DeviceProfile& profile, const TunedTiles& tiles) {
  nlohmann::json document = document_to_add_to(options);
  for (const auto& [problem, tile] : tiles) document["devices"][key_of(profile)][problem] = tile;
  os::write_file(tuning_path(options), {document.dump(1), "\n"},
                 options.tuning.empty() ? os::Purpose::Cache : os::Purpose::UserFile);
}

}  // namespace pumice
