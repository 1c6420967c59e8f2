#include "tools/gate/history.h"

#include <algorithm>
#include <sstream>

#include "base/bytes.h"
#include "base/os/output_file.h"
#include "base/os/paths.h"
#include "embedded_trend_page.h"
#include "reports/table.h"
#include "runtime/devices.h"

namespace pumice::perf {
namespace {

// Its first line may itself have been cut short.
void check_is_history(const std::filesystem::path& path, std::string_view text) {
  constexpr std::string_view kOpening = R"({"format_version":)";
  text.remove_prefix(std::min(text.find_first_not_of("\r\n"), text.size()));
  const std::string_view first = text.substr(0, text.find('\n'));
  try {
    if (Document::parse(first).has("models")) return;
  } catch (const reports::Malformed&) {
    const bool is_torn = first.starts_with(kOpening) || kOpening.starts_with(first);
    // A document that is laid out over many lines opens with a lone brace too.
    if (is_torn && !text.starts_with("{\n ")) return;
  }
  fail("{} is not a history, which has one line of JSON for each run", utf8(path));
}

os::LogFile open_history(const std::filesystem::path& path) {
  os::LogFile file(path);
  check_is_history(path, read_file(path).text());
  return file;
}

class TrendReader {
 public:
  void add_run(const Results& run) {
    // All are checked first, since a fault skips the whole line.
    std::ranges::for_each(run.models, require_figures);
    for (const ModelResult& model : run.models) {
      if (has_failed(model)) continue;
      const Setup setup = setup_of(run, model);
      auto& by_setup = series_[{model.name, model.architecture, model.device->name}];
      Series& series = by_setup.try_emplace(setup, Series{model, model.device->name}).first->second;
      series.margin = *model.margin;
      series.runs.push_back({run.date, run.commit, model});
    }
  }

  std::vector<Series> finish() {
    std::vector<Series> all;
    for (auto& [subject, by_setup] : series_) {
      for (auto& [setup, series] : by_setup) {
        series.setup = setup;
        series.variant = variant_of(setup, by_setup);
        series.changes = changes_in(series.runs, series.margin);
        all.push_back(std::move(series));
      }
    }
    return all;
  }

 private:
  // The part of a setup that tells it from the others.
  static std::string variant_of(const Setup& setup, const std::map<Setup, Series>& all) {
    std::vector<std::string> words;
    for (const auto& entry : setup) {
      const auto shares = [&](const auto& other) {
        return std::ranges::count(other.first, entry) != 0;
      };
      if (!std::ranges::all_of(all, shares)) words.push_back(entry.first + "=" + entry.second);
    }
    return fmt::to_string(fmt::join(words, " "));
  }

  static std::vector<TrendChange> changes_in(const std::vector<TrendRun>& runs, double margin) {
    using reports::rounded;
    std::vector<TrendChange> changes;
    for (const TimeMetric& metric : kTimes) {
      std::vector<size_t> timed;
      std::vector<double> times;
      for (size_t run = 0; run < runs.size(); ++run) {
        const std::optional<double>& time = runs[run].model.*metric.median;
        if (!time) continue;
        timed.push_back(run);
        times.push_back(*time);
      }
      for (const auto& [position, before, after] : change_points(times, margin))
        changes.push_back({timed[position], metric.name, rounded(before), rounded(after)});
    }
    for (size_t run = 1; run < runs.size(); ++run) {
      const auto earlier = reports::amounts_of(*runs[run - 1].model.counters);
      for (size_t i = 0;
           const auto& [name, after] : reports::amounts_of(*runs[run].model.counters)) {
        if (const int64_t before = earlier[i++].second; before != after)
          changes.push_back({run, std::string(name), before, after});
      }
    }
    std::ranges::stable_sort(changes, {}, &TrendChange::run);
    return changes;
  }

  std::map<std::array<std::string, 3>, std::map<Setup, Series>> series_;
};

}  // namespace

void prepare_history(const std::filesystem::path& path) { open_history(path); }

void append_to_history(const std::filesystem::path& path, const Results& results) {
  Results run{{provenance_of(results), kHistoryVersion}, results.models};
  for (ModelResult& model : run.models) {
    model.kernels.reset();
    model.samples_per_process.reset();
    for (const TimeMetric& metric : kTimes) (model.*metric.samples).reset();
  }
  os::LogFile file = open_history(path);
  const Bytes earlier = read_file(path);
  const bool is_torn = !earlier.text().empty() && !earlier.text().ends_with('\n');
  file.append((is_torn ? "\n" : "") + Document::of(run).without_folders().on_one_line() + "\n");
}

Trend read_trend(const std::filesystem::path& path) {
  const Bytes file = read_file(path);
  check_is_history(path, file.text());
  std::istringstream lines{std::string(file.text())};
  TrendReader reader;
  size_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \r") == std::string::npos) continue;
    try {
      const Document run = Document::parse(line);
      check_version(run, kHistoryVersion);
      reader.add_run(run.as<Results>());
    } catch (const reports::Malformed&) {
      note({}, fmt::format("{}, line {} is incomplete, and is skipped", utf8(path), number));
    } catch (const Error& error) {
      fail("{}, line {}: {}", utf8(path), number, error.what());
    }
  }
  return {.file = utf8(path), .series = reader.finish()};
}

std::string trend_text(const Trend& trend) {
  std::string text;
  for (const Series& series : trend.series) {
    text += reports::printable(fmt::format("{} ({}){}: {} run{}{}", label_of(series), series.device,
                                           series.variant.empty() ? "" : " with " + series.variant,
                                           series.runs.size(), series.runs.size() == 1 ? "" : "s",
                                           series.changes.empty() ? ", no change" : ""));
    std::vector<reports::Row> rows;
    for (const TrendChange& change : series.changes) {
      const TrendRun& run = series.runs[change.run];
      rows.push_back({run.date, run.commit, change.metric,
                      Document::of(change.before).on_one_line(), "to",
                      Document::of(change.after).on_one_line()});
    }
    text += "\n" + reports::format_table(rows, "lllrlr", 2);
  }
  return text.empty() ? "There are no results yet.\n" : text;
}

std::string trend_page(const Trend& trend) {
  return Document::of(trend).in_page(embedded::trend_page, "TREND_JSON");
}

}  // namespace pumice::perf
