#include "tools/gate/results.h"

#include "base/bytes.h"
#include "reports/table.h"
#include "tools/gate/setup.h"

namespace pumice::perf {
namespace {

// Reads all that a comparison will, so that a fault is blamed on its file.
void check_model(const Json& results, const Json& model) {
  label_of(model);
  if (has_failed(model)) {
    std::ignore = model.at("error").get<std::string>();
    return;
  }
  std::ignore = model.at("device").at("name").get<std::string>();
  if (model.at("margin").get<double>() < 0) fail("a margin is negative");
  for (const char* counter : kCounters) {
    if (model.at("counters").at(counter).get<double>() < 0) fail("{} is negative", counter);
  }
  differences(results, model, results, model);
  for (const TimeMetric& metric : kTimes) process_medians(model, metric);
  for (const Json& kernel : model.value("kernels", Json::array())) {
    for (const char* key : {"name", "module_path", "variant"})
      std::ignore = kernel.at(key).get<std::string>();
    std::ignore = kernel.at("time_us").get<double>();
  }
}

reports::Row row_of(const Json& model) {
  reports::Row row{model["name"], model["architecture"]};
  if (has_failed(model)) return joined(row, reports::Row{"failed"});
  for (const auto& [key, decimals] : {std::pair{"median_ms", 3},
                                      {"p95_ms", 3},
                                      {"device_ms", 3},
                                      {"samples_per_second", 1},
                                      {"load_ms", 0}}) {
    row.push_back(model.contains(key) ? fmt::format("{:.{}f}", model[key].get<double>(), decimals)
                                      : "-");
  }
  for (const std::string_view counter : kCounters) {
    const Json& value = model["counters"][std::string(counter)];
    row.push_back(counter.ends_with("bytes") ? reports::format_amount(value, "B") : value.dump());
  }
  return row;
}

}  // namespace

void check_version(const Json& document, int newest) {
  if (document.at("format_version").get<int>() > newest) fail("it is from a later release");
}

std::string label_of(const Json& model) {
  const auto architecture = model.at("architecture").get<std::string>();
  return model.at("name").get<std::string>() + (architecture.empty() ? "" : " on " + architecture);
}

Verdict judge_measurements(const Json& results, const std::string& whose) {
  using Status = Verdict::Status;
  Verdict verdict;
  for (const Json& model : results["models"]) {
    Verdict::Question& question = verdict.ask(label_of(model) + whose);
    if (model.contains("counters")) question.approve();
    if (!has_failed(model)) continue;
    question.reject("failed: " + model["error"].get<std::string>(),
                    model.value("status", Status::Failed) == Status::NoDevice ? Status::NoDevice
                                                                              : Status::Failed);
  }
  return verdict;
}

std::vector<double> process_medians(const Json& model, const TimeMetric& metric) {
  if (!model.contains(metric.samples)) return {};
  const auto samples = model[metric.samples].get<std::vector<double>>();
  if (std::ranges::any_of(samples, [](double time) { return time < 0; }))
    fail("a time is negative");
  std::vector<double> medians;
  auto next = samples.begin();
  for (const int64_t count : model.at("samples_per_process").get<std::vector<int64_t>>()) {
    if (count < 1 || count > samples.end() - next) break;
    medians.push_back(median({next, next + count}));
    next += count;
  }
  if (next != samples.end() || medians.size() != model["samples_per_process"].size() ||
      medians.empty())
    fail("{} does not have the counts that samples_per_process gives", metric.samples);
  return medians;
}

Json read_results(const std::filesystem::path& path) {
  const Bytes file = read_file(path);
  try {
    Json results = Json::parse(file.text());
    check_version(results, kResultsVersion);
    if (!results.contains("models")) {
      Json model = std::exchange(results, {{"format_version", kResultsVersion}});
      for (const char* key : kProvenance) results[key] = model.at(key);
      if (model.contains("requested")) results["requested"] = model["requested"];
      for (const auto& [key, value] : results.items()) model.erase(key);
      results["models"].push_back(model);
    }
    for (const char* key : {"date", "commit"}) std::ignore = results.at(key).get<std::string>();
    std::ignore = results.at("build").get_ref<const Json::object_t&>();
    std::ignore = results.value("requested", Json::object())
                      .get<std::map<std::string, std::vector<std::string>>>();
    std::set<std::string> labels;
    for (const Json& model : results["models"].get_ref<const Json::array_t&>()) {
      check_model(results, model);
      if (!labels.insert(label_of(model)).second) fail("it has {} twice", label_of(model));
    }
    return results;
  } catch (const std::exception& error) {
    fail("{} cannot be read as the results of `pumice bench`: {}", path.string(), error.what());
  }
}

std::string results_json(const Json& results) {
  Json stored = reports::without_folders(results);
  if (!results.contains("suite") && results["models"].size() == 1) {
    stored.erase("models");
    stored.update(reports::without_folders(results["models"][0]));
  }
  return reports::dump(stored) + "\n";
}

std::string results_text(const Json& results) {
  std::vector<reports::Row> rows{{"model", "architecture", "median ms", "p95 ms", "device ms",
                                  "samples/s", "load ms", "dispatches", "CPU ops", "crossing",
                                  "peak"}};
  std::set<std::string> devices;
  for (const Json& model : results["models"]) {
    rows.push_back(row_of(model));
    if (model.contains("median_ms")) devices.insert(model["device"]["name"].get<std::string>());
  }
  const std::string heading = devices.empty()
                                  ? "Nothing was timed"
                                  : fmt::format("Timed on {}", fmt::join(devices, " and "));
  return reports::printable(heading) + "\n\n" + reports::format_table(rows, "llrrrrrrrrr", 2);
}

}  // namespace pumice::perf
