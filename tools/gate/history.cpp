#include "tools/gate/history.h"

#include "base/bytes.h"
#include "base/os/output_file.h"
#include "embedded_trend_page.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "tools/gate/setup.h"

namespace pumice::perf {
namespace {

constexpr int kHistoryVersion = 1;

// Its first line may itself have been cut short.
void check_is_history(const std::filesystem::path& path, std::string_view text) {
  constexpr std::string_view kOpening = R"({"format_version":)";
  text.remove_prefix(std::min(text.find_first_not_of("\r\n"), text.size()));
  const std::string_view first = text.substr(0, text.find('\n'));
  const Json run = Json::parse(first, nullptr, false);
  const bool is_torn =
      run.is_discarded() && (first.starts_with(kOpening) || kOpening.starts_with(first));
  // A document that is laid out over many lines opens with a lone brace too.
  if (run.contains("models") || (is_torn && !text.starts_with("{\n "))) return;
  fail("{} is not a history, which has one line of JSON for each run", path.string());
}

os::LogFile open_history(const std::filesystem::path& path) {
  os::LogFile file(path);
  check_is_history(path, read_file(path).text());
  return file;
}

class TrendReader {
 public:
  void add_run(const Json& run) {
    // All are read first, since a fault skips the whole line.
    std::vector<std::tuple<Json, Setup, Json>> points;
    for (const Json& model : run.at("models")) {
      if (has_failed(model)) continue;
      Json point{{"date", run.at("date").get<std::string>()},
                 {"commit", run.at("commit").get<std::string>()}};
      for (const TimeMetric& metric : kTimes) {
        if (model.contains(metric.name)) point[metric.name] = model[metric.name].get<double>();
      }
      for (const char* name : kCounters) point[name] = model.at("counters").at(name).get<int64_t>();
      points.emplace_back(Json{{"name", model.at("name").get<std::string>()},
                               {"architecture", model.at("architecture").get<std::string>()},
                               {"device", model.at("device").at("name").get<std::string>()},
                               {"margin", model.at("margin").get<double>()}},
                          setup_of(run, model), point);
    }
    for (const auto& [heading, setup, point] : points) {
      Json& series = series_[{heading["name"], heading["architecture"], heading["device"]}][setup];
      series.update(heading);
      series["runs"].push_back(point);
    }
  }

  Json finish() {
    Json all = Json::array();
    for (auto& [subject, by_setup] : series_) {
      for (auto& [setup, series] : by_setup) {
        series["setup"] = setup;
        series["variant"] = variant_of(setup, by_setup);
        series["changes"] = changes_in(series["runs"], series["margin"]);
        all.push_back(series);
      }
    }
    return all;
  }

 private:
  // The part of a setup that tells it from the others.
  static std::string variant_of(const Setup& setup, const std::map<Setup, Json>& all) {
    std::vector<std::string> words;
    for (const auto& entry : setup) {
      const auto shares = [&](const auto& other) {
        return std::ranges::count(other.first, entry) != 0;
      };
      if (!std::ranges::all_of(all, shares)) words.push_back(entry.first + "=" + entry.second);
    }
    return fmt::to_string(fmt::join(words, " "));
  }

  static Json changes_in(const Json& runs, double margin) {
    Json changes = Json::array();
    const auto add = [&](size_t run, const char* metric, const Json& before, const Json& after) {
      changes.push_back({{"run", run}, {"metric", metric}, {"before", before}, {"after", after}});
    };
    for (const TimeMetric& metric : kTimes) {
      std::vector<size_t> timed;
      std::vector<double> times;
      for (size_t run = 0; run < runs.size(); ++run) {
        if (!runs[run].contains(metric.name)) continue;
        timed.push_back(run);
        times.push_back(runs[run][metric.name]);
      }
      for (const auto& [position, before, after] : change_points(times, margin))
        add(timed[position], metric.name, reports::rounded(before), reports::rounded(after));
    }
    for (size_t run = 1; run < runs.size(); ++run) {
      for (const char* name : kCounters) {
        if (runs[run][name] != runs[run - 1][name])
          add(run, name, runs[run - 1][name], runs[run][name]);
      }
    }
    std::ranges::stable_sort(changes.get_ref<Json::array_t&>(), {},
                             [](const Json& change) { return change["run"].get<size_t>(); });
    return changes;
  }

  std::map<std::array<std::string, 3>, std::map<Setup, Json>> series_;
};

}  // namespace

void prepare_history(const std::filesystem::path& path) { open_history(path); }

void append_to_history(const std::filesystem::path& path, const Json& results) {
  Json run{{"format_version", kHistoryVersion}};
  for (const char* key : kProvenance) run[key] = results[key];
  run["models"] = reports::without_folders(results["models"]);
  for (Json& model : run["models"]) {
    for (const char* bulk : {"kernels", "samples_ms", "device_samples_ms", "samples_per_process"})
      model.erase(bulk);
  }
  os::LogFile file = open_history(path);
  const Bytes earlier = read_file(path);
  const bool is_torn = !earlier.text().empty() && !earlier.text().ends_with('\n');
  file.append((is_torn ? "\n" : "") + reports::dump(run, -1) + "\n");
}

Json read_trend(const std::filesystem::path& path) {
  const Bytes file = read_file(path);
  check_is_history(path, file.text());
  std::istringstream lines{std::string(file.text())};
  TrendReader reader;
  size_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \r") == std::string::npos) continue;
    try {
      const Json run = Json::parse(line);
      check_version(run, kHistoryVersion);
      reader.add_run(run);
    } catch (const Json::exception&) {
      note({}, fmt::format("{}, line {} is incomplete, and is skipped", path.string(), number));
    } catch (const Error& error) {
      fail("{}, line {}: {}", path.string(), number, error.what());
    }
  }
  return {
      {"format_version", kHistoryVersion}, {"file", path.string()}, {"series", reader.finish()}};
}

std::string trend_text(const Json& trend) {
  std::string text;
  for (const Json& series : trend["series"]) {
    const Json& runs = series["runs"];
    const auto variant = series["variant"].get<std::string>();
    text += reports::printable(
        fmt::format("{} ({}){}: {} run{}{}", label_of(series), series["device"].get<std::string>(),
                    variant.empty() ? "" : " with " + variant, runs.size(),
                    runs.size() == 1 ? "" : "s", series["changes"].empty() ? ", no change" : ""));
    std::vector<reports::Row> rows;
    for (const Json& change : series["changes"]) {
      const Json& run = runs[change["run"].get<size_t>()];
      rows.push_back({run["date"], run["commit"], change["metric"], change["before"].dump(), "to",
                      change["after"].dump()});
    }
    text += "\n" + reports::format_table(rows, "lllrlr", 2);
  }
  return text.empty() ? "There are no results yet.\n" : text;
}

std::string trend_page(const Json& trend) {
  return reports::fill_page(embedded::trend_page, "TREND_JSON", trend);
}

}  // namespace pumice::perf
