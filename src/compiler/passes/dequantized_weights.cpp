// Quantised graphs spell their weights out in arithmetic, which would be folded into floats at
// load.
#include <algorithm>
#include <set>

#include "compiler/passes/affine.h"
#include "compiler/passes/coded_weights.h"
#include "ir/decode.h"
#include "ir/encode.h"
#include "ir/weight_formats.h"

namespace pumice::passes {
namespace {

// The longest first: a whole row, the sizes that divide it, and those that leave a short last
// group.
std::set<int64_t, std::greater<>> likely_group_sizes(int64_t length) {
  constexpr int64_t kLongest = 4096;
  std::set<int64_t, std::greater<>> sizes{round_up(length, int64_t{kCodesInRun})};
  for (int64_t size = kCodesInRun; size < std::min(length, kLongest + 1); size += kCodesInRun) {
    if (length % size == 0 || (size & (size - 1)) == 0) sizes.insert(size);
  }
  return sizes;
}

std::optional<Value> decode_affine(const Affine& affine, int64_t size, const TensorType& type) {
  Values shared;
  for (const Value each : joined(affine.zero, affine.factors)) {
    const std::optional<Value> own = for_each_group(each, size);
    if (!own) return std::nullopt;
    shared.push_back(*own);
  }
  Shape groups = type.shape;
  groups.back() = ceil_div(groups.back(), size);
  Value step = full(*affine.integers.graph, groups, 1.0, DType::Float32);
  for (size_t i = affine.zero.size(); i < shared.size(); ++i) step = step * shared[i];

  const bool is_centred = affine.zero.empty() && affine.least == -(1 << (affine.bits - 1));
  const WeightFormat format = (is_centred ? centred_format : step_and_base_format)(
      affine.bits, static_cast<int>(size), DType::Float32);
  Value scales = copy(step);
  if (!is_centred) {
    const auto least = static_cast<double>(affine.least);
    const Value base = affine.zero.empty() ? step * least : (least - shared[0]) * step;
    scales = concat({unsqueeze(step, type.rank()), unsqueeze(base, type.rank())}, type.rank());
  }
  return decode({format}, joined(pack_codes(affine.integers, format, affine.least), Values{scales}),
                type);
}

}  // namespace

std::optional<Value> find_dequantized(Value rows) {
  constexpr int64_t kLongestRow = 1 << 24;
  const int64_t length = rows.shape(-1).offset();
  const std::optional<Affine> affine =
      length >= kCodesInRun && length <= kLongestRow ? find_affine(rows) : std::nullopt;
  if (!affine || rows.graph->view_of_base(affine->integers.id).valid != 1) return std::nullopt;
  for (const int64_t size : likely_group_sizes(length)) {
    if (const std::optional<Value> decoded = decode_affine(*affine, size, rows.type()))
      return decoded;
  }
  return std::nullopt;
}

}  // namespace pumice::passes
