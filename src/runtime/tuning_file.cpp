#include "runtime/tuning_file.h"

#include <nlohmann/json.hpp>

#include "formats/bytes.h"
#include "runtime/devices.h"
#include "vulkan/disk_cache.h"

namespace pumice {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Tile, threads, rows, columns, depth, row_units,
                                                column_units, depth_units, prefetch, copies, passes,
                                                in_fragments)

namespace {

constexpr int kFormatVersion = 1;

std::string key_of(const DeviceProfile& profile) {
  return fmt::format("{}, {} {}", profile.name, profile.driver, profile.driver_version);
}

nlohmann::json read_document(const std::filesystem::path& path) {
  try {
    nlohmann::json document = nlohmann::json::parse(map_file(path).text());
    if (document.at("format_version").get<int>() > kFormatVersion)
      fail("{} is from a later release", path.string());
    std::ignore = document.at("devices").get<std::map<std::string, TunedTiles>>();
    return document;
  } catch (const nlohmann::json::exception& error) {
    fail("{} is not a tuning file: {}", path.string(), error.what());
  }
}

}  // namespace

std::optional<Tile> tuned_tile(const TunedTiles& tiles, const Problem& problem) {
  const std::string name = name_of(problem);
  for (const std::string& key : {name, name.substr(0, name.find(';'))}) {
    if (tiles.contains(key)) return tiles.at(key);
  }
  return std::nullopt;
}

std::filesystem::path tuning_path(const Options& options) {
  return options.tuning.empty() ? vulkan::cache_directory() / "tuning.json"
                                : std::filesystem::path(options.tuning);
}

TunedTiles read_tuning(const Options& options, const DeviceProfile& profile) {
  std::error_code ignored;
  if (options.tuning.empty() && !std::filesystem::exists(tuning_path(options), ignored)) return {};
  try {
    return read_document(tuning_path(options)).at("devices").value(key_of(profile), TunedTiles());
  } catch (const Error& error) {
    if (!options.tuning.empty()) throw;
    note(options, fmt::format("no tuning is used: {}", error.what()));
    return {};
  }
}

void save_tuning(const std::filesystem::path& path, const DeviceProfile& profile,
                 const TunedTiles& tiles) {
  std::error_code ignored;
  nlohmann::json document = {{"format_version", kFormatVersion},
                             {"devices", nlohmann::json::object()}};
  if (std::filesystem::exists(path, ignored)) document = read_document(path);
  for (const auto& [problem, tile] : tiles) document["devices"][key_of(profile)][problem] = tile;
  std::filesystem::create_directories(path.parent_path(), ignored);
  write_file(path, {document.dump(1), "\n"});
}

}  // namespace pumice
