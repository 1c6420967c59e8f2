// A comparison for a terminal, a job's summary and a spreadsheet.
#include "reports/table.h"
#include "tools/gate/compare.h"

namespace pumice::perf {
namespace {

using reports::printable;
using reports::Row;

std::string in_words(std::string verdict) {
  std::ranges::replace(verdict, '_', ' ');
  return verdict;
}

std::string verdict_line(const Json& comparison) {
  std::map<std::string, int> counts;
  for (const Json& model : comparison["models"]) ++counts[model["verdict"]];
  std::vector<std::string> parts;
  for (const auto& [verdict, count] : counts)
    parts.push_back(fmt::format("{} {}", count, in_words(verdict)));
  return fmt::format("{}: {}", comparison["passed"] == true ? "Passed" : "Failed",
                     fmt::join(parts, ", "));
}

// Times always, and counters where they changed or are all that there is.
std::vector<Row> metric_rows(const Json& comparison) {
  std::vector<Row> rows{
      {"model", "architecture", "metric", "baseline", "result", "change", "verdict"}};
  for (const Json& model : comparison["models"]) {
    const size_t before = rows.size();
    for (const Json& metric : model["metrics"]) {
      const bool is_time = metric.contains("p_value");
      if (!is_time && metric["verdict"] == "unchanged") continue;
      const auto figure = [&](const char* key) {
        return is_time ? fmt::format("{:#.4g}", metric[key].get<double>()) : metric[key].dump();
      };
      const Json& change = metric["change"];
      rows.push_back({model["name"], model["architecture"], metric["metric"], figure("baseline"),
                      figure("result"),
                      change.is_null() ? "" : fmt::format("{:+.1f}%", 100 * change.get<double>()),
                      in_words(metric["verdict"])});
    }
    if (rows.size() > before) continue;
    rows.push_back({model["name"], model["architecture"],
                    model["metrics"].empty() ? "" : "counters", "", "", "",
                    in_words(model["verdict"])});
  }
  return rows;
}

std::vector<Row> kernel_rows(const Json& model) {
  std::vector<Row> rows{{"op", "module", "kernel", "baseline us", "result us", "of the change"}};
  for (const Json& kernel : model["kernels"]) {
    rows.push_back({kernel["name"], kernel["module_path"], kernel["variant"],
                    fmt::format("{:.1f}", kernel["baseline_us"].get<double>()),
                    fmt::format("{:.1f}", kernel["result_us"].get<double>()),
                    fmt::format("{:.0f}%", 100 * kernel["share"].get<double>())});
  }
  return rows;
}

std::vector<std::string> remarks(const Json& comparison) {
  std::vector<std::string> all;
  for (const Json& model : comparison["models"]) {
    auto notes = model["notes"].get<std::vector<std::string>>();
    if (model["verdict"] == "noisy")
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

constexpr std::string_view kMetricAlignment = "lllrrrl";
constexpr std::string_view kKernelAlignment = "lllrrr";

}  // namespace

std::string comparison_text(const Json& comparison) {
  std::string text = reports::format_table(metric_rows(comparison), kMetricAlignment, 2);
  for (const Json& model : comparison["models"]) {
    if (model["kernels"].empty()) continue;
    text += fmt::format("\nKernels that account for {}\n{}", printable(label_of(model)),
                        reports::format_table(kernel_rows(model), kKernelAlignment, 2));
  }
  text += "\n";
  for (const std::string& remark : remarks(comparison)) text += printable(remark) + "\n";
  return text + verdict_line(comparison) + "\n";
}

std::string comparison_markdown(const Json& comparison) {
  std::string text = fmt::format("### {}\n\nCommit {} against {}.\n\n{}", verdict_line(comparison),
                                 markdown_text(comparison["results"]["commit"]),
                                 markdown_text(comparison["baseline"]["commit"]),
                                 markdown_table(metric_rows(comparison), kMetricAlignment));
  for (const Json& model : comparison["models"]) {
    if (model["kernels"].empty()) continue;
    text += fmt::format("\n#### Kernels that account for {}\n\n{}", markdown_text(label_of(model)),
                        markdown_table(kernel_rows(model), kKernelAlignment));
  }
  for (const std::string& remark : remarks(comparison))
    text += fmt::format("\nNote on {}\n", markdown_text(remark));
  return text;
}

std::string comparison_csv(const Json& comparison) {
  Json records = Json::array();
  for (const Json& model : comparison["models"]) {
    // A row with no metric has the model's own verdict.
    Json metrics = model["metrics"];
    if (metrics.empty() || model["verdict"] == "not_judged") metrics.push_back(Json::object());
    for (const Json& metric : metrics) {
      Json record{{"model", model["name"]},
                  {"architecture", model["architecture"]},
                  {"margin", metric.contains("p_value") ? model["margin"] : Json()},
                  {"verdict", model["verdict"]}};
      record.update(metric);
      records.push_back(record);
    }
  }
  return reports::format_csv(records, {"model", "architecture", "metric", "baseline", "result",
                                       "change", "margin", "p_value", "verdict"});
}

}  // namespace pumice::perf
