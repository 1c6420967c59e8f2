#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/os/paths.h"
#include "base/os/process.h"
#include "base/progress.h"
#include "runtime/option_names.h"
#include "runtime/tuning_file.h"
#include "tools/cli/commands.h"

namespace pumice::cli {
namespace {

using Command = ExitStatus (*)(const Arguments&);

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "pumice " PUMICE_VERSION);
    app_.require_subcommand(1);
    app_.footer(
        "Exit status: 0 done; 1 a check or gate failed; 2 bad arguments or input; 3 the device "
        "failed or "
        "is missing.");

    CLI::App& run = add_model_command(
        "run", run_command, "Run a model on .npy files or images",
        "pumice run resnet.pt2 -i cat.jpg --labels imagenet.txt\n"
        "  pumice run bert.pt2 -i input_ids=ids.npy -i attention_mask=mask.npy -o out");
    add_inputs(run);
    add_folder(run, "-o,--output", arguments_.output, kOutputNames,
               "Write output_0.npy, ... here, in place of any earlier ones");
    add_input(run, "--labels", arguments_.labels, "Print the top five of these, one on each line");

    CLI::App& plan =
        add_model_command("plan", plan_command, "Show where each op runs, and why",
                          "pumice plan model.pt2 --show-fallbacks\n"
                          "  pumice plan model.pt2 --target android-baseline --html plan.html");
    add_json(plan);
    add_output(plan, "--html", arguments_.html, "Also write a self-contained page");
    add_folder(plan, "--shaders", arguments_.shaders, kShaderNames,
               "Also write each kernel's GLSL and SPIR-V here");
    add_folder(plan, "--dump-ir", arguments_.dump_ir, kStageNames,
               "Also write the graph after each pass here, and the kernels");
    plan.add_flag("--show-fallbacks", arguments_.show_fallbacks,
                  "Group what is off the GPU by reason and op type");
    plan.add_flag("--show-ops", arguments_.show_ops, "List every op");

    CLI::App& pack = add_model_command("pack", pack_command,
                                       "Save a model with its weights as they will be used",
                                       "pumice pack model.pt2 --weights int4 -o model.pumice");
    add_output(pack, "-o,--output", arguments_.output, "The file, which is a MODEL too").required();

    CLI::App& check = add_model_command(
        "check", check_command, "Find the first kernel at which GPU and CPU disagree",
        "pumice check model.pt2 --precision fp16\n"
        "  pumice check model.pt2 -i x.npy --expected y.npy --repeat 20");
    add_inputs(check);
    add_json(check);
    add_input(check, "--expected", arguments_.expected, "Your own .npy for each output, in order");
    check
        .add_option("--repeat", arguments_.repeats,
                    "Run this many more times, which must give the same bits")
        ->check(CLI::NonNegativeNumber.description(""));

    add_profile();
    add_bench();
    add_measure();
    add_compare();
    add_history();

    CLI::App& tune =
        add_model_command("tune", tune_command, "Find faster tiles for this device, and save them",
                          "pumice tune model.pt2 --precision fp16\n"
                          "  pumice tune model.pt2 --budget 120 --tuning shipped.json");
    add_inputs(tune);
    tune.add_option("--budget", arguments_.budget, "Seconds to search for. Default: 30")
        ->check(CLI::Range(0.0, 1e6).description(""));
    add_inputs(*add_model_command("tiles", tiles_command,
                                  "Rank and time tiles for benchmarks/fit_costs.py",
                                  "pumice tiles model.pt2 < requests.jsonl")
                    .group(""));

    add_json(add_command("devices", devices_command, "List the Vulkan devices and the tiers in use",
                         "pumice devices --json > phone.json"));
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kDone : kBadInput;
    }
    for (const CLI::Option* option : app_.get_subcommands()[0]->get_options()) {
      if (option->empty() || (option->get_group() != "Loading" && option->get_group() != "Images"))
        continue;
      std::string name = option->get_single_name();
      std::ranges::replace(name, '-', '_');
      arguments_.option_texts[name] = option->results();
    }
    check_files();
    return command_(arguments_);
  }

 private:
  // Before any time is spent, and before one output is written where a later one cannot be.
  void check_files() {
    read_.insert(read_.end(), {arguments_.model, arguments_.options.target});
    if (command_ == tune_command) {
      arguments_.written.push_back({"--tuning", tuning_path(arguments_.options)});
    } else {
      read_.push_back(utf8(tuning_path(arguments_.options)));
    }
    require_apart(read_, arguments_.written);
    for (const std::filesystem::path& path : replaced_) {
      // Its folder may be one that this command is about to make.
      if ((arguments_.shaders.empty() && arguments_.dump_ir.empty()) ||
          std::filesystem::exists(path.parent_path() / "."))
        os::require_writable(path);
    }
  }

  void add_profile() {
    CLI::App& app = add_model_command(
        "profile", profile_command, "Time each kernel, against the device's ceilings",
        "pumice profile model.pt2 --precision fp16\n"
        "  pumice profile model.pt2 -i x.npy --trace trace.json --html plan.html");
    add_inputs(app);
    add_json(app);
    add_output(app, "--csv", arguments_.csv, "Also write each kernel, CPU op and transfer");
    add_output(app, "--trace", arguments_.trace, "Also write one call, for ui.perfetto.dev");
    add_output(app, "--html", arguments_.html, "Also write the plan's page, with measured times");
    app.add_option("--top", arguments_.top, "Rows in each table, or 0 for all. Default: 10")
        ->check(CLI::NonNegativeNumber.description(""));
    add_amount(app, "--seconds", arguments_.seconds, "How long to measure for. Default: 1");
    app.add_flag("--remeasure", arguments_.remeasure, "Measure the device's ceilings again");
  }

  void add_bench() {
    CLI::App& app = add_model_command(
        "bench", bench_command, "Time a model or a suite, and check its outputs",
        "pumice bench model.pt2 -o results.json\n"
        "  pumice bench suite.toml --requested-models resnet,bert --history history.jsonl\n"
        "  pumice bench suite.toml --architecture nvidia-hopper,android-baseline --counters-only\n"
        "  pumice bench suite.toml --against ../main/bin/pumice");
    app.get_option("MODEL")->description("A model's file, or a suite that ends in .toml");
    add_measuring(app);
    add_json(app);
    add_output(app, "-o,--output", arguments_.output,
               "Also write the results, for `pumice compare`");
    add_destination(app, "--history", arguments_.history,
                    "Append the results, for `pumice history`");
    perf::BenchRequest& request = arguments_.bench;
    app.add_option("--requested-models", request.models, "all (default), a,b or a JSON array");
    app.add_option("--architecture", request.architectures,
                   "all, a,b or a JSON array. Default: the device's. With --counters-only, a "
                   "built-in target needs no device");
    app.add_flag("--require-device", request.requires_device,
                 "Also fail where a built-in target would be planned for in place of being timed")
        ->excludes("--counters-only");
    app.add_flag("--list", arguments_.list, "Only print the models and architectures, as JSON");
    app.add_option("--processes", request.processes,
                   "How many time each model. Default: 5, and up to 10 while they disagree")
        ->check(CLI::Range(1, 1000).description(""));
    add_amount(app, "--timeout", arguments_.timeout, "Seconds for each model. Default: 600");
    add_margin(app);
    app.add_option("--commit", arguments_.commit, "Record this commit. Default: Pumice's own");
    add_input(app, "--against", arguments_.against,
              "Another build's `pumice`, to take turns with and be compared with");
    add_output(app, "--baseline-output", arguments_.baseline, "Write that build's results")
        .needs("--against");
    app.add_flag("--accept", arguments_.accept, "Rewrite the suite's expected values with these");
    add_allow_unlike(app);
  }

  // What `bench` starts, in this build or another, so its flags must keep their meaning.
  void add_measure() {
    CLI::App& app = add_model_command("measure", measure_command, "One process of `pumice bench`",
                                      "pumice measure model.pt2 --first");
    app.group("");
    add_measuring(app);
    app.add_flag("--first", arguments_.first, "Check the outputs, and print notes");
  }

  void add_measuring(CLI::App& app) {
    add_inputs(app);
    add_input(app, "--expected", arguments_.expected,
              "Your own .npy for each output, in order. Default: the CPU's outputs");
    add_amount(app, "--tolerance", arguments_.tolerance,
               "The relative error allowed. Default: 1e-4, or 1e-2 in half precision");
    add_amount(app, "--seconds", arguments_.bench.seconds,
               "How long each process measures for. Default: 0.2");
    app.add_flag("--counters-only", arguments_.bench.counters_only, "Plan, and time nothing");
  }

  void add_compare() {
    CLI::App& app = add_command(
        "compare", compare_command, "Fail if results are slower than a baseline, beyond noise",
        "pumice compare baseline.json results.json\n"
        "  pumice compare baseline.json results.json --margin 3% --markdown summary.md --accept");
    add_input(app, "BASELINE", arguments_.baseline, "Written by `pumice bench -o`").required();
    add_input(app, "RESULTS", arguments_.results, "The same, from the same device").required();
    add_json(app);
    add_output(app, "--csv", arguments_.csv, "Also write each metric");
    add_output(app, "--markdown", arguments_.markdown, "Also write a summary for a CI job");
    add_margin(app);
    app.add_flag("--accept", arguments_.accept,
                 "If it passes, put what is new or improved in BASELINE, which need not exist");
    app.add_flag("--allow-other-unit", arguments_.allow_other_unit,
                 "Accept results from another card or chip of the same name");
    add_allow_unlike(app);
  }

  void add_allow_unlike(CLI::App& app) {
    app.add_flag("--allow-unlike", arguments_.bench.allows_unlike,
                 "Compare in spite of other options, inputs or kinds of build")
        ->excludes("--accept");
  }

  void add_history() {
    CLI::App& app = add_command("history", history_command, "Show where past results changed",
                                "pumice history history.jsonl --html trend.html\n"
                                "  pumice history history.jsonl --add results.json");
    add_input(app, "HISTORY", arguments_.history, "Written by `pumice bench --history`").required();
    add_json(app);
    add_output(app, "--html", arguments_.html, "Also write a page of trends");
    add_input(app, "--add", arguments_.results, "First append these results");
  }

  void add_margin(CLI::App& app) {
    app.add_option("--margin", arguments_.margin,
                   "The slowdown that is allowed, as 5% or 0.05. Default: each model's, or 5%");
  }

  // Every file that a command touches is declared by one of these, for `check_files`.

  template <typename Paths>
  CLI::Option& add_input(CLI::App& app, const char* flag, Paths& paths, const char* help) {
    return *app.add_option(flag, paths, help)
                ->type_name("FILE")
                ->allow_extra_args(false)
                ->each([this](const std::string& path) { read_.push_back(path); });
  }

  CLI::Option& add_destination(CLI::App& app, const char* flag, std::string& path, const char* help,
                               const char* names = nullptr) {
    CLI::Option& option = *app.add_option(flag, path, help)->type_name("FILE");
    return *option.each([this, &option, names](const std::string& given) {
      if (!given.empty())
        arguments_.written.push_back({option.get_name(), utf8_path(given), names});
    });
  }

  CLI::Option& add_output(CLI::App& app, const char* flag, std::string& path, const char* help) {
    return *add_destination(app, flag, path, help).each([this](const std::string& given) {
      if (!given.empty()) replaced_.push_back(utf8_path(given));
    });
  }

  void add_folder(CLI::App& app, const char* flag, std::string& path, const char* names,
                  const char* help) {
    add_destination(app, flag, path, help, names).type_name("DIR");
  }

  static void add_amount(CLI::App& app, const char* flag, double& amount, const char* help) {
    const auto set = [flag, &amount](double value) {
      if (!(value >= 0 && value < 1e15)) throw CLI::ValidationError(flag, "it must be 0 or more");
      amount = value;
    };
    app.add_option_function<double>(flag, set, help);
  }

  CLI::App& add_command(const char* name, Command command, const char* summary,
                        const std::string& examples) {
    CLI::App& app = *app_.add_subcommand(name, summary);
    app.footer("Examples:\n  " + examples);
    app.callback([this, command] { command_ = command; });
    return app;
  }

  CLI::App& add_model_command(const char* name, Command command, const char* summary,
                              const std::string& examples) {
    CLI::App& app = add_command(name, command, summary, examples);
    app.add_option("MODEL", arguments_.model,
                   "A .pt2 from torch.export.save, or an ExecuTorch .pte")
        ->required()
        ->type_name("");
    for (const OptionName& option : option_names()) {
      std::string flag = std::string("--") + option.name;
      std::ranges::replace(flag, '_', '-');
      const auto set = [this, &option](std::vector<std::string> values) {
        for (std::string& value : values)
          value = option.is_list ? CLI::detail::trim_copy(value) : value;
        set_option(arguments_.options, option.name, values);
      };
      CLI::Option& added =
          *app.add_option_function<std::vector<std::string>>(flag, set, option.help);
      added.group("Loading")->allow_extra_args(false)->type_name(option.is_list ? "A,B" : "TEXT");
      if (option.is_list) added.delimiter(',');
    }
    return app;
  }

  void add_json(CLI::App& app) { app.add_flag("--json", arguments_.json, "Print JSON"); }

  void add_inputs(CLI::App& app) {
    constexpr int kLargestSide = 1 << 14;
    add_input(app, "-i,--input", arguments_.inputs,
              "A .npy file, JPEG or PNG for each input: in order, or NAME=FILE");
    Preprocessing& image = arguments_.preprocessing;
    app.add_option("--resize", image.resize,
                   "The shorter side. Default: 256/224 of the crop, unless the image has that size")
        ->check(CLI::Range(1, kLargestSide).description(""))
        ->group("Images");
    app.add_option("--crop", image.crop, "The side of the central crop. Default: the input's size")
        ->check(CLI::Range(1, kLargestSide).description(""))
        ->group("Images");
    app.add_option("--mean", image.mean,
                   "Subtracted from values in [0, 1]. Default: 0.485,0.456,0.406, or 0 for grey")
        ->delimiter(',')
        ->expected(1, 3)
        ->group("Images");
    app.add_option("--std", image.deviation,
                   "Divides the result. Default: 0.229,0.224,0.225, or 1 for grey")
        ->delimiter(',')
        ->expected(1, 3)
        ->check(CLI::PositiveNumber.description(""))
        ->group("Images");
  }

  CLI::App app_{"Runs PyTorch models on any GPU with a Vulkan driver.", "pumice"};
  Arguments arguments_;
  Command command_ = nullptr;
  std::vector<std::string> read_;
  std::vector<std::filesystem::path> replaced_;
};

ExitStatus report(const std::exception& error, ExitStatus status) {
  std::fflush(stdout);
  std::fprintf(stderr, "pumice: error: %s\n", error.what());
  return status;
}

}  // namespace
}  // namespace pumice::cli

int main(int argc, char** argv) {
  using namespace pumice::cli;
  try {
    const pumice::Watcher watcher({.on_progress = pumice::progress_line()});
    pumice::os::prepare_command();
    const int status = Parser().run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      pumice::fail("cannot write to standard output: {}", pumice::os::last_error());
    return status;
  } catch (const pumice::DeviceError& error) {
    return report(error, kDeviceFailed);
  } catch (const std::exception& error) {
    return report(error, kBadInput);
  }
}
