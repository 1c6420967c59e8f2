// A history has one line of JSON for each run. docs/json.md has its schema, and a trend's.
#pragma once

#include "tools/gate/comparison.h"
#include "tools/gate/setup.h"

namespace pumice::perf {

constexpr int64_t kHistoryVersion = 1;

struct TrendChange {
  size_t run;  // the position of the first at the new level
  std::string metric;
  Figure before, after;
  PUMICE_FIELDS(run, metric, before, after)
};

struct TrendRun {
  std::string date, commit;
  ModelResult model;

  void for_each_field(const auto& visit) const {
    visit("date", date);
    visit("commit", commit);
    for (const TimeMetric& metric : kTimes) visit(metric.name, model.*metric.median);
    model.counters->for_each_field(visit);
  }
};

/// The runs of one model, device and setup.
struct Series : Subject {
  std::string device;
  double margin = 0;
  std::vector<TrendRun> runs;
  Setup setup;
  std::string variant;
  std::vector<TrendChange> changes;
  PUMICE_MORE_FIELDS(Subject, device, margin, runs, setup, variant, changes)
};

struct Trend {
  int64_t format_version = kHistoryVersion;
  std::string file;
  std::vector<Series> series;
  PUMICE_FIELDS(format_version, file, series)
};

/// Creates the file if need be. Throws if it cannot be written, or holds something else.
void prepare_history(const std::filesystem::path& path);

/// Never touches earlier lines, so a kill can only cut this one short, and readers skip that.
void append_to_history(const std::filesystem::path& path, const Results& results);

Trend read_trend(const std::filesystem::path& path);
std::string trend_text(const Trend& trend);
std::string trend_page(const Trend& trend);

}  // namespace pumice::perf
