#include "reports/difference.h"

#include <cmath>
#include <ranges>
#include <utility>

#include "cpu/blocks.h"

namespace pumice::reports {
namespace {

constexpr double kFloatTolerance = 1e-4;
constexpr double kHalfTolerance = 1e-2;
// Wider than in python/pumice/sweep/comparison.py, whose blocks are well conditioned. Pretrained
// Whisper on noise, with only its operands rounded in PyTorch, has elements 23 tolerances off.
constexpr double kElementFactor = 32;
constexpr double kSmallestNorm = 1e-6;

Extents position_of(int64_t offset, Extents shape) {
  for (int64_t& extent : shape | std::views::reverse) {
    const int64_t index = offset % extent;
    offset /= std::exchange(extent, index);
  }
  return shape;
}

// A norm hides a few wrong elements among many, so the error is at least the tolerance that the
// worst element needs. Those that no tolerance allows are a fault.
void bound_elements(const Array& ours, const Array& theirs, double typical, Difference& found) {
  const int64_t size = ours.size();
  int64_t far_off = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < size; ++i) {
    const double a = ours.as<double>()[i];
    const double b = theirs.as<double>()[i];
    if (!std::isfinite(a) || !std::isfinite(b)) continue;
    const double needed = std::abs(a - b) / (kElementFactor * (std::abs(b) + typical));
    found.error = std::max(found.error, needed);
    if (needed > kHalfTolerance && far_off++ == 0) first = i;
  }
  if (far_off == 0) return;
  found.fault = fmt::format("{} of {} values are far off: the first, at {}, is {:.7g}, not {:.7g}",
                            far_off, size, position_of(first, ours.shape), ours.as<double>()[first],
                            theirs.as<double>()[first]);
}

}  // namespace

Difference difference(const Array& result, const Array& reference) {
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
  int64_t finite = 0;
  double squared_error = 0;
  double squared_norm = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (found.is_exact_type) {
      unequal += ours.as<int64_t>()[i] != theirs.as<int64_t>()[i];
    } else if (const double a = ours.as<double>()[i], b = theirs.as<double>()[i];
               std::isfinite(a) && std::isfinite(b)) {
      ++finite;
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
  const double norm = std::max(std::sqrt(squared_norm), kSmallestNorm);
  found.error = std::sqrt(squared_error) / norm;
  if (finite > 0) bound_elements(ours, theirs, norm / std::sqrt(finite), found);
  if (unequal > 0)
    found.fault =
        fmt::format("{} of {} values are NaN or infinite on one side only", unequal, size);
  return found;
}

double tolerance_of(const Blueprint& blueprint) {
  const Graph& graph = blueprint.lowered().graph;
  bool has_halves = blueprint.uses_gpu() && blueprint.options().precision == Precision::Fp16;
  for (NodeId id = 0; id < graph.size(); ++id) has_halves |= is_half(graph[id].type.dtype);
  return has_halves ? kHalfTolerance : kFloatTolerance;
}

}  // namespace pumice::reports
