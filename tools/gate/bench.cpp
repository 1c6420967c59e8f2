#include "tools/gate/bench.h"

#include <fmt/chrono.h>

#include <chrono>
#include <cmath>
#include <sstream>

#include "base/os/process.h"
#include "runtime/devices.h"
#include "runtime/option_names.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {
namespace {

using Names = std::vector<std::string>;
using reports::rounded;

constexpr int kUsualProcesses = 5;
constexpr int kMostProcesses = 10;
constexpr int kDeviceFailed = 3;

template <typename Range>
bool has(const Range& names, const typename Range::value_type& name) {
  return std::ranges::count(names, name) != 0;
}

// Nothing stands for "all".
std::optional<Names> parse_names(const std::string& text, const char* flag) {
  const auto trimmed = [](std::string word) {
    word.erase(word.find_last_not_of(" \t\r\n") + 1);
    return word.erase(0, word.find_first_not_of(" \t\r\n"));
  };
  Names given;
  if (trimmed(text).starts_with('[')) {
    const Json array = Json::parse(text, nullptr, false);
    if (!array.is_array() || !std::ranges::all_of(array, &Json::is_string))
      fail(R"({} takes all, a,b or a JSON array such as ["a", "b"]; it got {})", flag, text);
    given = array.get<Names>();
  } else {
    std::istringstream words(text);
    for (std::string word; std::getline(words, word, ',');) given.push_back(trimmed(word));
  }
  Names names;
  std::ranges::copy_if(given, std::back_inserter(names),
                       [&](const std::string& name) { return !name.empty() && !has(names, name); });
  if (names.empty()) fail("{} names nothing", flag);
  return names == Names{"all"} ? std::nullopt : std::optional(names);
}

std::vector<const Benchmark*> select_models(const Suite& suite, const std::string& text) {
  Names known;
  for (const Benchmark& model : suite.models) known.push_back(model.name);
  const Names names = parse_names(text, "--requested-models").value_or(known);
  for (const std::string& name : names) {
    if (!has(known, name))
      fail("there is no model \"{}\". The known ones are {}", name, fmt::join(known, ", "));
  }
  std::vector<const Benchmark*> models;
  for (const Benchmark& model : suite.models) {
    if (has(names, model.name)) models.push_back(&model);
  }
  return models;
}

// Null for the CPU. Throws if it is missing.
const vulkan::Adapter* adapter_chosen_by(const OptionTexts& texts) {
  Options options;
  for (const char* name : {"device", "compute_units"}) {
    if (texts.contains(name)) set_option(options, name, texts.at(name));
  }
  return reports::adapter_under_test(options);
}

// Empty if the device is missing.
std::string architecture_chosen_by(const OptionTexts& texts) {
  try {
    const vulkan::Adapter* adapter = adapter_chosen_by(texts);
    return adapter ? architecture_of(adapter->profile) : kCpuArchitecture;
  } catch (const DeviceError&) {
    return "";
  }
}

// "" stands for the device at hand.
Names select_architectures(const Suite& suite, const BenchRequest& request) {
  if (request.architectures.empty()) return {""};
  if (const auto names = parse_names(request.architectures, "--architecture")) {
    for (const std::string& name : *names) check_architecture(name, suite.architectures);
    return *names;
  }
  Names all;
  std::ranges::copy_if(suite.architectures, std::back_inserter(all),
                       [&](const std::string& name) { return !has(all, name); });
  if (!all.empty()) return all;
  all = built_in_target_names();
  for (const Benchmark& model : suite.models) {
    const std::string here = request.counters_only ? "" : architecture_chosen_by(model.options);
    if (!here.empty() && !has(all, here)) all.push_back(here);
  }
  return all;
}

// Whether no one named the architectures, so that they are whatever is built in or at hand.
bool selects_whatever_there_is(const Suite& suite, const BenchRequest& request) {
  return !request.architectures.empty() && suite.architectures.empty() &&
         !parse_names(request.architectures, "--architecture");
}

// The lists that narrow the run, so that a comparison does not miss what they leave out.
Json requested_by(const BenchRequest& request) {
  Json requested = Json::object();
  if (const auto names = parse_names(request.models, "--requested-models"))
    requested["models"] = *names;
  if (request.architectures.empty()) return requested;
  if (const auto names = parse_names(request.architectures, "--architecture"))
    requested["architectures"] = *names;
  return requested;
}

// One model on one architecture, in one build.
class Trial {
 public:
  Trial(const Benchmark& model, std::string architecture, const BenchRequest& request,
        std::string command, bool may_plan)
      : model_(model),
        architecture_(std::move(architecture)),
        request_(request),
        command_(std::move(command)),
        options_(model.options),
        counts_only_(request.counters_only) {
    if (!architecture_.empty()) choose_device(may_plan);
  }

  bool lacks_device() const { return counts_only_ && !request_.counters_only && error_.empty(); }

  /// Whether another process would be of use.
  bool wants_more() const {
    if (!error_.empty() || runs_.empty()) return error_.empty();
    if (counts_only_) return false;
    const auto done = static_cast<int>(runs_.size());
    if (request_.processes > 0) return done < request_.processes;
    return done < kUsualProcesses || (done < kMostProcesses && !is_sharp());
  }

  void run_process() {
    if (!error_.empty() || (counts_only_ && !runs_.empty())) return;
    const auto start = std::chrono::steady_clock::now();
    const os::ProcessResult done = os::run_process(command_line(), model_.timeout - seconds_spent_);
    seconds_spent_ +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    const Json answer = Json::parse(done.output, nullptr, false);
    if (done.timed_out) {
      error_ = fmt::format("it timed out after {:g} s", model_.timeout);
    } else if (answer.contains("error")) {
      error_ = answer["error"];
      status_ = answer.at("status");
    } else if (!done.failure.empty()) {
      error_ = done.failure;
    } else if (!answer.contains("counters")) {
      error_ = fmt::format("{} gave no measurement", command_);
    } else if (const char* part = part_that_changed(answer)) {
      error_ = fmt::format("its {} changed between processes, from {} to {}", part,
                           runs_[0][part].dump(), answer.value(part, Json()).dump());
    } else {
      runs_.push_back(answer);
    }
  }

  Json build() const { return runs_.empty() ? Json() : runs_[0].at("build"); }

  Json result() const {
    Json entry{{"name", model_.name},
               {"architecture", architecture_},
               {"file", model_.file},
               {"options", model_.options},
               {"margin", model_.margin}};
    if (!runs_.empty()) {
      entry["device"] = runs_[0].at("device");
      if (architecture_.empty()) entry["architecture"] = entry["device"].at("architecture");
    }
    if (!error_.empty()) {
      entry.update({{"error", error_}, {"status", status_}});
      return entry;
    }
    if (runs_[0].contains("inputs")) entry["inputs"] = runs_[0]["inputs"];
    entry["counters"] = runs_[0]["counters"];
    if (!counts_only_) add_times(entry);
    return entry;
  }

 private:
  // As when a file is replaced, or a GPU drops out, during the run.
  const char* part_that_changed(const Json& answer) const {
    for (const char* part : {"device", "inputs", "counters"}) {
      if (!runs_.empty() && runs_[0].contains(part) && answer.value(part, Json()) != runs_[0][part])
        return part;
    }
    return nullptr;
  }

  // Its own device if that is here; otherwise its built-in profile, for the counters alone.
  void choose_device(bool may_plan) {
    const bool is_built_in = has(built_in_target_names(), architecture_);
    if (architecture_ == kCpuArchitecture) {
      options_["compute_units"] = {"cpu_only"};
      return;
    }
    const bool is_pinned = options_.contains("device") ||
                           has(options_, OptionTexts::value_type{"compute_units", {"cpu_only"}});
    if (!counts_only_ || !is_built_in) {
      if (architecture_chosen_by(options_) == architecture_) return;
      const std::vector<DeviceProfile> devices = device_profiles();
      const auto found = std::ranges::find(devices, architecture_, architecture_of);
      if (found != devices.end() && !is_pinned) {
        options_["device"] = {std::to_string(found - devices.begin())};
        return;
      }
    }
    if (!is_built_in || !may_plan) {
      error_ = fmt::format("there is no {} device here{}{}", architecture_,
                           is_pinned ? " that the options allow" : "",
                           is_built_in ? ". --counters-only plans for it with none" : "");
      status_ = kDeviceFailed;
    }
    counts_only_ = true;
    options_.erase("device");
    options_.try_emplace("target", Names{architecture_});
  }

  Names command_line() const {
    Names words{command_, "measure", fmt::format("--seconds={}", request_.seconds),
                fmt::format("--tolerance={}", model_.tolerance)};
    if (counts_only_) words.emplace_back("--counters-only");
    if (runs_.empty()) words.emplace_back("--first");
    for (const auto& [name, values] : options_) {
      std::string flag = "--" + name;
      std::ranges::replace(flag, '_', '-');
      const std::string value = fmt::format("{}", fmt::join(values, ","));
      if (!value.empty()) words.push_back(flag + "=" + value);
    }
    for (const std::string& input : model_.inputs) words.push_back("--input=" + input);
    for (const std::string& output : model_.outputs) words.push_back("--expected=" + output);
    return joined(words, Names{"--", model_.file});
  }

  // Whether either time is known well enough to tell a slowdown of twice the margin.
  bool is_sharp() const {
    return std::ranges::any_of(kTimes, [&](const TimeMetric& metric) {
      if (!runs_[0].contains(metric.samples)) return false;
      std::vector<double> medians;
      for (const Json& run : runs_) medians.push_back(median(run.at(metric.samples)));
      return std::sqrt(Estimate::of_processes(medians).variance) < model_.margin / 4;
    });
  }

  std::vector<double> pooled(const char* key) const {
    std::vector<double> all;
    for (const Json& run : runs_) {
      for (const Json& value : run.at(key)) all.push_back(value.get<double>());
    }
    return all;
  }

  void add_times(Json& entry) const {
    const std::vector<double> samples = pooled("samples_ms");
    const bool has_device_times = runs_[0].contains("device_samples_ms");
    const int64_t batch = model_.batch > 0 ? model_.batch : runs_[0].at("batch").get<int64_t>();
    entry["median_ms"] = rounded(median(samples));
    entry["p95_ms"] = rounded(quantile(samples, 0.95));
    if (has_device_times) entry["device_ms"] = rounded(median(pooled("device_samples_ms")));
    entry.update(
        {{"samples_per_second", rounded(1e3 * static_cast<double>(batch) / median(samples))},
         {"batch", batch},
         {"load_ms", rounded(median(pooled("load_ms")))},
         {"first_load_ms", runs_[0]["load_ms"]},
         {"output_error", runs_[0].at("output_error")},
         {"kernels", runs_[0].at("kernels")}});
    for (size_t i = 0; i < entry["kernels"].size(); ++i) {
      std::vector<double> times;
      for (const Json& run : runs_) {
        if (i < run.at("kernels").size()) times.push_back(run["kernels"][i].at("time_us"));
      }
      entry["kernels"][i]["time_us"] = rounded(median(times));
    }
    for (const Json& run : runs_) entry["samples_per_process"].push_back(run["samples_ms"].size());
    entry["samples_ms"] = samples;
    if (has_device_times) entry["device_samples_ms"] = pooled("device_samples_ms");
  }

  const Benchmark& model_;
  std::string architecture_;
  const BenchRequest& request_;
  std::string command_;
  OptionTexts options_;
  bool counts_only_;
  std::vector<Json> runs_;
  double seconds_spent_ = 0;
  std::string error_;
  int status_ = 1;
};

// The trials of one model and architecture, one for each build.
using Rivals = std::vector<Trial>;

// Each round gives every model one process, so that a slow spell of the machine is seen as noise
// in all of them and not as a change in one. Builds swap places from round to round.
void run_rounds(std::vector<Rivals>& all) {
  const auto wants_more = [](const Rivals& rivals) {
    return std::ranges::any_of(rivals, &Trial::wants_more);
  };
  for (size_t round = 0; std::ranges::any_of(all, wants_more); ++round) {
    const auto left = std::ranges::count_if(all, wants_more);
    if (all.size() > 1)
      note({}, fmt::format("round {}: {} of {} to measure", round + 1, left, all.size()));
    for (Rivals& rivals : all) {
      if (!wants_more(rivals)) continue;
      for (size_t i = 0; i < rivals.size(); ++i) rivals[(round + i) % rivals.size()].run_process();
    }
  }
}

}  // namespace

Json list_selection(const Suite& suite, const BenchRequest& request) {
  Names models;
  for (const Benchmark* model : select_models(suite, request.models)) models.push_back(model->name);
  Names architectures = select_architectures(suite, request);
  if (architectures == Names{""}) architectures = {architecture_chosen_by(suite.models[0].options)};
  std::erase(architectures, "");
  return {
      {"format_version", kResultsVersion}, {"models", models}, {"architectures", architectures}};
}

std::vector<Json> bench(const Suite& suite, const BenchRequest& request,
                        const std::vector<std::string>& commands) {
  const std::vector<const Benchmark*> models = select_models(suite, request.models);
  const bool is_open = selects_whatever_there_is(suite, request);
  if (is_open && !request.counters_only) {
    for (const Benchmark* model : models) adapter_chosen_by(model->options);
  }
  std::vector<Rivals> all;
  for (const std::string& architecture : select_architectures(suite, request)) {
    const bool may_plan = request.counters_only || (!request.requires_device &&
                                                    (is_open || is_only_a_profile(architecture)));
    for (const Benchmark* model : models) {
      Rivals& rivals = all.emplace_back();
      for (const std::string& command : commands)
        rivals.emplace_back(*model, architecture, request, command, may_plan);
    }
    if (all.back()[0].lacks_device())
      note({},
           fmt::format("no {} device is in use, so it gets counters and no times", architecture));
  }
  const std::string date = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)));
  run_rounds(all);

  std::vector<Json> documents;
  for (size_t i = 0; i < commands.size(); ++i) {
    Json build = Json::object();
    Json results = Json::array();
    for (const Rivals& rivals : all) {
      if (build.empty() && !rivals[i].build().is_null()) build = rivals[i].build();
      results.push_back(rivals[i].result());
    }
    documents.push_back({{"format_version", kResultsVersion},
                         {"date", date},
                         {"commit", build.value("commit", "unknown")},
                         {"build", build},
                         {"models", results}});
    if (const Json requested = requested_by(request); !requested.empty())
      documents.back()["requested"] = requested;
  }
  return documents;
}

}  // namespace pumice::perf
