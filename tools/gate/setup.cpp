#include "tools/gate/setup.h"

#include <algorithm>

#include "base/os/paths.h"
#include "runtime/option_names.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {
namespace {

using Texts = std::vector<std::string>;

// All options count but what is excepted here, so that one that is added later does too.
std::string text_of_option(const std::string& name, Texts values) {
  const Setup defaults{{"precision", "model"},
                       {"weights", "model"},
                       {"buckets", "lazy"},
                       {"concurrency", "1"},
                       {"weight_group_size", std::to_string(Options().weight_group_size)}};
  // These choose the device, which results name.
  if (name == "device" || name == "compute_units") return "";
  const auto is_this_list = [&](const OptionName& one) { return one.is_list && one.name == name; };
  if (std::ranges::any_of(option_names(), is_this_list)) std::ranges::sort(values);
  const std::string text = fmt::to_string(fmt::join(values, ","));
  // A file is the same in another checkout.
  if (name == "tuning" || name == "target") return utf8(utf8_path(text).filename());
  return defaults.contains(name) && defaults.at(name) == text ? "" : text;
}

OptionTexts texts_of(const ModelResult& model) { return model.options.value_or(OptionTexts()); }

// Unlike an option, one of these that is absent is unknown.
Setup circumstances_of(const Provenance& run, const ModelResult& model) {
  Setup setup;
  // A plan is the same in every kind of build.
  const BuildIdentity build =
      is_timed(model) ? model.kept_from.value_or(run).build : BuildIdentity();
  for (const auto& [name, text] : Document::of(build).field_texts()) setup["build." + name] = text;
  // These are what a gate is meant to follow.
  for (const char* name : {"build.version", "build.commit", "build.compiler"}) setup.erase(name);
  if (model.file) setup["file.type"] = utf8(utf8_path(*model.file).extension());
  if (!is_timed(model) && model.architecture != kCpuArchitecture)
    setup["compute_units"] = units_of_plan(texts_of(model));
  if (model.batch) setup["batch"] = std::to_string(*model.batch);
  return setup;
}

std::string describe_inputs(const std::vector<InputIdentity>& inputs) {
  Texts all;
  for (const InputIdentity& input : inputs) {
    all.push_back(fmt::format("{}{}{}", input.dtype, input.shape,
                              input.digest ? " with the digest " + *input.digest : ""));
  }
  return all.empty() ? "none" : fmt::to_string(fmt::join(all, " and "));
}

}  // namespace

Setup setup_of(const OptionTexts& options) {
  Setup setup;
  for (const auto& [name, values] : options) {
    if (std::string text = text_of_option(name, values); !text.empty())
      setup[name] = std::move(text);
  }
  return setup;
}

std::string units_of_plan(const OptionTexts& options) {
  const auto units = options.find("compute_units");
  const auto device = options.find("device");
  if (device != options.end() && device->second == Texts{"cpu"}) return "cpu_only";
  return units != options.end() && units->second == Texts{"cpu_only"} ? "cpu_only" : "all";
}

Setup setup_of(const Provenance& run, const ModelResult& model) {
  Setup setup = setup_of(texts_of(model));
  setup.merge(circumstances_of(run, model));
  return setup;
}

std::vector<std::string> differences(const Setup& before, const Setup& after) {
  Setup names = before;
  names.insert(after.begin(), after.end());
  Texts phrases;
  for (const auto& entry : names) {
    const auto value_in = [&](const Setup& setup) {
      return setup.contains(entry.first) ? setup.at(entry.first) : "the default";
    };
    if (value_in(before) == value_in(after)) continue;
    phrases.push_back(
        fmt::format("{} is {}, not {}", entry.first, value_in(after), value_in(before)));
  }
  return phrases;
}

std::vector<std::string> differences(const Provenance& earlier_run, const ModelResult& before,
                                     const Provenance& later_run, const ModelResult& after) {
  Setup earlier = circumstances_of(earlier_run, before);
  Setup later = circumstances_of(later_run, after);
  std::erase_if(earlier, [&](const auto& entry) { return !later.contains(entry.first); });
  std::erase_if(later, [&](const auto& entry) { return !earlier.contains(entry.first); });
  earlier.merge(setup_of(texts_of(before)));
  later.merge(setup_of(texts_of(after)));
  if (before.inputs && after.inputs) {
    earlier["the input"] = describe_inputs(*before.inputs);
    later["the input"] = describe_inputs(*after.inputs);
  }
  return differences(earlier, later);
}

}  // namespace pumice::perf
