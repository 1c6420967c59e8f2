#include "tools/check/verdict.h"

#include <algorithm>

#include "base/os/paths.h"
#include "frontends/program_file.h"
#include "runtime/devices.h"

namespace pumice::reports {

void Verdict::Question::reject(const std::string& reason, Status status) {
  reasons_.push_back(reason);
  status_ = std::max(status_, status);
}

void Verdict::include(const Verdict& other) {
  questions_.insert(questions_.end(), other.questions_.begin(), other.questions_.end());
}

Verdict::Status Verdict::status() const {
  Status worst = questions_.empty() ? Status::Failed : Status::Good;
  for (const Question& question : questions_) {
    if (!question.is_good()) worst = std::max(worst, question.status_);
  }
  return worst;
}

std::vector<std::string> Verdict::objections() const {
  if (questions_.empty()) return {"there was nothing to judge"};
  std::vector<std::string> all;
  const auto add = [&](const Question& question, const std::string& reason) {
    const std::string sentence = question.subject_ + " " + reason;
    if (std::ranges::count(all, sentence) == 0) all.push_back(sentence);
  };
  for (const Question& question : questions_) {
    for (const std::string& reason : question.reasons_) add(question, reason);
    if (!question.is_approved_ && question.reasons_.empty()) add(question, "was not judged");
  }
  return all;
}

const vulkan::Adapter* adapter_under_test(const Options& options, const std::string& model) {
  if (options.compute_units != ComputeUnits::All || !options.device.empty())
    return choose_adapter(options);
  Options strict = options;
  strict.compute_units = ComputeUnits::GpuOnly;
  try {
    return choose_adapter(strict);
  } catch (const DeviceError& error) {
    if (!model.empty()) methods_in(Source(utf8_path(model)));
    fail<DeviceError>(
        "{}. Name a device with --device, or ask for the CPU with --compute-units cpu_only",
        error.what());
  }
}

}  // namespace pumice::reports
