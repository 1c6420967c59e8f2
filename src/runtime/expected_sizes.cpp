#include "runtime/expected_sizes.h"

#include <algorithm>
#include <bit>

namespace pumice {

ExpectedSizes::ExpectedSizes(const Executable& executable) : executable_(executable) {
  const std::vector<Stage>& stages = executable.schedule.stages;
  for (const NodeId id : executable.graph.measured) {
    const auto measures = [&](const Stage& stage) {
      return std::ranges::binary_search(stage.cpu_results, id);
    };
    stages_.push_back(static_cast<int>(std::ranges::find_if(stages, measures) - stages.begin()));
  }
  forget();
}

void ExpectedSizes::forget() {
  expected_.clear();
  for (const MeasuredSize& size : executable_.graph.measured_sizes)
    expected_.push_back(size.likely);
  needed_ = expected_;
}

Sizes ExpectedSizes::for_call(Sizes sizes) const {
  for (size_t i = 0; i < stages_.size(); ++i) {
    if (stages_[i] > 0) sizes[executable_.graph.first_measured_symbol + i] = expected_[i];
  }
  return sizes;
}

double ExpectedSizes::bytes_at(const Sizes& sizes) const {
  double total = 0;
  for (const Buffer& buffer : executable_.schedule.buffers) {
    auto bytes = static_cast<double>(size_of(buffer.type.dtype));
    for (const Expr& size : buffer.type.shape) bytes *= static_cast<double>(size.evaluate(sizes));
    if (buffer.arena == Arena::Activations) total = std::max(total, bytes);
  }
  return total;
}

// Each time, a size gets room that it never outgrows in this call, or all that are known become
// exact. So a call starts over at most twice for each stage.
void ExpectedSizes::grow(const Sizes& sizes, int stage) {
  constexpr double kTolerableWaste = 8;
  constexpr double kFewBytes = 64 << 20;
  const Graph& graph = executable_.graph;
  const Sizes before = expected_;
  Sizes exact = expected_;
  for (size_t i = 0; i < stages_.size(); ++i) {
    if (stages_[i] == 0 || stages_[i] > stage) continue;
    const int64_t size = exact[i] = needed_[i] = sizes[graph.first_measured_symbol + i];
    if (size <= expected_[i]) continue;
    const auto room = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(size, 1)));
    expected_[i] = size > 0 ? std::min(room, graph.measured_sizes[i].most) : size;
  }
  // A tensor may grow as a size falls, or with the product of two that are never large together.
  const Sizes roomy = std::exchange(expected_, exact);
  const double least = bytes_at(for_call(sizes));
  expected_ = roomy;
  if (roomy == before || bytes_at(for_call(sizes)) > kTolerableWaste * least + kFewBytes)
    expected_ = exact;
  if (expected_ == before) fail("internal error: memory was planned for {} in vain", sizes);
}

bool ExpectedSizes::tighten() { return std::exchange(expected_, needed_) != needed_; }

}  // namespace pumice
