#include "tools/gate/expected.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/os/paths.h"
#include "tools/gate/setup.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {
namespace {

using Values = std::map<std::string, ExpectedValue>;

const Benchmark* find_benchmark(const Suite& suite, const ModelResult& model) {
  const auto found = std::ranges::find(suite.models, model.name, &Benchmark::name);
  return found == suite.models.end() ? nullptr : &*found;
}

Values expected_of(const Benchmark& benchmark, const ModelResult& model) {
  const auto found = benchmark.expected.find(model.architecture);
  return has_failed(model) || found == benchmark.expected.end() ? Values() : found->second;
}

// How flags made the run unlike the one that the suite expects values of.
std::vector<std::string> departures_of(const Benchmark& benchmark, const ModelResult& model) {
  const auto setup = [&](const OptionTexts& options) {
    Setup found = setup_of(options);
    if (is_timed(model) || model.architecture == kCpuArchitecture) return found;
    found.try_emplace("target", model.architecture);
    found["compute_units"] = units_of_plan(options);
    return found;
  };
  return differences(setup(benchmark.own_options), setup(benchmark.options));
}

std::vector<Case> cases_of(const Suite& suite, const BenchRequest& request,
                           const Results& results) {
  std::vector<Case> cases;
  for (const ModelResult& model : results.models) {
    const Benchmark& benchmark = *find_benchmark(suite, model);
    const Values expected = expected_of(benchmark, model);
    Case held{.kind = Case::Kind::Held, .model = &model, .margin = benchmark.margin};
    for (const auto& [name, zero] : reports::amounts_of(Counters())) {
      if (const auto found = expected.find(std::string(name)); found != expected.end())
        held.counters[name] = std::llround(found->second.value);
    }
    for (const TimeMetric& metric : kTimes) {
      if (request.counters_only || !expected.contains(metric.name)) continue;
      if (has_time(model, metric)) {
        held.times[metric.name] = Estimate::exactly(expected.at(metric.name).value);
        continue;
      }
      held.gaps.push_back(fmt::format(
          "{} is expected, but {}", metric.name,
          is_timed(model) ? "that time is 0 or missing"
                          : "its device is not here. --counters-only leaves times out"));
      if (!is_timed(model)) held.status_of_gaps = Verdict::Status::NoDevice;
    }
    if (held.counters.empty() && held.times.empty() && held.gaps.empty()) continue;
    for (const std::string& departure : departures_of(benchmark, model)) {
      (request.allows_unlike ? held.notes : held.gaps)
          .push_back("the expected values are for the suite's own options, but " + departure);
    }
    cases.push_back(held);
  }
  return cases;
}

// An index does not, since it passes to the next device when one is gone.
bool names_its_device(const OptionTexts& options, const BenchRequest& request) {
  const auto text = [&](const char* name) {
    return options.contains(name) ? options.at(name).at(0) : "";
  };
  return !request.architectures.empty() || text("compute_units") == "cpu_only" ||
         text("device").find_first_not_of("0123456789") != std::string::npos ||
         (request.counters_only && !text("target").empty());
}

// When the usual GPU is gone another may be chosen, for which nothing is expected.
void ask_for_expected_device(const Suite& suite, const BenchRequest& request,
                             const Results& results, Verdict& verdict) {
  std::set<std::string> wanted;
  std::string used;
  for (const ModelResult& model : results.models) {
    const Benchmark& benchmark = *find_benchmark(suite, model);
    if (has_failed(model) || names_its_device(benchmark.options, request)) continue;
    if (benchmark.expected.contains(model.architecture)) return;
    for (const auto& [architecture, values] : benchmark.expected) {
      if (!is_only_a_profile(architecture)) wanted.insert(architecture);
    }
    used = model.architecture;
  }
  if (wanted.empty()) return;
  verdict.ask("the suite")
      .reject(fmt::format("has expected values for {0}, but the device at hand is {1}. If that is "
                          "meant, give --architecture {1}",
                          fmt::join(wanted, " and "), used),
              Verdict::Status::NoDevice);
}

std::optional<Figure> figure_of(const ModelResult& model, const std::string& name) {
  for (const auto& [counter, amount] : reports::amounts_of(*model.counters)) {
    if (counter == name) return amount;
  }
  return model.*std::ranges::find(kTimes, name, &TimeMetric::name)->median;
}

bool asks_the_same(const Benchmark& a, const Benchmark& b) {
  return std::tie(a.file, a.inputs, a.outputs, a.own_options) ==
         std::tie(b.file, b.inputs, b.outputs, b.own_options);
}

}  // namespace

Judgement compare_with_expected(const Suite& suite, const BenchRequest& request,
                                const Results& results) {
  Judgement judgement = judge(cases_of(suite, request, results));
  ask_for_expected_device(suite, request, results, judgement.verdict);
  judgement.comparison.passed = judgement.verdict.passed();
  return judgement;
}

Verdict can_become_expected(const Suite& suite, const BenchRequest& request,
                            const Results& results) {
  Verdict verdict;
  const std::vector<Case> cases = cases_of(suite, request, results);
  for (const Case& held : cases) {
    Verdict::Question& question = verdict.ask(label_of(*held.model));
    for (const std::string& gap : held.gaps)
      question.reject("cannot be accepted: " + gap, held.status_of_gaps);
    question.approve();
  }
  if (cases.empty()) verdict.ask("the suite").reject("has no expected value that was measured");
  return verdict;
}

size_t accept_as_expected(const std::filesystem::path& path, const Suite& as_read,
                          const Results& results) {
  const Suite suite = read_suite(path);
  std::vector<std::pair<ExpectedValue, std::string>> changes;
  for (const ModelResult& model : results.models) {
    const Benchmark* benchmark = find_benchmark(suite, model);
    if (!benchmark || !asks_the_same(*benchmark, *find_benchmark(as_read, model))) {
      fail("the model {} changed in {} while it was measured, so nothing is accepted. Run again",
           model.name, utf8(path));
    }
    for (const auto& [name, value] : expected_of(*benchmark, model)) {
      const std::optional<Figure> measured = figure_of(model, name);
      const auto as_double = [](auto figure) { return static_cast<double>(figure); };
      if (measured && std::visit(as_double, *measured) != value.value)
        changes.emplace_back(value, Document::of(*measured).on_one_line());
    }
  }
  if (!changes.empty()) rewrite_suite(path, suite, changes);
  return changes.size();
}

}  // namespace pumice::perf
