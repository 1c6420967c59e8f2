#include "tools/gate/results.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/os/paths.h"
#include "reports/table.h"

namespace pumice::perf {
namespace {

using reports::amounts_of;

// So that a fault is blamed on its file, and not met in a comparison.
void check_model(const ModelResult& model) {
  require_figures(model);
  if (has_failed(model)) return;
  if (*model.margin < 0) fail("a margin is negative");
  for (const auto& [name, amount] : amounts_of(*model.counters)) {
    if (amount < 0) fail("{} is negative", name);
  }
  for (const TimeMetric& metric : kTimes) process_medians(model, metric);
}

Results of_lone_model(const Document& document) {
  Results results{document.as<ResultsHeading>()};
  results.models.push_back(std::exchange(results.unknown, {}).as<ModelResult>());
  return results;
}

reports::Row row_of(const ModelResult& model) {
  reports::Row row{model.name, model.architecture};
  if (has_failed(model)) return joined(row, reports::Row{"failed"});
  for (const auto& [figure, decimals] : {std::pair{model.median_ms, 3},
                                         {model.p95_ms, 3},
                                         {model.device_ms, 3},
                                         {model.samples_per_second, 1},
                                         {model.load_ms, 0}}) {
    row.push_back(figure ? fmt::format("{:.{}f}", *figure, decimals) : "-");
  }
  for (const auto& [name, amount] : amounts_of(*model.counters)) {
    row.push_back(name.ends_with("bytes") ? reports::format_amount(static_cast<double>(amount), "B")
                                          : std::to_string(amount));
  }
  return row;
}

struct Versioned {
  int64_t format_version;
  PUMICE_FIELDS(format_version)
};

}  // namespace

void check_version(const Document& document, int64_t newest) {
  if (document.as<Versioned>().format_version > newest) fail("it is from a later release");
}

void require_figures(const ModelResult& model) {
  if (has_failed(model) || (model.margin && model.device && model.counters)) return;
  fail<reports::Malformed>("{} must have an error, or else a margin, a device and counters",
                           label_of(model));
}

std::string label_of(const Subject& model) {
  return model.name + (model.architecture.empty() ? "" : " on " + model.architecture);
}

Verdict judge_measurements(const Results& results, const std::string& whose) {
  using Status = Verdict::Status;
  Verdict verdict;
  for (const ModelResult& model : results.models) {
    Verdict::Question& question = verdict.ask(label_of(model) + whose);
    if (model.counters) question.approve();
    if (!has_failed(model)) continue;
    const bool lacks_device = model.status == static_cast<int64_t>(Status::NoDevice);
    question.reject("failed: " + *model.error, lacks_device ? Status::NoDevice : Status::Failed);
  }
  return verdict;
}

std::vector<double> process_medians(const ModelResult& model, const TimeMetric& metric) {
  if (!(model.*metric.samples)) return {};
  const std::vector<double>& samples = *(model.*metric.samples);
  if (std::ranges::any_of(samples, [](double time) { return time < 0; }))
    fail("a time is negative");
  const auto counts = model.samples_per_process.value_or(std::vector<int64_t>());
  std::vector<double> medians;
  auto next = samples.begin();
  for (const int64_t count : counts) {
    if (count < 1 || count > samples.end() - next) break;
    medians.push_back(median({next, next + count}));
    next += count;
  }
  if (next != samples.end() || medians.size() != counts.size() || medians.empty())
    fail("{} does not have the counts that samples_per_process gives", metric.samples_name);
  return medians;
}

Results read_results(const std::filesystem::path& path) {
  const Bytes file = read_file(path);
  try {
    const Document document = Document::parse(file.text());
    check_version(document, kResultsVersion);
    Results results = document.has("models") ? document.as<Results>() : of_lone_model(document);
    std::set<std::string> labels;
    for (const ModelResult& model : results.models) {
      check_model(model);
      if (!labels.insert(label_of(model)).second) fail("it has {} twice", label_of(model));
    }
    return results;
  } catch (const std::exception& error) {
    fail("{} cannot be read as the results of `pumice bench`: {}", utf8(path), error.what());
  }
}

std::string results_json(const Results& results) {
  const ResultsHeading& heading = results;
  const bool is_lone = !results.suite && results.models.size() == 1;
  const Document stored =
      is_lone ? Document::of(heading).with(Document::of(results.models[0])) : Document::of(results);
  return stored.without_folders().indented() + "\n";
}

std::string results_text(const Results& results) {
  std::vector<reports::Row> rows{{"model", "architecture", "median ms", "p95 ms", "device ms",
                                  "samples/s", "load ms", "dispatches", "CPU ops", "crossing",
                                  "peak"}};
  std::set<std::string> devices;
  for (const ModelResult& model : results.models) {
    rows.push_back(row_of(model));
    if (model.median_ms) devices.insert(model.device->name);
  }
  const std::string heading = devices.empty()
                                  ? "Nothing was timed"
                                  : fmt::format("Timed on {}", fmt::join(devices, " and "));
  return reports::printable(heading) + "\n\n" + reports::format_table(rows, "llrrrrrrrrr", 2);
}

}  // namespace pumice::perf
