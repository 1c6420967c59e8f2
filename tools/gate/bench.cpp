#include "tools/gate/bench.h"

#include <fmt/chrono.h>

#include <algorithm>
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
    try {
      given = Document::parse(text).as<Names>();
    } catch (const reports::Malformed&) {
      fail(R"({} takes all, a,b or a JSON array such as ["a", "b"]; it got {})", flag, text);
    }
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

std::optional<Requested> requested_by(const BenchRequest& request) {
  Requested requested{parse_names(request.models, "--requested-models")};
  if (!request.architectures.empty())
    requested.architectures = parse_names(request.architectures, "--architecture");
  return requested.models || requested.architectures ? std::optional(requested) : std::nullopt;
}

// What a process printed, which is empty if that cannot be read.
struct Answer : Measurement, Signature {};

Answer read_answer(const std::string& output) try {
  const Document document = Document::parse(output);
  return {document.as<Measurement>(), document.as<Signature>()};
} catch (const reports::Malformed&) {
  return {};
}

// Empty unless a file is replaced, or a GPU drops out, during the run.
template <typename Part>
std::string change_in(const char* name, const std::optional<Part>& first,
                      const std::optional<Part>& latest) {
  const std::string before = Document::of(first).on_one_line();
  const std::string after = Document::of(latest).on_one_line();
  if (!first || before == after) return "";
  return fmt::format("its {} changed between processes, from {} to {}", name, before, after);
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
    const Answer answer = read_answer(done.output);
    if (done.timed_out) {
      error_ = fmt::format("it timed out after {:g} s", model_.timeout);
    } else if (has_failed(answer)) {
      error_ = *answer.error;
      status_ = answer.status.value_or(status_);
    } else if (!done.failure.empty()) {
      error_ = done.failure;
    } else if (!is_complete(answer)) {
      error_ = fmt::format("{} gave no measurement", command_);
    } else {
      error_ = change_from_first(answer);
      if (error_.empty()) runs_.push_back(answer);
    }
  }

  std::optional<BuildIdentity> build() const {
    return runs_.empty() ? std::nullopt : runs_[0].build;
  }

  ModelResult result() const {
    ModelResult entry{{model_.name, architecture_}, {}, model_.file, model_.options, model_.margin};
    if (!runs_.empty()) {
      entry.device = runs_[0].device;
      if (architecture_.empty()) entry.architecture = entry.device->architecture;
    }
    if (!error_.empty()) {
      entry.error = error_;
      entry.status = status_;
      return entry;
    }
    entry.inputs = runs_[0].inputs;
    entry.counters = runs_[0].counters;
    if (!counts_only_) add_times(entry);
    return entry;
  }

 private:
  // It may be from another build.
  bool is_complete(const Answer& answer) const {
    if (!answer.device || !answer.counters) return false;
    const auto has_some = [](const Samples& samples) { return samples && !samples->empty(); };
    const bool has_clock = (runs_.empty() ? answer : runs_[0]).device_samples_ms.has_value();
    return counts_only_ ||
           (answer.load_ms && answer.batch && answer.kernels && has_some(answer.samples_ms) &&
            (!has_clock || has_some(answer.device_samples_ms)));
  }

  std::string change_from_first(const Answer& answer) const {
    if (runs_.empty()) return "";
    for (const std::string& change : {change_in("device", runs_[0].device, answer.device),
                                      change_in("inputs", runs_[0].inputs, answer.inputs),
                                      change_in("counters", runs_[0].counters, answer.counters)}) {
      if (!change.empty()) return change;
    }
    return "";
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
      if (!(runs_[0].*metric.samples)) return false;
      std::vector<double> medians;
      for (const Answer& run : runs_) medians.push_back(median(*(run.*metric.samples)));
      return std::sqrt(Estimate::of_processes(medians).variance) < model_.margin / 4;
    });
  }

  void add_times(ModelResult& entry) const {
    const Answer& first = runs_[0];
    for (const TimeMetric& metric : kTimes) {
      if (!(first.*metric.samples)) continue;
      std::vector<double>& pooled = (entry.*metric.samples).emplace();
      for (const Answer& run : runs_) pooled = joined(std::move(pooled), *(run.*metric.samples));
      entry.*metric.median = rounded(median(pooled));
    }
    entry.p95_ms = rounded(quantile(*entry.samples_ms, 0.95));
    entry.batch = model_.batch > 0 ? model_.batch : first.batch;
    entry.samples_per_second =
        rounded(1e3 * static_cast<double>(*entry.batch) / median(*entry.samples_ms));
    entry.first_load_ms = first.load_ms;
    entry.output_error = first.output_error;
    entry.samples_per_process.emplace();
    std::vector<double> loads;
    for (const Answer& run : runs_) {
      entry.samples_per_process->push_back(std::ssize(*run.samples_ms));
      loads.push_back(*run.load_ms);
    }
    entry.load_ms = rounded(median(loads));
    entry.kernels = first.kernels;
    for (size_t i = 0; i < entry.kernels->size(); ++i) {
      std::vector<double> times;
      for (const Answer& run : runs_) {
        if (i < run.kernels->size()) times.push_back(run.kernels->at(i).time_us);
      }
      entry.kernels->at(i).time_us = rounded(median(times));
    }
  }

  const Benchmark& model_;
  std::string architecture_;
  const BenchRequest& request_;
  std::string command_;
  OptionTexts options_;
  bool counts_only_;
  std::vector<Answer> runs_;
  double seconds_spent_ = 0;
  std::string error_;
  int64_t status_ = 1;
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

Selection list_selection(const Suite& suite, const BenchRequest& request) {
  Names models;
  for (const Benchmark* model : select_models(suite, request.models)) models.push_back(model->name);
  Names architectures = select_architectures(suite, request);
  if (architectures == Names{""}) architectures = {architecture_chosen_by(suite.models[0].options)};
  std::erase(architectures, "");
  return {.models = models, .architectures = architectures};
}

std::vector<Results> bench(const Suite& suite, const BenchRequest& request,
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

  std::vector<Results> of_builds(commands.size());
  for (size_t i = 0; i < commands.size(); ++i) {
    Results& results = of_builds[i];
    std::optional<BuildIdentity> build;
    for (const Rivals& rivals : all) {
      if (!build) build = rivals[i].build();
      results.models.push_back(rivals[i].result());
    }
    results.date = date;
    results.build = build.value_or(BuildIdentity());
    results.commit = results.build.commit.value_or("unknown");
    results.requested = requested_by(request);
  }
  return of_builds;
}

}  // namespace pumice::perf
