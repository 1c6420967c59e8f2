#include "ops/payloads.h"

#include <algorithm>

#include "ir/decode.h"
#include "ir/encode.h"
#include "ops/aliases.h"
#include "ops/functions.h"

namespace pumice::ops {
namespace {

Blob::Place begin_of(const StoredArray& array) { return array.bytes.place(); }

Blob::Place end_of(const StoredArray& array) {
  return {begin_of(array).first, array.bytes.offset() + array.bytes.size()};
}

}  // namespace

std::vector<StoredArray> shared_stretches(const std::vector<StoredArray>& payloads,
                                          const std::vector<StoredArray>& written) {
  std::vector<StoredArray> sorted = payloads;
  std::erase_if(sorted, [](const StoredArray& array) { return array.size() == 0; });
  std::ranges::sort(sorted, {}, begin_of);
  std::vector<StoredArray> stretches;
  for (auto first = sorted.begin(), next = first; first != sorted.end(); first = next) {
    Blob::Place end = end_of(*first);
    for (; next != sorted.end() && begin_of(*next) < end; ++next)
      end = std::max(end, end_of(*next));
    const auto is_written = [&](const StoredArray& array) {
      return std::ranges::count(written, array) != 0;
    };
    const auto is_tied = [&](const StoredArray& array) { return array == *first; };
    if (std::all_of(first, next, is_tied) || std::none_of(first, next, is_written)) continue;
    const DType dtype = part_of(first->dtype);
    for (auto other = first; other != next; ++other) {
      if (part_of(other->dtype) == dtype) continue;
      fail(
          "it writes to memory that it holds both as {} and as {}. Give each buffer memory of its "
          "own, with clone()",
          name_of(first->dtype), name_of(other->dtype));
    }
    const auto count = static_cast<int64_t>((end.second - first->bytes.offset()) / size_of(dtype));
    stretches.push_back({dtype, {count}, {1}, first->bytes});
  }
  return stretches;
}

std::optional<Value> view_within(Value memory, const StoredArray& stretch,
                                 const StoredArray& payload) {
  if (payload.size() == 0 || begin_of(payload) < begin_of(stretch) ||
      begin_of(payload) >= end_of(stretch)) {
    return std::nullopt;
  }
  const StoredArray parts = as_real(payload);
  const auto offset = static_cast<int64_t>((payload.bytes.offset() - stretch.bytes.offset()) /
                                           size_of(stretch.dtype));
  return strided_view(memory, {parts.shape.begin(), parts.shape.end()},
                      {parts.strides.begin(), parts.strides.end()}, offset);
}

Value value_of(Graph& graph, const CodedWeight& weight) {
  Values planes;
  for (const StoredArray& plane : weight.planes) planes.push_back(constant(graph, plane));
  std::optional<Value> scales;
  if (weight.column_scales) scales = constant(graph, *weight.column_scales);
  return restore_weights(decode({weight.format}, planes, weight.type), scales,
                         weight.is_transposed);
}

}  // namespace pumice::ops
