#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "base/progress.h"

namespace pumice::cpu {
namespace {

template <typename T>
void keep_boxes(const Array& corners, double threshold, uint8_t* is_kept) {
  using Box = std::array<T, 4>;
  const auto area = [](const Box& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  std::vector<Box> kept;
  for (const Box& box : std::span(corners.as<Box>(), corners.shape[0])) {
    checkpoint();
    *is_kept = std::ranges::none_of(kept, [&](const Box& other) {
      const auto shared = [&](int axis) {
        return std::max<T>(
            0, std::min(other[axis + 2], box[axis + 2]) - std::max(other[axis], box[axis]));
      };
      const T both = shared(0) * shared(1);
      return both / (area(other) + area(box) - both) > threshold;
    });
    if (*is_kept++) kept.push_back(box);
  }
}

}  // namespace

Array run_suppress(const prim::Suppress& suppress, const Array& boxes) {
  const Array result = Array::allocate(DType::Bool, {boxes.shape[0]});
  const auto keep = boxes.dtype == DType::Float64 ? keep_boxes<double> : keep_boxes<float>;
  keep(dense(boxes), suppress.threshold, result.as<uint8_t>());
  return result;
}

}  // namespace pumice::cpu
