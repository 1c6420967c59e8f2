#include "tools/timing/measure.h"

#include "backends/cpu/blocks.h"
#include "base/os/paths.h"
#include "frontends/program_file.h"
#include "reports/plan.h"
#include "runtime/devices.h"
#include "tools/check/effects.h"
#include "tools/timing/architectures.h"
#include "tools/timing/breakdown.h"
#include "tools/timing/identity.h"

namespace pumice::perf {
namespace {

using reports::rounded;
using vulkan::Timing;

Counters counters_of(const reports::PlanReport& plan) {
  const reports::PlanSummary& summary = plan.summary;
  return {summary.dispatches, summary.cpu, summary.transfer_bytes, summary.peak_bytes};
}

InputIdentity describe_input(DType dtype, const Extents& shape) {
  return {std::string(name_of(dtype)), shape};
}

// FNV-1a, since `std::hash` may differ between builds.
std::string digest_of(const Array& input) {
  const Array elements = cpu::dense(input);
  uint64_t hash = 0xcbf29ce484222325;
  for (const uint8_t byte : std::span(elements.as<uint8_t>(), elements.nbytes()))
    hash = (hash ^ byte) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

std::vector<InputIdentity> describe_inputs(std::span<const Array> inputs, bool are_given) {
  std::vector<InputIdentity> described;
  for (const Array& input : inputs) {
    described.push_back(describe_input(input.dtype, input.shape));
    if (are_given) described.back().digest = digest_of(input);
  }
  return described;
}

// What a plan is made for.
std::vector<InputIdentity> describe_examples(const Source& model, const Options& options) {
  std::vector<InputIdentity> described;
  for (const std::string& method :
       options.method.empty() ? methods_in(model) : std::vector{options.method}) {
    const SourceProgram program = read_program(model, method);
    for (const UserInput& input : program.inputs) {
      described.push_back(
          describe_input(input.type.dtype, evaluate(input.type.shape, program.example_sizes())));
    }
  }
  return described;
}

class Verifier {
 public:
  /// Checks the first calls.
  Verifier(Session& session, std::span<const Array> inputs, const MeasureRequest& request)
      : executable_(session.executable()),
        examiner_(request.tolerance > 0 ? request.tolerance : reports::tolerance_of(executable_)),
        outputs_(reports::expected_effects(executable_, request.expected)),
        whose_(outputs_.empty() ? kOfTheCpu : "its expected file") {
    const ops::Lowered& lowered = *executable_.lowered;
    if (!outputs_.empty() && lowered.graph.states.empty() && lowered.mutated_inputs.empty()) return;
    reports::call_side_by_side(
        session, inputs, [&](int call, const auto& ours, const auto& theirs) {
          examiner_.compare(ours, theirs, kOfTheCpu, call);
          if (call > 1 || !request.expected.empty()) return;
          std::ranges::copy_if(theirs, std::back_inserter(outputs_),
                               [](const reports::Effect& effect) {
                                 return effect.kind == reports::Effect::Kind::Output;
                               });
        });
  }

  /// Throws unless these outputs of a first call, and all that was checked before, are right.
  void verify(const std::vector<Tensor>& outputs) {
    examiner_.compare(reports::outputs_as_effects(executable_, outputs), outputs_, whose_);
    if (const reports::Verdict verdict = examiner_.verdict(); !verdict.passed())
      throw WrongOutput(verdict.objections()[0]);
  }
  double worst_error() const { return examiner_.worst_error(); }

 private:
  static constexpr const char* kOfTheCpu = "the CPU's (see `pumice check`)";

  const Executable& executable_;
  reports::Examiner examiner_;
  reports::Effects outputs_;
  const char* whose_;
};

std::vector<TimedWork> kernels_of(const Breakdown& breakdown) {
  std::vector<TimedWork> kernels;
  for (const Breakdown::Item& item : breakdown.items()) {
    if (item.ops.empty() && item.bytes == 0) continue;
    kernels.push_back(breakdown.work_of(item));
  }
  return kernels;
}

}  // namespace

Measurement measure(const MeasureRequest& request) {
  using Clock = CallLog::Clock;
  constexpr size_t kLeastSamples = 3;
  const vulkan::Adapter* adapter = reports::adapter_under_test(request.options, request.model);
  const auto device = adapter ? vulkan::Device::open(*adapter) : nullptr;  // No part of loading.
  const Clock::time_point start = Clock::now();
  Session session(Source(utf8_path(request.model)), request.options, adapter);
  const std::chrono::duration<double, std::milli> loading = Clock::now() - start;

  const Executable& executable = session.executable();
  const std::vector<Array> inputs = request.read_inputs(executable);
  const bool has_clock = !adapter || adapter->timestamp_bits > 0;
  const Timing whole = has_clock ? Timing::Stages : Timing::None;
  const Timing apart = has_clock ? Timing::Kernels : Timing::None;
  std::optional<Verifier> verifier;
  if (request.verifies) verifier.emplace(session, inputs, request);
  Stopwatch stopwatch(session, inputs);
  stopwatch.warm_up(whole, 0);
  if (verifier) verifier->verify(stopwatch.outputs());

  stopwatch.warm_up(whole, 0.3 * request.seconds);
  const std::vector<TimedCall> calls =
      stopwatch.sample(whole, 0.5 * request.seconds, kLeastSamples);
  if (verifier) verifier->verify(stopwatch.outputs());
  const Breakdown breakdown(
      session, median_steps(stopwatch.sample(apart, 0.2 * request.seconds, kLeastSamples)),
      stopwatch.sizes());

  Measurement result{.device = device_identity(executable),
                     .inputs = describe_inputs(inputs, request.has_given_inputs),
                     .counters = counters_of(breakdown.plan()),
                     .load_ms = rounded(loading.count()),
                     .batch = !inputs.empty() && inputs[0].rank() > 1 ? inputs[0].shape[0] : 1,
                     .kernels = kernels_of(breakdown)};
  if (verifier) result.output_error = rounded(verifier->worst_error());
  result.samples_ms.emplace();
  if (has_clock) result.device_samples_ms.emplace();
  for (const TimedCall& call : calls) {
    result.samples_ms->push_back(rounded(call.duration / 1e3));
    const double working = call.time_in(adapter ? Step::Kind::Partition : Step::Kind::Cpu);
    if (has_clock) result.device_samples_ms->push_back(rounded(working / 1e3));
  }
  return result;
}

Measurement count(const std::string& model, const Options& options) {
  const vulkan::Adapter* adapter =
      options.target.empty() ? reports::adapter_under_test(options, model) : nullptr;
  const Source source(utf8_path(model));
  const reports::FilePlan planned = reports::plan_file(source, options);
  if (!planned.obstacles.empty()) throw Error(planned.obstacles);
  const std::string& device = planned.report.device;
  const std::string architecture = adapter ? architecture_of(adapter->profile) : device;
  return {.device = DeviceIdentity{device, architecture, kPlannedType},
          .inputs = describe_examples(source, options),
          .counters = counters_of(planned.report)};
}

}  // namespace pumice::perf
