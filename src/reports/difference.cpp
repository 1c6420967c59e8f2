#include "reports/difference.h"

#include <cmath>

#include "cpu/blocks.h"

namespace pumice::reports {

Difference difference(const Array& result, const Array& reference) {
  constexpr double kSmallestNorm = 1e-6;
  Difference found{.is_exact_type = !is_floating(reference.dtype) && !is_floating(result.dtype)};
  if (result.shape != reference.shape) {
    found.fault = fmt::format("its shape is {}, not {}", result.shape, reference.shape);
    return found;
  }
  const DType common = found.is_exact_type ? DType::Int64 : DType::Float64;
  const Array ours = cpu::dense(result, common);
  const Array theirs = cpu::dense(reference, common);
  const int64_t size = ours.size();
  int64_t unequal = 0;
  double squared_error = 0;
  double squared_norm = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (found.is_exact_type) {
      unequal += ours.as<int64_t>()[i] != theirs.as<int64_t>()[i];
    } else if (const double a = ours.as<double>()[i], b = theirs.as<double>()[i];
               std::isfinite(a) && std::isfinite(b)) {
      squared_error += (a - b) * (a - b);
      squared_norm += b * b;
    } else {
      unequal += a != b && !(std::isnan(a) && std::isnan(b));
    }
  }
  if (found.is_exact_type) {
    found.error = unequal == 0 ? 0 : static_cast<double>(unequal) / static_cast<double>(size);
    return found;
  }
  found.error = std::sqrt(squared_error) / std::max(std::sqrt(squared_norm), kSmallestNorm);
  if (unequal > 0)
    found.fault =
        fmt::format("{} of {} values are NaN or infinite on one side only", unequal, size);
  return found;
}

double tolerance_of(const Blueprint& blueprint) {
  const Graph& graph = blueprint.lowered().graph;
  bool has_halves = blueprint.uses_gpu() && blueprint.options().precision == Precision::Fp16;
  for (NodeId id = 0; id < graph.size(); ++id) has_halves |= is_half(graph[id].type.dtype);
  return has_halves ? 1e-2 : 1e-4;
}

}  // namespace pumice::reports
