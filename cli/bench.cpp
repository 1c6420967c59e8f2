// The commands that benchmark models and judge the results.
#include "perf/bench.h"

#include <regex>

#include "base/os/process.h"
#include "build.h"
#include "commands.h"
#include "files.h"
#include "perf/compare.h"
#include "perf/history.h"
#include "perf/measure.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "runtime/tracy_zones.h"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;
using reports::Json;

bool is_suite(const Arguments& arguments) {
  return std::regex_search(arguments.model, std::regex("\\.toml$", std::regex::icase));
}

// Flags override what a suite says.
perf::Suite suite_of(const Arguments& arguments) {
  if (is_suite(arguments) && !(arguments.inputs.empty() && arguments.expected.empty()))
    fail("a suite gives each model's files under `inputs` and `outputs`, not -i or --expected");
  if (!is_suite(arguments) && arguments.accept)
    fail("--accept rewrites a suite. For results, use `pumice compare --accept`");
  const perf::Benchmark alone{fs::path(arguments.model).stem(), arguments.model, arguments.inputs,
                              arguments.expected};
  perf::Suite suite =
      is_suite(arguments) ? perf::read_suite(arguments.model) : perf::Suite{{alone}};
  for (perf::Benchmark& model : suite.models) {
    for (const auto& [name, values] : arguments.option_texts) model.options[name] = values;
    if (!arguments.margin.empty()) model.margin = perf::parse_margin(arguments.margin);
    if (arguments.timeout > 0) model.timeout = arguments.timeout;
    if (arguments.tolerance > 0) model.tolerance = arguments.tolerance;
  }
  return suite;
}

// What would otherwise fail only once the time has been spent.
void check_before_measuring(const perf::Suite& suite, const Arguments& arguments) {
  std::vector<std::string> files;
  for (const perf::Benchmark& model : suite.models) {
    files = joined(joined(files, model.inputs), model.outputs);
    files.push_back(model.file);
    for (const char* option : {"target", "tuning"}) {
      if (model.options.contains(option)) files = joined(files, model.options.at(option));
    }
  }
  require_apart(files, arguments.written);
  if (!arguments.history.empty()) perf::prepare_history(arguments.history);
  if (arguments.against.empty()) return;
  if (arguments.bench.processes == 1 || arguments.bench.processes == 2)
    fail("--against needs at least 3 processes, to tell a change from noise");
  constexpr double kSeconds = 60;
  if (!os::run_process({arguments.against, "--version"}, kSeconds).output.starts_with("pumice "))
    fail("--against takes the `pumice` command of another build, which {} is not",
         arguments.against);
}

// Says why each model failed, and gives whether any did.
bool report_failures(const Json& results, const char* whose) {
  bool any = false;
  for (const Json& model : results["models"]) {
    if (!perf::has_failed(model)) continue;
    any = true;
    fmt::print(stderr, "pumice: {} failed{}: {}\n", reports::printable(perf::label_of(model)),
               whose, model["error"].get<std::string>());
  }
  return any;
}

// A lone model that cannot be run is an error, as it is for any other command.
void rethrow_lone_error(const Json& models) {
  if (models.size() != 1 || !perf::has_failed(models[0])) return;
  const auto message = models[0]["error"].get<std::string>();
  if (models[0]["status"] == kDeviceFailed) throw DeviceError(message);
  if (models[0]["status"] == kBadInput) throw Error(message);
}

void print_comparison(const Json& comparison, const Arguments& arguments) {
  fmt::print("{}",
             arguments.json ? reports::dump(comparison) + "\n" : perf::comparison_text(comparison));
}

// Gives whether the results meet the suite's expected values, or have become them.
bool hold_to_expected(const perf::Suite& suite, Json& results, const Arguments& arguments) {
  if (arguments.accept) {
    const size_t changed = perf::accept_as_expected(arguments.model, suite, results);
    note({}, fmt::format("{} expected values changed in {}", changed, arguments.model));
    return true;
  }
  const Json comparison = perf::compare_with_expected(suite, results);
  if (!comparison["models"].empty()) results["expected"] = comparison;
  return comparison["passed"];
}

Json measurement_of(const Arguments& given) {
  Arguments arguments = given;
  if (!arguments.first) arguments.options.on_note = [](const std::string&) {};
  if (arguments.bench.counters_only) return perf::count(arguments.model, arguments.options);
  perf::MeasureRequest request{
      .model = arguments.model,
      .options = arguments.options,
      .read_inputs =
          [&](const Blueprint& model) { return read_or_invent_inputs(arguments, model); },
      .seconds = arguments.bench.seconds,
      .verifies = arguments.first,
      .tolerance = arguments.tolerance};
  for (const std::string& path : arguments.expected)
    request.expected.push_back(read_npy_file(path));
  return perf::measure(request);
}

}  // namespace

ExitStatus bench_command(const Arguments& arguments) {
  const perf::Suite suite = suite_of(arguments);
  if (arguments.list) {
    fmt::print("{}\n", reports::dump(perf::list_selection(suite, arguments.bench), -1));
    return kDone;
  }
  check_before_measuring(suite, arguments);
  std::vector<std::string> builds{os::own_program()};
  if (!arguments.against.empty()) builds.push_back(arguments.against);
  std::vector<Json> documents = perf::bench(suite, arguments.bench, builds);
  Json& results = documents[0];
  if (!is_suite(arguments)) rethrow_lone_error(results["models"]);
  if (!arguments.commit.empty()) results["commit"] = arguments.commit;
  for (Json& document : documents) {
    if (is_suite(arguments)) document["suite"] = arguments.model;
  }

  bool passed = hold_to_expected(suite, results, arguments);
  passed &= !report_failures(results, "");
  if (!arguments.json) {
    fmt::print("{}", perf::results_text(results));
    if (results.contains("expected"))
      fmt::print("\nAgainst the expected values\n{}", perf::comparison_text(results["expected"]));
  } else if (arguments.against.empty()) {
    fmt::print("{}", perf::results_json(results));
  }
  if (!arguments.output.empty()) os::write_file(arguments.output, {perf::results_json(results)});
  if (!arguments.history.empty()) perf::append_to_history(arguments.history, results);
  if (!arguments.against.empty()) {
    if (!arguments.baseline.empty())
      os::write_file(arguments.baseline, {perf::results_json(documents[1])});
    passed &= !report_failures(documents[1], " in the other build");
    const Json comparison = perf::compare(documents[1], results, {});
    if (!arguments.json) fmt::print("\nAgainst {}\n", arguments.against);
    print_comparison(comparison, arguments);
    passed &= comparison["passed"].get<bool>();
  }
  return passed ? kDone : kCheckFailed;
}

ExitStatus measure_command(const Arguments& arguments) {
  // Drivers and layers print to standard output, which must hold the answer alone.
  std::FILE* const answers = os::take_standard_output();
  Json answer;
  try {
    answer = measurement_of(arguments);
  } catch (const perf::WrongOutput& error) {
    answer = {{"error", error.what()}, {"status", kCheckFailed}};
  } catch (const DeviceError& error) {
    answer = {{"error", error.what()}, {"status", kDeviceFailed}};
  } catch (const std::exception& error) {
    answer = {{"error", error.what()}, {"status", kBadInput}};
  }
  answer["format_version"] = perf::kResultsVersion;
  answer["build"] = {{"version", PUMICE_VERSION}, {"commit", kBuild.commit},
                     {"type", kBuild.type},       {"compiler", kBuild.compiler},
                     {"lto", kBuild.lto},         {"tracy", has_tracy()}};
  fmt::print(answers, "{}\n", reports::dump(answer, -1));
  std::fclose(answers);
  return answer.value("status", kDone);
}

ExitStatus compare_command(const Arguments& arguments) {
  perf::CompareOptions options{.allows_other_unit = arguments.allow_other_unit};
  if (!arguments.margin.empty()) options.margin = perf::parse_margin(arguments.margin);
  const Json results = perf::read_results(arguments.results);
  const bool is_first = arguments.accept && !fs::exists(arguments.baseline);
  Json baseline = is_first ? results : perf::read_results(arguments.baseline);
  if (is_first) baseline["models"].clear();

  const Json comparison = perf::compare(baseline, results, options);
  print_comparison(comparison, arguments);
  if (!arguments.csv.empty()) os::write_file(arguments.csv, {perf::comparison_csv(comparison)});
  if (!arguments.markdown.empty())
    os::write_file(arguments.markdown, {perf::comparison_markdown(comparison)});
  if (comparison["passed"] == false) {
    if (arguments.accept) note({}, "the baseline is unchanged, since the comparison failed");
    return kCheckFailed;
  }
  const Json accepted = perf::accept_improvements(baseline, results, comparison);
  if (accepted == baseline) return kDone;
  if (arguments.accept) os::write_file(arguments.baseline, {perf::results_json(accepted)});
  note({}, fmt::format("{} what is new or improved in {}",
                       arguments.accept ? "put" : "--accept would put", arguments.baseline));
  return kDone;
}

ExitStatus history_command(const Arguments& arguments) {
  if (!arguments.results.empty())
    perf::append_to_history(arguments.history, perf::read_results(arguments.results));
  const Json trend = perf::read_trend(arguments.history);
  fmt::print("{}", arguments.json ? reports::dump(trend) + "\n" : perf::trend_text(trend));
  if (!arguments.html.empty()) os::write_file(arguments.html, {perf::trend_page(trend)});
  return kDone;
}

}  // namespace pumice::cli
