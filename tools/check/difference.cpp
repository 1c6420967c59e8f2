#include "tools/check/difference.h"

#include <cmath>
#include <ranges>
#include <utility>

#include "backends/cpu/blocks.h"

namespace pumice::reports {
namespace {

constexpr double kFloatTolerance = 1e-4;
constexpr double kHalfTolerance = 1e-2;
constexpr double kBfloat16Tolerance = 8 * kHalfTolerance;  // It has three bits fewer.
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

template <typename T>
bool are_same(T a, T b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

// The elements to compare. They are read in blocks, since a state may be far larger than an output.
struct Pairs {
  const Array& result;
  const Array& reference;
  const std::optional<Array>& original;

  template <typename T>
  void for_each(const auto& visit) const {
    const std::array readers{cpu::BlockReader(result), cpu::BlockReader(reference),
                             cpu::BlockReader(original.value_or(reference))};
    std::array<std::array<T, cpu::kBlock>, 3> scratch{};
    for (int64_t start = 0, size = result.size(); start < size; start += cpu::kBlock) {
      const int count = static_cast<int>(std::min<int64_t>(cpu::kBlock, size - start));
      const auto read = [&](int i) { return readers.at(i).read(start, count, scratch[i].data()); };
      const T* ours = read(0);
      const T* theirs = read(1);
      const T* before = original ? read(2) : nullptr;
      for (int i = 0; i < count; ++i) {
        if (!before || !are_same(ours[i], before[i]) || !are_same(theirs[i], before[i]))
          visit(start + i, ours[i], theirs[i]);
      }
    }
  }
};

// A norm hides a few wrong elements among many, so the error is at least the tolerance that the
// worst element needs. Those that no tolerance allows are a fault.
void bound_elements(const Pairs& pairs, double typical, Difference& found) {
  int64_t far_off = 0;
  std::string first;
  pairs.for_each<double>([&](int64_t i, double a, double b) {
    if (!std::isfinite(a) || !std::isfinite(b)) return;
    const double needed = std::abs(a - b) / (kElementFactor * (std::abs(b) + typical));
    found.error = std::max(found.error, needed);
    if (needed > kHalfTolerance && far_off++ == 0)
      first = fmt::format("at {}, is {:.7g}, not {:.7g}", position_of(i, pairs.result.shape), a, b);
  });
  if (far_off == 0) return;
  found.fault =
      fmt::format("{} of {} values are far off: the first, {}", far_off, found.elements, first);
}

Difference exact_difference(const Pairs& pairs) {
  Difference found{.is_exact_type = true};
  int64_t unequal = 0;
  pairs.for_each<int64_t>([&](int64_t, int64_t a, int64_t b) {
    found.finite_elements = ++found.elements;
    unequal += a != b;
  });
  if (unequal > 0) found.error = static_cast<double>(unequal) / static_cast<double>(found.elements);
  return found;
}

Difference floating_difference(const Pairs& pairs) {
  Difference found;
  int64_t unequal = 0;
  double squared_error = 0;
  double squared_norm = 0;
  pairs.for_each<double>([&](int64_t, double a, double b) {
    ++found.elements;
    if (std::isfinite(a) && std::isfinite(b)) {
      ++found.finite_elements;
      squared_error += (a - b) * (a - b);
      squared_norm += b * b;
    } else {
      unequal += !are_same(a, b);
      found.nan_elements += std::isnan(a) && std::isnan(b);
    }
  });
  const double norm = std::max(std::sqrt(squared_norm), kSmallestNorm);
  found.error = std::sqrt(squared_error) / norm;
  if (found.finite_elements > 0)
    bound_elements(pairs, norm / std::sqrt(found.finite_elements), found);
  if (unequal > 0) {
    found.fault = fmt::format("{} of {} values are NaN or infinite on one side only", unequal,
                              found.elements);
  }
  return found;
}

}  // namespace

Difference difference(const Array& result, const Array& reference,
                      const std::optional<Array>& original) {
  if (is_complex(result.dtype) || is_complex(reference.dtype) ||
      (original && is_complex(original->dtype))) {
    return difference(as_real(result), as_real(reference),
                      original ? std::optional(as_real(*original)) : std::nullopt);
  }
  if (result.shape != reference.shape)
    return {.fault = fmt::format("its shape is {}, not {}", result.shape, reference.shape)};
  const Pairs pairs{result, reference, original};
  return is_floating(reference.dtype) || is_floating(result.dtype) ? floating_difference(pairs)
                                                                   : exact_difference(pairs);
}

double tolerance_of(const Executable& executable) {
  const Graph& graph = executable.lowered->graph;
  if (executable.uses_gpu && executable.options.precision == Precision::Bf16)
    return kBfloat16Tolerance;
  bool has_halves = executable.uses_gpu && executable.options.precision == Precision::Fp16;
  for (NodeId id = 0; id < graph.size(); ++id) has_halves |= is_half(graph[id].type.dtype);
  return has_halves ? kHalfTolerance : kFloatTolerance;
}

}  // namespace pumice::reports
