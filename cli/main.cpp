#include <CLI/CLI.hpp>
#include <algorithm>

#include "commands.h"
#include "runtime/option_names.h"

namespace pumice::cli {
namespace {

using Command = ExitStatus (*)(const Arguments&);

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "pumice " PUMICE_VERSION);
    app_.require_subcommand(1);
    app_.footer(
        "Exit status: 0 done; 1 a check failed; 2 bad arguments or input; 3 the device failed or "
        "is missing.");

    CLI::App& run = add_model_command(
        "run", run_command, "Run a model on .npy files or images",
        "pumice run resnet.pt2 -i cat.jpg --labels imagenet.txt\n"
        "  pumice run bert.pt2 -i input_ids=ids.npy -i attention_mask=mask.npy -o out");
    add_inputs(run);
    run.add_option("-o,--output", arguments_.output, "Write output_0.npy, ... here")
        ->type_name("DIR");
    run.add_option("--labels", arguments_.labels, "Print the top five of these, one on each line")
        ->type_name("FILE");

    CLI::App& plan =
        add_model_command("plan", plan_command, "Show where each op runs, and why",
                          "pumice plan model.pt2 --show-fallbacks\n"
                          "  pumice plan model.pt2 --target android-baseline --html plan.html");
    add_json(plan);
    plan.add_option("--html", arguments_.html, "Also write a self-contained page")
        ->type_name("FILE");
    plan.add_option("--shaders", arguments_.shaders,
                    "Also write each kernel's GLSL and SPIR-V here")
        ->type_name("DIR");
    plan.add_flag("--show-fallbacks", arguments_.show_fallbacks,
                  "Group what is off the GPU by reason and op type");
    plan.add_flag("--show-ops", arguments_.show_ops, "List every op");

    CLI::App& check = add_model_command(
        "check", check_command, "Find the first kernel at which GPU and CPU disagree",
        "pumice check model.pt2 --precision fp16\n"
        "  pumice check model.pt2 -i x.npy --expected y.npy --repeat 20");
    add_inputs(check);
    add_json(check);
    add_repeatable(check, "--expected", arguments_.expected,
                   "Your own .npy for each output, in order");
    check
        .add_option("--repeat", arguments_.repeats,
                    "Run this many more times, which must give the same bits")
        ->check(CLI::NonNegativeNumber.description(""));

    CLI::App& tune =
        add_model_command("tune", tune_command, "Find faster tiles for this device, and save them",
                          "pumice tune model.pt2 --precision fp16\n"
                          "  pumice tune model.pt2 --budget 120 --tuning shipped.json");
    add_inputs(tune);
    tune.add_option("--budget", arguments_.budget, "Seconds to search for. Default: 30")
        ->check(CLI::Range(0.0, 1e6).description(""));

    add_json(add_command("devices", devices_command, "List the Vulkan devices and the tiers in use",
                         "pumice devices --json > phone.json"));
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kDone : kBadInput;
    }
    return command_(arguments_);
  }

 private:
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
    app.add_option("MODEL", arguments_.model, "A file written by torch.export.save")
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

  static void add_repeatable(CLI::App& app, const char* flag, std::vector<std::string>& files,
                             const char* help) {
    app.add_option(flag, files, help)->allow_extra_args(false)->type_name("FILE");
  }

  void add_json(CLI::App& app) { app.add_flag("--json", arguments_.json, "Print JSON"); }

  void add_inputs(CLI::App& app) {
    constexpr int kLargestSide = 1 << 14;
    add_repeatable(app, "-i,--input", arguments_.inputs,
                   "A .npy file, JPEG or PNG for each input: in order, or NAME=FILE");
    Preprocessing& image = arguments_.preprocessing;
    app.add_option("--resize", image.resize, "The shorter side. Default: 256/224 of the crop")
        ->check(CLI::Range(1, kLargestSide).description(""))
        ->group("Images");
    app.add_option("--crop", image.crop, "The side of the central crop. Default: the input's size")
        ->check(CLI::Range(1, kLargestSide).description(""))
        ->group("Images");
    app.add_option("--mean", image.mean,
                   "Subtracted from values in [0, 1]. Default: 0.485,0.456,0.406")
        ->delimiter(',')
        ->expected(1, 3)
        ->group("Images");
    app.add_option("--std", image.deviation, "Divides the result. Default: 0.229,0.224,0.225")
        ->delimiter(',')
        ->expected(1, 3)
        ->check(CLI::PositiveNumber.description(""))
        ->group("Images");
  }

  CLI::App app_{"Runs PyTorch models on any GPU with a Vulkan driver.", "pumice"};
  Arguments arguments_;
  Command command_ = nullptr;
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
    return Parser().run(argc, argv);
  } catch (const pumice::DeviceError& error) {
    return report(error, kDeviceFailed);
  } catch (const std::exception& error) {
    return report(error, kBadInput);
  }
}
