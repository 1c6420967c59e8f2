// All that a call gives or changes, and the judging of that against a reference.
#pragma once

#include "runtime/session.h"
#include "tools/check/check_report.h"
#include "tools/check/difference.h"
#include "tools/check/verdict.h"

namespace pumice::reports {

struct Effect {
  enum class Kind : uint8_t { Output, WrittenInput, State };
  Kind kind;
  std::string name;
  Array value;
  /// What a written input was given as, or a state was saved as.
  std::optional<Array> original;
};
/// The outputs, then the inputs that the model writes to, then the states.
using Effects = std::vector<Effect>;

/// Names `values`, which are in the order of effects and may stop short.
Effects effects_of(const Executable& executable, std::span<const Array> inputs,
                   const std::vector<Array>& values);
Effects outputs_as_effects(const Executable& executable, const std::vector<Tensor>& outputs);
/// The user's own values. Throws unless there are none, or one for each output.
Effects expected_effects(const Executable& executable, const std::vector<Array>& expected);

/// Calls from the session's present state, on copies of `inputs`.
Effects call_on_copies(Session& session, std::span<const Array> inputs,
                       const Instrumentation& instrumentation = {}, const Inspector& inspect = {});

/// A model on the CPU, with no fusion and no rewrite. It starts from the saved state.
class Reference {
 public:
  Reference(const Executable& executable, std::span<const Array> inputs, uint64_t seed);

  /// Advances the state. Throws if the model refuses the call.
  Effects call();
  /// Values of the lowered graph in the next call, which is not made.
  cpu::Values values_of(std::span<const NodeId> wanted) const;

 private:
  cpu::Values evaluate(std::span<const NodeId> targets) const;

  const Executable& executable_;
  std::span<const Array> inputs_;
  uint64_t seed_;
  uint64_t calls_ = 0;
  Graph graph_;
  Sizes sizes_;
  std::vector<Array> states_;
};

/// Calls both from the saved state: once, or several times if the model has state, which a single
/// call would never read back. `visit` gets each call's number, from 1, and must keep the state.
void call_side_by_side(
    Session& session, std::span<const Array> inputs,
    const std::function<void(int call, const Effects& ours, const Effects& theirs)>& visit);

class Examiner {
 public:
  explicit Examiner(double tolerance) : tolerance_(tolerance) {}

  /// Gives a finding for each of `theirs`, which in messages are `whose`.
  std::vector<Finding> compare(const Effects& ours, const Effects& theirs, std::string_view whose,
                               int call = 1);
  /// Fails if no value was compared.
  Verdict verdict() const;
  double worst_error() const { return worst_error_; }

 private:
  double tolerance_;
  double worst_error_ = 0;
  bool has_compared_values_ = false;
  Verdict verdict_;
};

}  // namespace pumice::reports
