#include "runtime/option_names.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"

namespace pumice {
namespace {

using Texts = std::vector<std::string>;

struct Entry {
  OptionName description;
  std::function<void(Options&, const Texts&)> set;
};

Entry text(const char* name, const char* help, std::string Options::* field) {
  return {{name, help, false},
          [=](Options& options, const Texts& values) { options.*field = values[0]; }};
}

Entry list(const char* name, const char* help, Texts Options::* field) {
  return {{name, help, true},
          [=](Options& options, const Texts& values) { options.*field = values; }};
}

template <typename Integer>
Integer whole_number(const char* name, const std::string& text) {
  Integer number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || rest != end) {
    fail("{} must be a whole number{}; it got \"{}\"", name,
         std::is_signed_v<Integer> ? "" : " from 0 to 2^64 - 1", text);
  }
  return number;
}

template <typename Integer = int, typename Field>
Entry count(const char* name, const char* help, Field Options::* field) {
  return {{name, help, false}, [=](Options& options, const Texts& values) {
            options.*field = whole_number<Integer>(name, values[0]);
          }};
}

// `words` are in the order of the enum.
template <typename Enum>
Entry choice(const char* name, const char* help, Enum Options::* field, const Texts& words) {
  return {{name, help, false}, [=](Options& options, const Texts& values) {
            const auto found = std::ranges::find(words, values[0]);
            if (found == words.end())
              fail("{} must be one of {}; it got \"{}\"", name, fmt::join(words, ", "), values[0]);
            options.*field = static_cast<Enum>(found - words.begin());
          }};
}

const std::vector<Entry>& entries() {
  static const std::vector<Entry> all{
      text("device", "An index, part of a name, or cpu. Default: the best hardware GPU",
           &Options::device),
      choice("compute_units", "all (default), gpu_only or cpu_only", &Options::compute_units,
             {"all", "gpu_only", "cpu_only"}),
      choice("precision", "model (default), fp16 or bf16", &Options::precision,
             {"model", "fp16", "bf16"}),
      list("fp32_paths", "Products under these module paths keep float32 under fp16 or bf16",
           &Options::fp32_paths),
      choice("weights",
             "model (default), int8 or int4: how linear and embedding weights are stored",
             &Options::weights, {"model", "int8", "int4"}),
      count("weight_group_size", "How many neighbouring low-bit weights share a scale. Default: 32",
            &Options::weight_group_size),
      list("weights_exempt_paths", "Weights under these module paths stay as they were saved",
           &Options::weights_exempt_paths),
      choice("buckets",
             "lazy (default) or ahead: when kernels for other dynamic sizes are compiled",
             &Options::buckets, {"lazy", "ahead"}),
      count("concurrency",
            "How many instances will run at once, which kernels leave room for. Default: 1",
            &Options::concurrency),
      count<uint64_t>("seed", "Seeds random ops and sampling. Default: other numbers at each load",
                      &Options::seed),
      text("target", "A built-in profile's name or a profile's JSON file", &Options::target),
      text("tuning", "A tuning file. Default: the one in the cache folder", &Options::tuning),
      text("method", "Which model to use, from an archive that holds several", &Options::method),
      list("nn_module_blocklist",
           "Ops inside modules whose class name has one of these go to the CPU",
           &Options::nn_module_blocklist),
      list("nn_module_allowlist", "Only ops inside such modules use the GPU",
           &Options::nn_module_allowlist),
      list("module_path_blocklist", "Ops under these module paths (layer4.*.conv2) go to the CPU",
           &Options::module_path_blocklist),
      list("module_path_allowlist", "Only ops under these paths use the GPU",
           &Options::module_path_allowlist),
      list("operator_blocklist", "These operators (aten.add.Tensor, or aten.add) go to the CPU",
           &Options::operator_blocklist),
      list("operator_allowlist", "Only these operators use the GPU", &Options::operator_allowlist)};
  return all;
}

}  // namespace

const std::vector<OptionName>& option_names() {
  static const std::vector<OptionName> names = [] {
    std::vector<OptionName> all;
    for (const Entry& entry : entries()) all.push_back(entry.description);
    return all;
  }();
  return names;
}

void set_option(Options& options, const std::string& name, const Texts& values) {
  Texts known;
  for (const Entry& entry : entries()) {
    known.emplace_back(entry.description.name);
    if (known.back() != name) continue;
    if (!entry.description.is_list && values.size() != 1) fail("{} takes one value", name);
    return entry.set(options, values);
  }
  fail("there is no option {}. The options are {}", name, fmt::join(known, ", "));
}

}  // namespace pumice
