// A comparison for a terminal, a job's summary and a spreadsheet.
#include <algorithm>

#include "reports/table.h"
#include "tools/gate/comparison.h"

namespace pumice::perf {
namespace {

using reports::printable;
using reports::Row;

std::string in_words(auto verdict) {
  std::string words = reports::word_for(verdict);
  std::ranges::replace(words, '_', ' ');
  return words;
}

std::string verdict_line(const Comparison& comparison) {
  std::map<std::string, int> counts;
  for (const JudgedModel& model : comparison.models) ++counts[in_words(model.verdict)];
  std::vector<std::string> parts;
  for (const auto& [verdict, count] : counts) parts.push_back(fmt::format("{} {}", count, verdict));
  return fmt::format("{}: {}", comparison.passed ? "Passed" : "Failed", fmt::join(parts, ", "));
}

std::string figure_text(const Figure& figure) {
  const double* time = std::get_if<double>(&figure);
  return time ? fmt::format("{:#.4g}", *time) : std::to_string(std::get<int64_t>(figure));
}

// Times always, and counters where they changed or are all that there is.
std::vector<Row> metric_rows(const Comparison& comparison) {
  std::vector<Row> rows{
      {"model", "architecture", "metric", "baseline", "result", "change", "verdict"}};
  for (const JudgedModel& model : comparison.models) {
    const size_t before = rows.size();
    for (const JudgedMetric& metric : model.metrics) {
      if (!metric.p_value && metric.verdict == MetricVerdict::Unchanged) continue;
      rows.push_back({model.name, model.architecture, metric.metric, figure_text(metric.baseline),
                      figure_text(metric.result),
                      metric.change ? fmt::format("{:+.1f}%", 100 * *metric.change) : "",
                      in_words(metric.verdict)});
    }
    if (rows.size() > before) continue;
    rows.push_back({model.name, model.architecture, model.metrics.empty() ? "" : "counters", "", "",
                    "", in_words(model.verdict)});
  }
  return rows;
}

std::vector<Row> kernel_rows(const JudgedModel& model) {
  std::vector<Row> rows{{"op", "module", "kernel", "baseline us", "result us", "of the change"}};
  for (const BlamedKernel& kernel : model.kernels) {
    rows.push_back(
        {kernel.name, kernel.module_path, kernel.variant, fmt::format("{:.1f}", kernel.baseline_us),
         fmt::format("{:.1f}", kernel.result_us), fmt::format("{:.0f}%", 100 * kernel.share)});
  }
  return rows;
}

std::vector<std::string> remarks(const Comparison& comparison) {
  std::vector<std::string> all;
  for (const JudgedModel& model : comparison.models) {
    std::vector<std::string> notes = model.notes;
    if (model.verdict == ModelVerdict::Noisy)
      notes.emplace_back("past the margin, but within noise. More processes would tell");
    for (const std::string& note : notes) all.push_back(label_of(model) + ": " + note);
  }
  return all;
}

std::string markdown_text(const std::string& text) {
  constexpr std::string_view kMarkup = "\\`*_[]<>|&~$#!@:";
  std::string escaped;
  for (const char letter : printable(text)) {
    if (kMarkup.find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::string markdown_table(const std::vector<Row>& rows, std::string_view alignment) {
  std::string text;
  for (const Row& row : rows) {
    for (const std::string& cell : row) text += fmt::format("| {} ", markdown_text(cell));
    text += "|\n";
    if (&row != rows.data()) continue;
    for (const char side : alignment) text += side == 'r' ? "|--:" : "|---";
    text += "|\n";
  }
  return text;
}

// What a row of the spreadsheet has beside its metric. With none, the verdict is the model's own.
struct RowHeading {
  std::string model, architecture;
  std::optional<double> margin;
  ModelVerdict verdict;
  PUMICE_FIELDS(model, architecture, margin, verdict)
};

constexpr std::string_view kMetricAlignment = "lllrrrl";
constexpr std::string_view kKernelAlignment = "lllrrr";

}  // namespace

std::string comparison_text(const Comparison& comparison) {
  std::string text = reports::format_table(metric_rows(comparison), kMetricAlignment, 2);
  for (const JudgedModel& model : comparison.models) {
    if (model.kernels.empty()) continue;
    text += fmt::format("\nKernels that account for {}\n{}", printable(label_of(model)),
                        reports::format_table(kernel_rows(model), kKernelAlignment, 2));
  }
  text += "\n";
  for (const std::string& remark : remarks(comparison)) text += printable(remark) + "\n";
  return text + verdict_line(comparison) + "\n";
}

std::string comparison_markdown(const Comparison& comparison) {
  std::string text = fmt::format("### {}\n\nCommit {} against {}.\n\n{}", verdict_line(comparison),
                                 markdown_text(comparison.results->commit),
                                 markdown_text(comparison.baseline->commit),
                                 markdown_table(metric_rows(comparison), kMetricAlignment));
  for (const JudgedModel& model : comparison.models) {
    if (model.kernels.empty()) continue;
    text += fmt::format("\n#### Kernels that account for {}\n\n{}", markdown_text(label_of(model)),
                        markdown_table(kernel_rows(model), kKernelAlignment));
  }
  for (const std::string& remark : remarks(comparison))
    text += fmt::format("\nNote on {}\n", markdown_text(remark));
  return text;
}

std::string comparison_csv(const Comparison& comparison) {
  std::vector<Document> records;
  for (const JudgedModel& model : comparison.models) {
    const auto heading = [&](std::optional<double> margin) {
      return Document::of(RowHeading{model.name, model.architecture, margin, model.verdict});
    };
    for (const JudgedMetric& metric : model.metrics)
      records.push_back(
          heading(metric.p_value ? model.margin : std::nullopt).with(Document::of(metric)));
    if (model.metrics.empty() || model.verdict == ModelVerdict::NotJudged)
      records.push_back(heading(std::nullopt));
  }
  return Document::of(records).csv({"model", "architecture", "metric", "baseline", "result",
                                    "change", "margin", "p_value", "verdict"});
}

}  // namespace pumice::perf
