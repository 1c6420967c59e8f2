#include <algorithm>
#include <optional>

#include "backends/cpu/blocks.h"
#include "base/os/paths.h"
#include "frontends/npy.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "runtime/session.h"
#include "tools/cli/commands.h"
#include "tools/cli/files.h"
#include "tools/images/labels.h"

namespace pumice::cli {
namespace {

std::string preview(const std::string& name, const Tensor& tensor) {
  constexpr int64_t kShown = 6;
  const int64_t count = std::min(tensor.size(), kShown);
  const Array first{tensor.dtype(), {count}, {1}, tensor.data<std::byte>()};
  std::vector<std::string> shown;
  const bool is_whole = !is_floating(part_of(first.dtype));
  const Array numbers = cpu::dense(as_real(first), is_whole ? DType::Int64 : DType::Float64);
  for (int64_t i = 0; i < count; ++i) {
    const auto* reals = numbers.as<double>();
    if (is_complex(first.dtype)) {
      shown.push_back(fmt::format("{:.5g}{:+.5g}j", reals[2 * i], reals[2 * i + 1]));
    } else {
      shown.push_back(is_whole ? fmt::to_string(numbers.as<int64_t>()[i])
                               : fmt::format("{:.5g}", reals[i]));
    }
  }
  return fmt::format("{}  {}{}  {}{}\n", reports::printable(name), name_of(tensor.dtype()),
                     tensor.shape(), fmt::join(shown, " "), tensor.size() > count ? " ..." : "");
}

void write_outputs(const std::vector<Tensor>& outputs, const Arguments& arguments) {
  OutputFolder folder(utf8_path(arguments.output), kOutputNames);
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
  std::optional<Labels> labels;
  if (!arguments.labels.empty()) labels.emplace(arguments.labels);
  Session session(Source(utf8_path(arguments.model)), arguments.options);
  const std::vector<Tensor> outputs = session.run(read_inputs(arguments, session.executable()));
  const std::string ranking = labels ? labels->top_five(session.executable(), outputs) : "";
  if (!arguments.output.empty()) write_outputs(outputs, arguments);
  if (labels) {
    fmt::print("{}", ranking);
  } else if (arguments.output.empty()) {
    for (size_t i = 0; i < outputs.size(); ++i)
      fmt::print("{}", preview(session.executable().program->output_names[i], outputs[i]));
  }
  return kDone;
}

}  // namespace pumice::cli
