#include "runtime/written_inputs.h"

#include <algorithm>
#include <cstring>

#include "cpu/blocks.h"

namespace pumice {
namespace {

// In row-major order. `position` is all zeros, before and after.
void for_each_element(const Array& array, Extents& position, const auto& visit) {
  int64_t offset = 0;
  for (int64_t i = 0, size = array.size(); i < size; ++i) {
    visit(i, array.element(offset));
    for (int axis = array.rank() - 1; axis >= 0; --axis) {
      offset += array.strides[axis];
      if (++position[axis] < array.shape[axis]) break;
      offset -= std::exchange(position[axis], 0) * array.strides[axis];
    }
  }
}

using Span = std::pair<const std::byte*, const std::byte*>;

Span bounds_of(const Array& array) {
  int64_t first = 0;
  int64_t last = 0;
  for (int axis = 0; axis < array.rank(); ++axis)
    (array.strides[axis] < 0 ? first : last) += array.strides[axis] * (array.shape[axis] - 1);
  return {array.element(first), array.element(last + 1)};
}

// The bytes of its elements, in order of address.
std::vector<Span> spans_of(const Array& array) {
  if (array.is_contiguous()) return {bounds_of(array)};
  std::vector<Span> spans;
  Extents position(array.rank());
  for_each_element(array, position, [&](int64_t, const std::byte* at) {
    spans.emplace_back(at, at + size_of(array.dtype));
  });
  std::ranges::sort(spans);
  return spans;
}

bool overlaps_itself(const Array& array) {
  // It cannot if each stride clears all the smaller ones, as in any slice or transpose.
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape[axis] > 1) axes.emplace_back(std::abs(array.strides[axis]), array.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) {
      const std::vector<Span> spans = spans_of(array);
      return std::ranges::adjacent_find(spans) != spans.end();
    }
    reach += stride * (size - 1);
  }
  return false;
}

// The columns of one matrix interleave without sharing anything.
bool share_memory(const Array& a, const Array& b) {
  const auto meet = [](const Span& x, const Span& y) {
    return std::less()(x.first, y.second) && std::less()(y.first, x.second);
  };
  if (!b.data || b.size() == 0 || !meet(bounds_of(a), bounds_of(b))) return false;
  const std::vector<Span> first = spans_of(a);
  const std::vector<Span> second = spans_of(b);
  for (auto x = first.begin(), y = second.begin(); x != first.end() && y != second.end();) {
    if (meet(*x, *y)) return true;
    ++(x->second <= y->first ? x : y);
  }
  return false;
}

}  // namespace

void check_written_inputs(const Blueprint& blueprint, std::span<const Array> inputs) {
  const std::vector<UserInput>& expected = blueprint.program().inputs;
  for (const int written : blueprint.lowered().mutated_inputs) {
    if (inputs[written].size() == 0) continue;
    for (int other = 0; other < std::ssize(inputs); ++other) {
      if (other == written ? overlaps_itself(inputs[written])
                           : share_memory(inputs[written], inputs[other])) {
        fail("the model writes to its input {}, which shares memory with {}. Pass a copy",
             expected[written].name, other == written ? "itself" : expected[other].name);
      }
    }
  }
}

WriteBack::WriteBack(const Array& input, const Array& before, const Array& after)
    : input_(input),
      after_(cpu::dense(Array::of(cpu::copy_of(after)), input.dtype)),
      position_(input.rank()) {
  if (before.dtype != input.dtype) before_ = cpu::dense(before, input.dtype);
}

void WriteBack::apply() noexcept {
  if (input_.size() == 0) return;
  if (!before_.data && input_.is_contiguous()) {
    std::memcpy(input_.data, after_.data, after_.nbytes());
    return;
  }
  const size_t width = size_of(input_.dtype);
  for_each_element(input_, position_, [&](int64_t i, std::byte* at) {
    if (!before_.data || std::memcmp(before_.element(i), after_.element(i), width) != 0)
      std::memcpy(at, after_.element(i), width);
  });
}

}  // namespace pumice
