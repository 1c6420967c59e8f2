// The commands that benchmark models and judge the results.
#include "tools/gate/bench.h"

#include <algorithm>
#include <regex>

#include "base/os/paths.h"
#include "base/os/process.h"
#include "runtime/devices.h"
#include "runtime/tracy_zones.h"
#include "tools/cli/build.h"
#include "tools/cli/commands.h"
#include "tools/cli/conclude.h"
#include "tools/cli/files.h"
#include "tools/gate/compare.h"
#include "tools/gate/expected.h"
#include "tools/gate/history.h"
#include "tools/timing/measure.h"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;
using perf::Results;
using reports::Document;
using reports::Verdict;

bool is_suite(const Arguments& arguments) {
  return std::regex_search(arguments.model, std::regex("\\.toml$", std::regex::icase));
}

// Flags override what a suite says.
perf::Suite suite_of(const Arguments& arguments) {
  if (is_suite(arguments) && !(arguments.inputs.empty() && arguments.expected.empty()))
    fail("a suite gives each model's files under `inputs` and `outputs`, not -i or --expected");
  if (!is_suite(arguments) && arguments.accept)
    fail("--accept rewrites a suite. For results, use `pumice compare --accept`");
  const perf::Benchmark alone{utf8(utf8_path(arguments.model).stem()), arguments.model,
                              arguments.inputs, arguments.expected};
  perf::Suite suite =
      is_suite(arguments) ? perf::read_suite(utf8_path(arguments.model)) : perf::Suite{{alone}};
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
  if (!arguments.history.empty()) perf::prepare_history(utf8_path(arguments.history));
  if (arguments.against.empty()) return;
  if (arguments.bench.processes == 1 || arguments.bench.processes == 2)
    fail("--against needs at least 3 processes, to tell a change from noise");
  constexpr double kSeconds = 60;
  if (!os::run_process({arguments.against, "--version"}, kSeconds).output.starts_with("pumice "))
    fail("--against takes the `pumice` command of another build, which {} is not",
         arguments.against);
}

// A lone model that cannot be run is an error, as it is for any other command.
void rethrow_lone_error(const std::vector<perf::ModelResult>& models) {
  if (models.size() != 1 || !perf::has_failed(models[0])) return;
  if (models[0].status == kDeviceFailed) throw DeviceError(*models[0].error);
  if (models[0].status == kBadInput) throw Error(*models[0].error);
}

// Results in which nothing was measured must not take the place of any.
void write_results(const std::string& path, const Results& results) {
  if (path.empty()) return;
  if (std::ranges::all_of(results.models, perf::has_failed)) {
    note({}, fmt::format("{} is not written, since every model failed", path));
  } else {
    os::write_file(utf8_path(path), {perf::results_json(results)});
  }
}

void print_comparison(const perf::Comparison& comparison, const Arguments& arguments) {
  fmt::print("{}", arguments.json ? Document::of(comparison).indented() + "\n"
                                  : perf::comparison_text(comparison));
}

// Expected files that are flags were asked for, though a suite's are waived with its times.
void ask_for_expected_files(const Results& results, Verdict& verdict) {
  const auto was_planned = [](const perf::ModelResult& model) {
    return !perf::has_failed(model) && !perf::is_timed(model);
  };
  if (!std::ranges::all_of(results.models, was_planned)) return;
  verdict.ask("--expected")
      .reject("cannot be judged, since the model was only planned for", Verdict::Status::BadInput);
}

// `--accept` compares nothing.
perf::Judgement hold_to_expected(const perf::Suite& suite, const Results& results,
                                 const Arguments& arguments) {
  if (arguments.accept) return {{}, perf::can_become_expected(suite, arguments.bench, results)};
  return perf::compare_with_expected(suite, arguments.bench, results);
}

Verdict hold_to_other_build(const Results& other, const Results& results,
                            const Arguments& arguments) {
  write_results(arguments.baseline, other);
  const perf::Judgement judgement =
      perf::compare(other, results, {.allows_unlike = arguments.bench.allows_unlike});
  if (!arguments.json) fmt::print("\nAgainst {}\n", arguments.against);
  print_comparison(judgement.comparison, arguments);
  Verdict verdict = perf::judge_measurements(other, " in the other build");
  verdict.include(judgement.verdict);
  return verdict;
}

perf::Measurement measurement_of(const Arguments& given) {
  Arguments arguments = given;
  if (!arguments.first) arguments.options.on_note = [](const std::string&) {};
  if (arguments.bench.counters_only) return perf::count(arguments.model, arguments.options);
  perf::MeasureRequest request{
      .model = arguments.model,
      .options = arguments.options,
      .read_inputs =
          [&](const Executable& model) { return read_or_invent_inputs(arguments, model); },
      .has_given_inputs = !arguments.inputs.empty(),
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
    fmt::print("{}\n", Document::of(perf::list_selection(suite, arguments.bench)).on_one_line());
    return kDone;
  }
  check_before_measuring(suite, arguments);
  std::vector<std::string> builds{os::own_program()};
  if (!arguments.against.empty()) builds.push_back(arguments.against);
  std::vector<Results> of_builds = perf::bench(suite, arguments.bench, builds);
  Results& results = of_builds[0];
  if (!is_suite(arguments)) rethrow_lone_error(results.models);
  if (!arguments.commit.empty()) results.commit = arguments.commit;
  for (Results& of_build : of_builds) {
    if (is_suite(arguments)) of_build.suite = arguments.model;
  }

  Verdict verdict = perf::judge_measurements(results);
  const perf::Judgement expected = hold_to_expected(suite, results, arguments);
  verdict.include(expected.verdict);
  if (!expected.comparison.models.empty()) results.expected = Document::of(expected.comparison);
  if (!arguments.expected.empty()) ask_for_expected_files(results, verdict);
  if (!arguments.json) {
    fmt::print("{}", perf::results_text(results));
    if (results.expected)
      fmt::print("\nAgainst the expected values\n{}", perf::comparison_text(expected.comparison));
  } else if (arguments.against.empty()) {
    fmt::print("{}", perf::results_json(results));
  }
  write_results(arguments.output, results);
  if (!arguments.history.empty()) perf::append_to_history(utf8_path(arguments.history), results);
  if (!arguments.against.empty())
    verdict.include(hold_to_other_build(of_builds[1], results, arguments));
  if (arguments.accept && verdict.passed()) {
    const size_t changed = perf::accept_as_expected(utf8_path(arguments.model), suite, results);
    note({}, fmt::format("{} expected values changed in {}", changed, arguments.model));
  } else if (arguments.accept) {
    note({}, fmt::format("{} is unchanged, since the run failed", arguments.model));
  }
  return conclude(verdict);
}

ExitStatus measure_command(const Arguments& arguments) {
  // Drivers and layers print to standard output, which must hold the answer alone.
  std::FILE* const answers = os::take_standard_output();
  perf::Measurement answer;
  try {
    answer = measurement_of(arguments);
  } catch (const perf::WrongOutput& error) {
    answer = {.error = error.what(), .status = kCheckFailed};
  } catch (const DeviceError& error) {
    answer = {.error = error.what(), .status = kDeviceFailed};
  } catch (const std::exception& error) {
    answer = {.error = error.what(), .status = kBadInput};
  }
  const perf::Signature signature{perf::kResultsVersion,
                                  perf::BuildIdentity{PUMICE_VERSION, kBuild.commit, kBuild.type,
                                                      kBuild.compiler, kBuild.lto, has_tracy()}};
  fmt::print(answers, "{}\n", Document::of(answer).with(Document::of(signature)).on_one_line());
  std::fclose(answers);
  return static_cast<ExitStatus>(answer.status.value_or(kDone));
}

ExitStatus compare_command(const Arguments& arguments) {
  perf::CompareOptions options{.allows_other_unit = arguments.allow_other_unit,
                               .allows_unlike = arguments.bench.allows_unlike,
                               .makes_baselines = arguments.accept};
  if (!arguments.margin.empty()) options.margin = perf::parse_margin(arguments.margin);
  const Results results = perf::read_results(utf8_path(arguments.results));
  const bool is_first = arguments.accept && !fs::exists(utf8_path(arguments.baseline));
  Results baseline = is_first ? results : perf::read_results(utf8_path(arguments.baseline));
  if (is_first) baseline.models.clear();

  const auto [comparison, verdict] = perf::compare(baseline, results, options);
  print_comparison(comparison, arguments);
  if (!arguments.csv.empty())
    os::write_file(utf8_path(arguments.csv), {perf::comparison_csv(comparison)});
  if (!arguments.markdown.empty())
    os::write_file(utf8_path(arguments.markdown), {perf::comparison_markdown(comparison)});
  if (!verdict.passed()) {
    if (arguments.accept) note({}, "the baseline is unchanged, since the comparison failed");
  } else if (const auto accepted = perf::accept_improvements(baseline, results, comparison);
             accepted && !options.allows_unlike) {
    if (arguments.accept)
      os::write_file(utf8_path(arguments.baseline), {perf::results_json(*accepted)});
    note({}, fmt::format("{} what is new or improved in {}",
                         arguments.accept ? "put" : "--accept would put", arguments.baseline));
  }
  return conclude(verdict);
}

ExitStatus history_command(const Arguments& arguments) {
  std::optional<Results> added;
  if (!arguments.results.empty()) added = perf::read_results(utf8_path(arguments.results));
  if (added) perf::append_to_history(utf8_path(arguments.history), *added);
  const perf::Trend trend = perf::read_trend(utf8_path(arguments.history));
  fmt::print("{}",
             arguments.json ? Document::of(trend).indented() + "\n" : perf::trend_text(trend));
  if (!arguments.html.empty()) os::write_file(utf8_path(arguments.html), {perf::trend_page(trend)});
  // A model that failed adds no point, as with `bench --history`.
  return added ? conclude(perf::judge_measurements(*added)) : kDone;
}

}  // namespace pumice::cli
