#include "ops/payloads.h"

#include <algorithm>

#include "ops/functions.h"

namespace pumice::ops {
namespace {

// The axes that have more than one element, innermost first.
std::vector<int> by_stride(const Array& array) {
  std::vector<int> axes = axis_range(0, array.rank());
  std::erase_if(axes, [&](int axis) { return array.shape[axis] == 1; });
  std::ranges::stable_sort(axes, {}, [&](int axis) { return array.strides[axis]; });
  return axes;
}

// Whether each axis steps over all of those inside it, so that no element shows twice.
bool is_nested(const Array& array) {
  int64_t reach = 0;
  for (const int axis : by_stride(array)) {
    if (array.strides[axis] <= reach) return false;
    reach += (array.shape[axis] - 1) * array.strides[axis];
  }
  return true;
}

uintptr_t begin_of(const Array& array) { return reinterpret_cast<uintptr_t>(array.data); }

uintptr_t end_of(const Array& array) {
  int64_t last = 0;
  for (int axis = 0; axis < array.rank(); ++axis)
    last += (array.shape[axis] - 1) * array.strides[axis];
  return begin_of(array) + (last + 1) * size_of(array.dtype);
}

}  // namespace

std::vector<Array> shared_stretches(const std::vector<Array>& payloads,
                                    const std::vector<Array>& written) {
  std::vector<Array> sorted = payloads;
  std::erase_if(sorted, [](const Array& array) { return array.size() == 0; });
  std::ranges::sort(sorted, {}, begin_of);
  std::vector<Array> stretches;
  for (auto first = sorted.begin(), next = first; first != sorted.end(); first = next) {
    uintptr_t end = end_of(*first);
    for (; next != sorted.end() && begin_of(*next) < end; ++next)
      end = std::max(end, end_of(*next));
    const auto is_written = [&](const Array& array) {
      return std::ranges::count(written, array) != 0;
    };
    const auto is_tied = [&](const Array& array) { return array == *first; };
    if (std::all_of(first, next, is_tied) || std::none_of(first, next, is_written)) continue;
    for (auto other = first; other != next; ++other) {
      if (other->dtype == first->dtype) continue;
      fail(
          "it writes to memory that it holds both as {} and as {}. Give each buffer memory of its "
          "own, with clone()",
          name_of(first->dtype), name_of(other->dtype));
    }
    const auto count = static_cast<int64_t>((end - begin_of(*first)) / size_of(first->dtype));
    stretches.push_back({first->dtype, {count}, {1}, first->data, first->owner});
  }
  return stretches;
}

std::optional<Value> view_within(Value memory, const Array& stretch, const Array& payload) {
  if (payload.size() == 0 || begin_of(payload) < begin_of(stretch) ||
      begin_of(payload) >= end_of(stretch)) {
    return std::nullopt;
  }
  const auto offset =
      static_cast<int64_t>((begin_of(payload) - begin_of(stretch)) / size_of(stretch.dtype));
  const Shape shape(payload.shape.begin(), payload.shape.end());
  const Coordinates axes = axes_of(shape);
  Expr position = offset;
  for (int axis = 0; axis < payload.rank(); ++axis)
    position = position + axes[axis] * payload.strides[axis];
  if (!is_nested(payload)) return reindex(memory, shape, {position});

  Expr rest = Expr::index(0, memory.shape(0)) - offset;
  IndexMap inverse{Coordinates(payload.rank()), less(-1, rest)};
  const std::vector<int> order = by_stride(payload);
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    inverse.coordinates[*axis] = rest / payload.strides[*axis];
    inverse.valid = inverse.valid * less(rest, shape[*axis] * payload.strides[*axis]);
    rest = rest % payload.strides[*axis];
  }
  inverse.valid = inverse.valid * less(rest, 1);
  return view(memory, shape, {{{position}}, inverse});
}

}  // namespace pumice::ops
