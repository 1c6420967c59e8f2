#include "runtime/written_inputs.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/blocks.h"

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
  const auto [first, last] = offset_range(array.shape, array.strides);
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

template <typename Word>
void write_changes(const Array& input, Extents& position, const Word* before, const Word* after) {
  if (!input.is_contiguous()) {
    for_each_element(input, position, [&](int64_t i, std::byte* at) {
      if (!before || before[i] != after[i]) std::memcpy(at, after + i, sizeof(Word));
    });
    return;
  }
  if (!before) return void(std::copy_n(after, input.size(), input.as<Word>()));
  for (int64_t start = 0, size = input.size(); start < size; start += cpu::kBlock) {
    const int64_t end = std::min<int64_t>(start + cpu::kBlock, size);
    if (std::equal(before + start, before + end, after + start)) continue;
    for (int64_t i = start; i < end; ++i) {
      if (before[i] != after[i]) std::memcpy(input.as<Word>() + i, after + i, sizeof(Word));
    }
  }
}

}  // namespace

bool overlaps_itself(const Array& array) {
  if (array.size() == 0 || is_nested(array.shape, array.strides)) return false;
  const std::vector<Span> spans = spans_of(array);
  return std::ranges::adjacent_find(spans) != spans.end();
}

// The columns of one matrix interleave without sharing anything.
bool share_memory(const Array& a, const Array& b) {
  const auto meet = [](const Span& x, const Span& y) {
    return std::less()(x.first, y.second) && std::less()(y.first, x.second);
  };
  if (!a.data || !b.data || a.size() == 0 || b.size() == 0 || !meet(bounds_of(a), bounds_of(b)))
    return false;
  const std::vector<Span> first = spans_of(a);
  const std::vector<Span> second = spans_of(b);
  for (auto x = first.begin(), y = second.begin(); x != first.end() && y != second.end();) {
    if (meet(*x, *y)) return true;
    ++(x->second <= y->first ? x : y);
  }
  return false;
}

void check_written_inputs(const Executable& executable, std::span<const Array> inputs) {
  const std::vector<UserInput>& expected = executable.program->inputs;
  for (const int written : executable.lowered->mutated_inputs) {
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
    : target_(input),
      before_(cpu::dense(before, input.dtype)),
      after_(cpu::dense(after, input.dtype)),
      position_(input.rank()) {}

WriteBack::WriteBack(const Array& output, const Array& value)
    : target_(output), after_(cpu::dense(value, output.dtype)), position_(output.rank()) {}

void WriteBack::apply() noexcept {
  const auto write = [&]<typename Word>(Word) {
    write_changes(target_, position_, before_.as<Word>(), after_.as<Word>());
  };
  switch (size_of(target_.dtype)) {
    case 1: return write(uint8_t());
    case 2: return write(uint16_t());
    case 4: return write(uint32_t());
    default: return write(uint64_t());
  }
}

}  // namespace pumice
