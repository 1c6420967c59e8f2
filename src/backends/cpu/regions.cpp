#include <algorithm>
#include <array>
#include <limits>

#include "backends/cpu/kernels.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

// The two pixels around a step along one axis, and the weight of the second.
template <typename T>
struct Between {
  int64_t low;
  int64_t high;
  T weight;
};

template <typename T>
std::vector<Between<T>> steps_of(const Array& spans, int64_t bin, int64_t size, bool samples) {
  const auto [first, count, origin, side, parts] =
      spans.as<std::array<T, prim::Regions::kSpanFields>>()[bin];
  std::vector<Between<T>> steps;
  for (int64_t step = 0; step < static_cast<int64_t>(count); ++step) {
    T place = first + static_cast<T>(step);
    if (samples) place = origin + (place + T{0.5}) * side / parts;
    if (!(place >= -1 && place <= static_cast<T>(size))) continue;
    place = std::clamp<T>(place, 0, static_cast<T>(size - 1));
    const int64_t low = std::min(static_cast<int64_t>(place), size - 1);
    steps.push_back({low, std::min(low + 1, size - 1), place - static_cast<T>(low)});
  }
  return steps;
}

template <typename T>
void pool_bin(const prim::Regions& how, Arrays in, const Array& result, int64_t bin) {
  using Kind = prim::Regions::Kind;
  const Extents& pictures = in[0].shape;
  const Extents& shape = result.shape;
  const int64_t bins = shape[1] * shape[2];
  const int64_t region = bin / bins;
  const int64_t stride = how.is_by_position ? bins : 1;
  const T* picture = in[0].as<T>() + in[3].as<int32_t>()[region] * (in[0].size() / pictures[0]) +
                     (how.is_by_position ? bin % bins : 0);
  const auto pixel = [&](int64_t y, int64_t x) {
    return picture + (y * pictures[2] + x) * pictures[3];
  };
  const bool samples = how.kind == Kind::Samples;
  const auto across = steps_of<T>(in[2], region * shape[2] + bin % shape[2], pictures[2], samples);
  T* out = result.as<T>() + bin * shape[3];
  std::fill_n(out, shape[3], how.kind == Kind::Max ? std::numeric_limits<float>::lowest() : 0);
  for (const auto& y : steps_of<T>(in[1], bin / shape[2], pictures[1], samples)) {
    for (const auto& x : across) {
      const auto along_row = [&](int64_t row, int64_t at) {
        return (1 - x.weight) * pixel(row, x.low)[at] + x.weight * pixel(row, x.high)[at];
      };
      for (int64_t channel = 0; channel < shape[3]; ++channel) {
        const int64_t at = channel * stride;
        const T value =
            samples ? (1 - y.weight) * along_row(y.low, at) + y.weight * along_row(y.high, at)
                    : pixel(y.low, x.low)[at];
        out[channel] = how.kind == Kind::Max ? std::max(out[channel], value) : out[channel] + value;
      }
    }
  }
}

}  // namespace

Array run_regions(const prim::Regions& how, Arrays inputs, const Extents& shape) {
  const std::array in{dense(inputs[0]), dense(inputs[1]), dense(inputs[2]), dense(inputs[3])};
  const Array result = Array::allocate(in[0].dtype, shape);
  const auto pool = result.dtype == DType::Float64 ? pool_bin<double> : pool_bin<float>;
  parallel_for(shape[0] * shape[1] * shape[2], shape[2], [&](int64_t begin, int64_t end) {
    for (int64_t bin = begin; bin < end; ++bin) pool(how, in, result, bin);
  });
  return result;
}

}  // namespace pumice::cpu
