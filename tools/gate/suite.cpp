#include "tools/gate/suite.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/bytes.h"
#include "base/fail.h"
#include "base/os/output_file.h"
#include "base/os/paths.h"
#include "device/profile.h"
#include "runtime/option_names.h"
#include "tools/gate/results.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {
namespace {

using Names = std::vector<std::string>;
using Entry = std::pair<std::string, const toml::node*>;

bool has(const Names& names, const std::string& name) {
  return std::ranges::count(names, name) != 0;
}

class SuiteReader {
 public:
  explicit SuiteReader(std::filesystem::path path) : path_(std::move(path)) {}

  Suite read() {
    suite_.text = read_file(path_).text();
    toml::table root;
    try {
      root = toml::parse(suite_.text);
    } catch (const toml::parse_error& error) {
      refuse(error.source(), error.description());
    }
    check_keys(root, {"models", "architectures", "options", "margin", "timeout", "tolerance"});
    if (const toml::node* names = root.get("architectures")) suite_.architectures = texts(*names);
    Benchmark defaults;
    read_settings(root, defaults);
    if (const toml::node* models = root.get("models")) {
      for (const auto& [name, node] : entries(*models))
        suite_.models.push_back(read_model(name, *node, defaults));
    }
    if (suite_.models.empty())
      fail("{} has no models. Each is a table such as [models.resnet] with a file", utf8(path_));
    return suite_;
  }

 private:
  [[noreturn]] void refuse(const toml::source_region& where, std::string_view problem) const {
    fail("{}, line {}: {}", utf8(path_), where.begin.line, problem);
  }

  // Runs `step`, and gives any error the line of `node`.
  template <typename Step>
  auto at(const toml::node& node, const Step& step) const {
    try {
      return step();
    } catch (const Error& error) {
      refuse(node.source(), error.what());
    }
  }

  const toml::table& table(const toml::node& node) const {
    if (!node.is_table())
      refuse(node.source(), "this must be a table with names for keys, as in [models.resnet]");
    return *node.as_table();
  }

  // In the order of the file.
  std::vector<Entry> entries(const toml::node& node) const {
    std::vector<Entry> all;
    for (const auto& [key, value] : table(node)) all.emplace_back(key.str(), &value);
    std::ranges::sort(all, {}, [](const Entry& entry) {
      return std::pair(entry.second->source().begin.line, entry.second->source().begin.column);
    });
    return all;
  }

  void check_keys(const toml::node& node, const Names& known) const {
    for (const auto& [key, value] : table(node)) {
      if (has(known, std::string(key.str()))) continue;
      refuse(key.source(), fmt::format("there is no key \"{}\" here. The keys are {}", key.str(),
                                       fmt::join(known, ", ")));
    }
  }

  // A number stands for its digits, as in `device = 0`.
  std::string text(const toml::node& node) const {
    if (node.is_number()) return fmt::format("{}", node.value_or(0.0));
    if (!node.is_string()) refuse(node.source(), "this must be text in quotes");
    return node.as_string()->get();
  }

  Names texts(const toml::node& node) const {
    if (!node.is_array()) return {text(node)};
    Names all;
    for (const toml::node& item : *node.as_array()) all.push_back(text(item));
    return all;
  }

  double number(const toml::node& node, bool is_whole, bool may_be_zero = false) const {
    const double value = node.is_number() ? node.value_or(-1.0) : -1;
    if (!(value >= 0 && value < 1e15) || (value == 0 && !may_be_zero) ||
        (is_whole && !node.is_integer())) {
      refuse(node.source(), fmt::format("this must be a {}number, {}", is_whole ? "whole " : "",
                                        may_be_zero ? "0 or more" : "above 0"));
    }
    return value;
  }

  std::string beside(const std::string& file) const {
    return utf8(path_.parent_path() / utf8_path(file));
  }

  void read_options(const toml::node& node, OptionTexts& options) const {
    const Names of_images{"resize", "crop", "mean", "std"};
    Names known = of_images;
    for (const OptionName& option : option_names()) known.emplace_back(option.name);
    check_keys(node, known);
    for (const Entry& entry : entries(node)) {
      const std::string& name = entry.first;
      Names values = texts(*entry.second);
      if (Options trial; !has(of_images, name))
        at(*entry.second, [&] { set_option(trial, name, values); });
      const bool is_file =
          name == "tuning" || (name == "target" && !has(built_in_target_names(), values[0]));
      if (is_file && !values[0].empty()) values[0] = beside(values[0]);
      options[name] = values;
    }
  }

  // What a model may take from the top of the file.
  void read_settings(const toml::table& from, Benchmark& model) const {
    if (const toml::node* options = from.get("options")) read_options(*options, model.options);
    if (const toml::node* timeout = from.get("timeout")) model.timeout = number(*timeout, false);
    if (const toml::node* limit = from.get("tolerance")) model.tolerance = number(*limit, false);
    if (const toml::node* margin = from.get("margin")) {
      const std::string written = text(*margin);
      model.margin = at(*margin, [&] { return parse_margin(written); });
    }
  }

  std::map<std::string, ExpectedValue> read_expected(const toml::node& node) const {
    Names counters;
    for (const auto& [name, zero] : reports::amounts_of(Counters())) counters.emplace_back(name);
    Names known = counters;
    for (const TimeMetric& metric : kTimes) known.emplace_back(metric.name);
    check_keys(node, known);
    std::map<std::string, ExpectedValue> values;
    for (const auto& [name, value] : entries(node)) {
      const toml::source_region& where = value->source();
      values[name] = {number(*value, has(counters, name), has(counters, name)), where.begin.line,
                      where.begin.column, where.end.column - where.begin.column};
    }
    return values;
  }

  Benchmark read_model(const std::string& name, const toml::node& node, Benchmark model) const {
    check_keys(node, {"file", "inputs", "outputs", "batch", "expected", "options", "margin",
                      "timeout", "tolerance"});
    const toml::table& from = table(node);
    if (!from.contains("file"))
      refuse(node.source(), fmt::format("the model {} has no file", name));
    model.name = name;
    model.file = beside(text(*from.get("file")));
    read_settings(from, model);
    model.own_options = model.options;
    if (const toml::node* batch = from.get("batch"))
      model.batch = std::llround(number(*batch, true));
    if (const toml::node* inputs = from.get("inputs"); inputs && inputs->is_table()) {
      for (const auto& [input, file] : entries(*inputs))
        model.inputs.push_back(input + "=" + beside(text(*file)));
    } else if (inputs) {
      for (const std::string& file : texts(*inputs)) model.inputs.push_back(beside(file));
    }
    if (const toml::node* outputs = from.get("outputs")) {
      for (const std::string& file : texts(*outputs)) model.outputs.push_back(beside(file));
    }
    if (const toml::node* expected = from.get("expected")) {
      for (const Entry& entry : entries(*expected)) {
        at(*entry.second, [&] { check_architecture(entry.first, suite_.architectures); });
        model.expected[entry.first] = read_expected(*entry.second);
      }
    }
    return model;
  }

  std::filesystem::path path_;
  Suite suite_;
};

}  // namespace

Suite read_suite(const std::filesystem::path& path) { return SuiteReader(path).read(); }

void rewrite_suite(const std::filesystem::path& path, const Suite& suite,
                   std::vector<std::pair<ExpectedValue, std::string>> changes) {
  std::string text = suite.text;
  std::vector<size_t> line_starts{text.starts_with("\xef\xbb\xbf") ? 3U : 0U};
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\n') line_starts.push_back(i + 1);
  }
  // From the end, so that the places of the others hold.
  std::ranges::sort(changes, std::greater(), [](const auto& change) {
    return std::pair(change.first.line, change.first.column);
  });
  for (const auto& [place, replacement] : changes) {
    size_t at = line_starts.at(place.line - 1);
    for (size_t column = 1; column < place.column;)  // which counts characters, not bytes
      column += (text.at(++at) & 0xc0) == 0x80 ? 0 : 1;
    text.replace(at, place.length, replacement);
  }
  os::write_file(path, {text});
}

double parse_margin(const std::string& text) {
  std::istringstream stream(text);
  double value = -1;
  std::string unit;
  const bool is_number = !(stream >> value).fail();
  std::getline(stream >> std::ws, unit);
  if (!is_number || value < 0 || (unit != "%" && (!unit.empty() || value >= 1)))
    fail(R"(a margin is a percentage, as "5%", or a fraction below 1, as 0.05; it got {})", text);
  return unit.empty() ? value : value / 100;
}

}  // namespace pumice::perf
