#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "commands.h"
#include "cpu/blocks.h"
#include "files.h"
#include "formats/npy.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice::cli {
namespace {

std::vector<std::string> read_labels(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  const Bytes file = read_file(path);
  std::string_view text = file.text();
  if (text.find('\0') != std::string_view::npos)
    fail("{} is not UTF-8 text, with one label on each line", path);
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::istringstream lines{std::string(text)};
  std::vector<std::string> labels;
  for (std::string line; std::getline(lines, line);)
    labels.push_back(line.substr(0, line.find_last_not_of("\r \t") + 1));
  while (!labels.empty() && labels.back().empty()) labels.pop_back();
  return labels;
}

// Scores that are not probabilities already go through a softmax.
std::vector<double> as_probabilities(std::span<const double> scores) {
  std::vector<double> values(scores.begin(), scores.end());
  const auto total = [&] { return std::accumulate(values.begin(), values.end(), 0.0); };
  if (std::ranges::min(values) >= 0 && std::abs(total() - 1) < 1e-2) return values;
  const double largest = std::ranges::max(values);
  for (double& value : values) value = std::exp(value - largest);
  const double sum = total();
  for (double& value : values) value /= sum;
  return values;
}

std::string top_five(const std::vector<Tensor>& outputs, const std::vector<std::string>& labels,
                     const std::string& path) {
  const auto classes = std::ssize(labels);
  const auto scores = std::ranges::find_if(outputs, [&](const Tensor& output) {
    return output.size() > 0 && !output.shape().empty() && output.shape().back() == classes;
  });
  if (scores == outputs.end()) {
    std::vector<Extents> shapes;
    for (const Tensor& output : outputs) shapes.push_back(output.shape());
    fail("{} has {} labels, but no output ends in that size; their shapes are {}", path, classes,
         fmt::join(shapes, ", "));
  }
  const Array values = cpu::dense(Array::of(*scores), DType::Float64);
  std::string text;
  for (int64_t start = 0; start < values.size(); start += classes) {
    const std::vector<double> probabilities =
        as_probabilities({values.as<double>() + start, labels.size()});
    std::vector<size_t> order(labels.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t i) { return std::fmax(probabilities[i], -1.0); });
    if (values.size() > classes) text += fmt::format("row {}\n", start / classes);
    for (const size_t i : std::span(order).first(std::min<size_t>(order.size(), 5)))
      text += fmt::format("{:6.1f}%  {}\n", 100 * probabilities[i], reports::printable(labels[i]));
  }
  return text;
}

std::string preview(const std::string& name, const Tensor& tensor) {
  constexpr int64_t kShown = 6;
  const int64_t count = std::min(tensor.size(), kShown);
  const bool is_real = is_floating(tensor.dtype());
  const Array first = cpu::dense({tensor.dtype(), {count}, {1}, tensor.data<std::byte>()},
                                 is_real ? DType::Float64 : DType::Int64);
  const std::string values =
      is_real ? fmt::format("{:.5g}", fmt::join(std::span(first.as<double>(), count), " "))
              : fmt::format("{}", fmt::join(std::span(first.as<int64_t>(), count), " "));
  return fmt::format("{}  {}{}  {}{}\n", reports::printable(name), name_of(tensor.dtype()),
                     tensor.shape(), values, tensor.size() > count ? " ..." : "");
}

void write_outputs(const std::vector<Tensor>& outputs, const Arguments& arguments) {
  OutputFolder folder(arguments.output, kOutputNames);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor output = outputs[i];
    if (output.dtype() == DType::BFloat16) {
      note(arguments.options,
           fmt::format("output {} is bfloat16, which .npy lacks, and is saved as float32", i));
      output = cpu::copy_of(cpu::dense(Array::of(output), DType::Float32));
    }
    write_npy(folder.add(fmt::format("output_{}.npy", i)), output);
  }
  folder.commit();
}

}  // namespace

ExitStatus run_command(const Arguments& arguments) {
  const std::vector<std::string> labels =
      arguments.labels.empty() ? std::vector<std::string>() : read_labels(arguments.labels);
  Session session(Source(arguments.model), arguments.options);
  const std::vector<Tensor> outputs = session.run(read_inputs(arguments, session.blueprint()));
  if (!arguments.output.empty()) write_outputs(outputs, arguments);
  if (!arguments.labels.empty()) {
    fmt::print("{}", top_five(outputs, labels, arguments.labels));
  } else if (arguments.output.empty()) {
    for (size_t i = 0; i < outputs.size(); ++i)
      fmt::print("{}", preview(session.blueprint().program().output_names[i], outputs[i]));
  }
  return kDone;
}

}  // namespace pumice::cli
