#include "compiler/schedule/work.h"

#include <algorithm>
#include <cmath>

#include "kernels/template.h"

namespace pumice {

namespace {

double elements_of(const Kernel& kernel, const Sizes& sizes) {
  double count = 1;
  for (const Expr* extent : {&kernel.batch, &kernel.rows, &kernel.columns})
    count *= static_cast<double>(extent->evaluate(sizes));
  return count;
}

}  // namespace

int64_t bytes_moved(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes) {
  // A table is read only in part, and a cache written only in part.
  double work = kernel.operands.empty() ? elements_of(kernel, sizes) : INFINITY;
  if (std::holds_alternative<prim::GroupedMatmul>(kernel.primitive))
    work = elements_of(kernel, sizes) * static_cast<double>(kernel.depth.evaluate(sizes));
  int64_t bytes = 0;
  for (const Access& access : kernel.accesses) {
    const TensorType& type = schedule.buffers[access.buffer].type;
    const bool is_stored = std::ranges::count(kernel.stores, access.buffer, &Store::buffer) != 0;
    const double count = std::min(
        static_cast<double>(std::min(type.size_at(sizes), access.span)),
        (is_stored && std::isinf(work) && access.direct_uses == 0 ? elements_of(kernel, sizes)
                                                                  : work) *
            std::max(access.direct_uses, 1));
    bytes += static_cast<int64_t>(count) * static_cast<int64_t>(size_of(type.dtype));
  }
  return bytes;
}

double work_of(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes) {
  // An access at a position that was read from a tensor may have a cache line to itself.
  constexpr double kLineBytes = 64;
  const double bytes =
      static_cast<double>(bytes_moved(kernel, schedule, sizes)) +
      kernel.indexed_accesses * kLineBytes * elements_of(kernel, sizes) / kernel.lanes;
  return static_cast<double>(kernel.flops.evaluate(sizes)) +
         kWorkPerByte * bytes * kernel.kind->passes(kernel, sizes);
}

}  // namespace pumice
