// What decides the exit status of every command that judges.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "backends/vulkan/adapter.h"
#include "pumice/options.h"

namespace pumice::reports {

/// Passes only if something was asked, and all that was asked was then judged good. So a path that
/// skips a judgement fails.
class Verdict {
 public:
  /// These are the exit statuses. The greatest stands for the whole.
  enum class Status : uint8_t { Good = 0, Failed = 1, BadInput = 2, NoDevice = 3 };

  class Question {
   public:
    explicit Question(std::string subject) : subject_(std::move(subject)) {}
    /// Does not undo a rejection.
    void approve() { is_approved_ = true; }
    /// `reason` completes a sentence that starts with the subject.
    void reject(const std::string& reason, Status status = Status::Failed);
    bool is_good() const { return is_approved_ && reasons_.empty(); }

   private:
    friend Verdict;
    std::string subject_;
    bool is_approved_ = false;
    std::vector<std::string> reasons_;
    Status status_ = Status::Failed;  // unless it is good
  };

  Question& ask(std::string subject) { return questions_.emplace_back(std::move(subject)); }
  void include(const Verdict& other);

  Status status() const;
  bool passed() const { return status() == Status::Good; }
  /// Why it does not pass, in sentences.
  std::vector<std::string> objections() const;

 private:
  std::deque<Question> questions_;
};

/// The GPU to judge or to time, or null if `options` ask for the CPU. Where a load would fall back
/// to the CPU, this throws DeviceError, unless it would fail on the file `model` anyway.
const vulkan::Adapter* adapter_under_test(const Options& options, const std::string& model = "");

}  // namespace pumice::reports
