#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace pumice::perf {

constexpr double kDefaultMargin = 0.05;

/// Options of loading and of images, as text, by their names with underscores.
using OptionTexts = std::map<std::string, std::vector<std::string>>;

/// A number in a suite's file. Lines and columns count from 1.
struct ExpectedValue {
  double value;
  size_t line;
  size_t column;
  size_t length;
};

struct Benchmark {
  std::string name;
  std::string file;
  std::vector<std::string> inputs;  // as -i takes them
  std::vector<std::string> outputs;
  OptionTexts options;
  double margin = kDefaultMargin;
  double timeout = 600;
  double tolerance = 0;     // 0 for the one that fits the precision
  int64_t batch = 0;        // 0 for the first size of the first input
  OptionTexts own_options;  // those in the suite, which flags do not replace
  /// By architecture, then by metric.
  std::map<std::string, std::map<std::string, ExpectedValue>> expected;
};

struct Suite {
  std::vector<Benchmark> models;
  std::vector<std::string> architectures;  // what "all" stands for, if it is not empty
  std::string text;  // that it was read from, to which the places of its values refer
};

/// Paths in the file are relative to it. Every error gives its line.
Suite read_suite(const std::filesystem::path& path);

/// Writes the suite's text, with new text in place of some of its expected values.
void rewrite_suite(const std::filesystem::path& path, const Suite& suite,
                   std::vector<std::pair<ExpectedValue, std::string>> changes);

/// "5%" or "0.05".
double parse_margin(const std::string& text);

}  // namespace pumice::perf
