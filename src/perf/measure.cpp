#include "perf/measure.h"

#include "perf/breakdown.h"
#include "perf/identity.h"
#include "reports/check.h"
#include "reports/difference.h"
#include "reports/plan.h"
#include "runtime/devices.h"

namespace pumice::perf {
namespace {

using reports::rounded;
using vulkan::Timing;

Json counters_of(const Json& plan) {
  const Json& summary = plan["summary"];
  return {{"dispatches", summary["dispatches"]},
          {"cpu_ops", summary["cpu"]},
          {"transfer_bytes", summary["transfer_bytes"]},
          {"peak_bytes", summary["peak_bytes"]}};
}

class Verifier {
 public:
  Verifier(const Blueprint& blueprint, std::span<const Array> inputs, const MeasureRequest& request)
      : names_(blueprint.program().output_names),
        references_(request.expected),
        given_(references_.size()),
        tolerance_(request.tolerance > 0 ? request.tolerance : reports::tolerance_of(blueprint)) {
    if (given_ > names_.size())
      fail("{} expected files were given, but the model has {} outputs", given_, names_.size());
    const auto others =
        std::span(blueprint.lowered().graph.outputs).subspan(given_, names_.size() - given_);
    const cpu::Values values = reports::reference_values(blueprint, inputs, others);
    for (const NodeId id : others) references_.push_back(values.at(id));
  }

  void verify(const std::vector<Tensor>& outputs) {
    for (size_t i = 0; i < references_.size(); ++i) {
      const auto found = reports::difference(Array::of(outputs.at(i)), references_[i]);
      worst_ = std::max(worst_, found.error);
      if (found.within(tolerance_)) continue;
      const std::string size = fmt::format("the error is {:.2g}, and {:g} is allowed", found.error,
                                           found.is_exact_type ? 0 : tolerance_);
      fail<WrongOutput>("the output {} does not match {}: {}", names_[i],
                        i < given_ ? "its expected file" : "the CPU's (see `pumice check`)",
                        found.fault.empty() ? size : found.fault);
    }
  }
  double worst_error() const { return worst_; }

 private:
  std::vector<std::string> names_;
  std::vector<Array> references_;
  size_t given_;
  double tolerance_;
  double worst_ = 0;
};

Json kernels_of(const Breakdown& breakdown) {
  Json kernels = Json::array();
  for (const Breakdown::Item& item : breakdown.items()) {
    if (item.ops.empty() && item.bytes == 0) continue;
    kernels.emplace_back(breakdown.describe(item))["time_us"] = rounded(item.time);
  }
  return kernels;
}

}  // namespace

Json measure(const MeasureRequest& request) {
  using Clock = CallLog::Clock;
  constexpr size_t kLeastSamples = 3;
  const vulkan::Adapter* adapter = choose_adapter(request.options);
  const auto device = adapter ? vulkan::Device::open(*adapter) : nullptr;  // No part of loading.
  const Clock::time_point start = Clock::now();
  const auto profile =
      adapter ? std::optional(profile_for(*adapter, request.options)) : std::nullopt;
  Session session(std::make_shared<Blueprint>(Source(request.model), request.options, profile),
                  adapter);
  const std::chrono::duration<double, std::milli> loading = Clock::now() - start;

  const Blueprint& blueprint = session.blueprint();
  const std::vector<Array> inputs = request.read_inputs(blueprint);
  const bool has_clock = !adapter || adapter->timestamp_bits > 0;
  const Timing whole = has_clock ? Timing::Stages : Timing::None;
  const Timing apart = has_clock ? Timing::Kernels : Timing::None;
  Stopwatch stopwatch(session, inputs);
  stopwatch.warm_up(whole, 0);
  std::optional<Verifier> verifier;
  if (request.verifies) verifier.emplace(blueprint, inputs, request).verify(stopwatch.outputs());

  stopwatch.warm_up(whole, 0.3 * request.seconds);
  const std::vector<TimedCall> calls =
      stopwatch.sample(whole, 0.5 * request.seconds, kLeastSamples);
  if (verifier) verifier->verify(stopwatch.outputs());
  const Breakdown breakdown(
      session, median_steps(stopwatch.sample(apart, 0.2 * request.seconds, kLeastSamples)),
      stopwatch.sizes());

  Json result{{"device", device_identity(blueprint)},
              {"counters", counters_of(breakdown.plan())},
              {"load_ms", rounded(loading.count())},
              {"batch", !inputs.empty() && inputs[0].rank() > 1 ? inputs[0].shape[0] : 1},
              {"kernels", kernels_of(breakdown)}};
  if (verifier) result["output_error"] = rounded(verifier->worst_error());
  for (const TimedCall& call : calls) {
    result["samples_ms"].push_back(rounded(call.duration / 1e3));
    const double working = call.time_in(adapter ? Step::Kind::Partition : Step::Kind::Cpu);
    if (has_clock) result["device_samples_ms"].push_back(rounded(working / 1e3));
  }
  return result;
}

Json count(const std::string& model, const Options& options) {
  const auto [planned, obstacles] = reports::plan_file(Source(model), options);
  if (!obstacles.empty()) throw Error(obstacles);
  const Json plan = Json::parse(planned.json());
  return {
      {"device", {{"name", plan["device"]}, {"architecture", plan["device"]}, {"type", "planned"}}},
      {"counters", counters_of(plan)}};
}

}  // namespace pumice::perf
