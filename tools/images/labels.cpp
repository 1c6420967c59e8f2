#include "tools/images/labels.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "backends/cpu/blocks.h"
#include "base/bytes.h"
#include "base/os/paths.h"
#include "reports/document.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "tools/images/scores.h"

namespace pumice::cli {
namespace {

using Row = std::vector<double>;

// JSON carries no other text unchanged.
bool is_utf8(const std::string& text) {
  using reports::Document;
  return text.find('\0') == std::string::npos &&
         Document::parse(Document::of(text).on_one_line()).as<std::string>() == text;
}

double total_of(const Row& row) { return std::accumulate(row.begin(), row.end(), 0.0); }

Row exp_of(Row row, double shift = 0) {
  for (double& value : row) value = std::exp(value - shift);
  return row;
}

Row probabilities_of(const Row& row, Scores scores) {
  if (scores == Scores::LogProbabilities) return exp_of(row);
  if (scores != Scores::Logits) return row;
  Row weights = exp_of(row, std::ranges::max(row));
  const double total = total_of(weights);
  for (double& weight : weights) weight /= total;
  return weights;
}

// What the graph says, if the numbers bear it out. Rows that add up to 1 speak for themselves.
Scores judge(Scores by_graph, const std::vector<Row>& rows, DType dtype) {
  if (!is_floating(dtype)) return Scores::Unknown;
  const double rounding = size_of(dtype) > 2 ? 1e-4 : 1e-2;
  const auto gives_probabilities = [&](Scores scores, bool must_add_up) {
    return std::ranges::all_of(rows, [&](const Row& row) {
      const Row values = probabilities_of(row, scores);
      return std::ranges::all_of(values, [&](double p) { return p >= 0 && p <= 1 + rounding; }) &&
             (!must_add_up || (row.size() > 1 && std::abs(total_of(values) - 1) < rounding));
    });
  };
  if (by_graph == Scores::Probabilities || by_graph == Scores::LogProbabilities)
    return gives_probabilities(by_graph, false) ? by_graph : Scores::Unknown;
  for (const Scores scores : {Scores::Probabilities, Scores::LogProbabilities}) {
    if (gives_probabilities(scores, true)) return scores;
  }
  const bool has_softmax = by_graph == Scores::Logits && gives_probabilities(by_graph, true);
  return has_softmax ? by_graph : Scores::Unknown;
}

// NaN counts as the largest, as it does for `torch.topk`.
std::vector<size_t> best_five(const Row& row) {
  std::vector<size_t> order(row.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return std::isnan(row[i]) ? HUGE_VAL : row[i]; });
  order.resize(std::min<size_t>(order.size(), 5));
  return order;
}

}  // namespace

Labels::Labels(std::string path) : path_(std::move(path)) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  const Bytes file = read_file(utf8_path(path_));
  std::string_view text = file.text();
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    if (!is_utf8(line)) {
      fail("{} is not UTF-8 text, at line {}. Save it as UTF-8, with one label on each line", path_,
           names_.size() + 1);
    }
    names_.push_back(line.substr(0, line.find_last_not_of("\r \t") + 1));
  }
  while (!names_.empty() && names_.back().empty()) names_.pop_back();
}

std::string Labels::top_five(const Executable& executable,
                             const std::vector<Tensor>& outputs) const {
  const auto classes = std::ssize(names_);
  const auto output = std::ranges::find_if(outputs, [&](const Tensor& tensor) {
    return tensor.size() > 0 && !tensor.shape().empty() && tensor.shape().back() == classes;
  });
  if (output == outputs.end()) {
    std::vector<Extents> shapes;
    for (const Tensor& tensor : outputs) shapes.push_back(tensor.shape());
    fail("{} has {} labels, but no output ends in that size; their shapes are {}", path_, classes,
         fmt::join(shapes, ", "));
  }
  const Array values = cpu::dense(Array::of(*output), DType::Float64);
  std::vector<Row> rows;
  for (int64_t start = 0; start < values.size(); start += classes)
    rows.emplace_back(values.as<double>() + start, values.as<double>() + start + classes);

  const Scores scores =
      judge(scores_of(executable, output - outputs.begin()), rows, output->dtype());
  if (scores == Scores::Logits)
    note(executable.options, "the model gives logits, and the percentages are their softmax");
  std::string text;
  for (size_t row = 0; row < rows.size(); ++row) {
    if (rows.size() > 1) text += fmt::format("row {}\n", row);
    const Row shown = probabilities_of(rows[row], scores);
    for (const size_t i : best_five(rows[row])) {
      text += scores == Scores::Unknown ? fmt::format("{:11.5g}", shown[i])
                                        : fmt::format("{:6.1f}%", 100 * shown[i]);
      text += fmt::format("  {}\n", reports::printable(names_[i]));
    }
  }
  return text;
}

}  // namespace pumice::cli
