#include "compiler/schedule/work.h"

#include <algorithm>

#include "kernels/template.h"

namespace pumice {

int64_t bytes_moved(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes) {
  // A table is read only in part, and a cache written only in part.
  std::map<BufferId, int64_t> elements;
  const int64_t work = (kernel.batch * kernel.rows * kernel.columns).evaluate(sizes);
  const auto touch = [&](BufferId id, bool indexed) {
    const int64_t size = schedule.buffers[id].type.size().evaluate(sizes);
    elements[id] =
        std::max(elements[id], indexed && kernel.operands.empty() ? std::min(size, work) : size);
  };
  for (const Scalar& scalar : kernel.scalars) {
    if (scalar.kind == Scalar::Kind::Load) touch(scalar.buffer, !scalar.inputs.empty());
  }
  for (const Store& store : kernel.stores) touch(store.buffer, !store.checked.empty());
  int64_t bytes = 0;
  for (const auto& [id, count] : elements)
    bytes += count * static_cast<int64_t>(size_of(schedule.buffers[id].type.dtype));
  return bytes;
}

double work_of(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes) {
  // An access at a position that was read from a tensor may have a cache line to itself.
  constexpr double kLineBytes = 64;
  const auto is_scattered = [](const auto& access) { return !access.checked.empty(); };
  const auto is_gathered = [](const Scalar& scalar) {
    return scalar.kind == Scalar::Kind::Load && !scalar.inputs.empty();
  };
  const auto irregular = static_cast<double>(std::ranges::count_if(kernel.scalars, is_gathered) +
                                             std::ranges::count_if(kernel.stores, is_scattered));
  const auto elements =
      static_cast<double>((kernel.batch * kernel.rows * kernel.columns).evaluate(sizes));
  const double bytes = static_cast<double>(bytes_moved(kernel, schedule, sizes)) +
                       irregular * kLineBytes * elements / kernel.lanes;
  return static_cast<double>(kernel.flops.evaluate(sizes)) +
         kWorkPerByte * bytes * kernel.kind->passes(kernel, sizes);
}

}  // namespace pumice
