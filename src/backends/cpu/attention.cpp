#include <array>
#include <limits>

#include "backends/cpu/matrices.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

template <typename T>
void softmax_in_place(T* row, int length) {
  constexpr T kMasked = -std::numeric_limits<T>::infinity();
  T largest = kMasked;
  for (int i = 0; i < length; ++i) largest = row[i] > largest ? row[i] : largest;
  for (int i = 0; i < length; ++i) row[i] -= largest == kMasked ? 0 : largest;
  apply_unary(MapOp::Exp, dtype_of<T>(), row, row, length);
  double total = 0;
  for (int i = 0; i < length; ++i) total += row[i];
  const T scale = total == 0 ? 0 : static_cast<T>(1 / total);
  for (int i = 0; i < length; ++i) row[i] *= scale;
}

// Applies an attention's mask to the `count` scores from position `start` on.
template <typename T>
void mask_scores(const BlockReader& bias, const std::optional<BlockReader>& filled, int64_t start,
                 int64_t count, T* scores) {
  std::array<T, kBlock> scratch;
  for (int64_t at = 0; at < count; at += kBlock) {
    const int n = static_cast<int>(std::min<int64_t>(kBlock, count - at));
    T* block = scores + at;
    if (filled) {
      const T* flags = filled->read(start + at, n, scratch.data());
      for (int i = 0; i < n; ++i) block[i] = flags[i] != 0 ? 0 : block[i];
    }
    const T* addend = bias.read(start + at, n, scratch.data());
    apply_binary(MapOp::Add, dtype_of<T>(), block, addend, block, n);
  }
}

// Some rows of one matrix of a batch.
Array rows_in(const Array& array, int64_t batch, int64_t first, int64_t count) {
  int64_t offset = first * array.strides.end()[-2];
  for (int axis = array.rank() - 3; axis >= 0; batch /= array.shape[axis--])
    offset += batch % array.shape[axis] * array.strides[axis];
  return {array.dtype,
          {count, array.shape.back()},
          {array.strides.end()[-2], array.strides.back()},
          array.element(offset)};
}

template <typename T>
Array attention(const prim::Attention& settings, Arrays inputs, const Extents& shape) {
  constexpr int64_t kTileQueries = 128;
  Array result = Array::allocate(dtype_of<T>(), shape);
  const Matrices<T> queries(inputs[0], false);
  std::optional<BlockReader> bias;
  std::optional<BlockReader> filled;
  if (settings.has_bias) bias.emplace(inputs[3]);
  if (settings.has_fills) filled.emplace(inputs[4]);
  const Array from_end = settings.has_reach ? dense(inputs.end()[-2]) : Array();
  const Array from_start = settings.has_reach ? dense(inputs.back()) : Array();
  const int64_t rows = shape.end()[-2];
  const int64_t all_keys = inputs[1].shape.end()[-2];
  const int64_t tiles = ceil_div(rows, kTileQueries);
  parallel_for(result.size() / (rows * shape.back()) * tiles, 1, [&](int64_t begin, int64_t end) {
    std::vector<T> scores;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / tiles;
      const int64_t first = task % tiles * kTileQueries;
      const int64_t count = std::min(kTileQueries, rows - first);
      const int64_t query = batch * rows + first;
      const auto most_in = [&](const Array& reach) -> int64_t {
        if (!settings.has_reach) return all_keys;
        return *std::max_element(reach.as<int32_t>() + query, reach.as<int32_t>() + query + count);
      };
      // So only the filled part of a cache is read.
      const int64_t first_key = all_keys - most_in(from_end);
      const int64_t length = most_in(from_start) - first_key;
      T* out = result.as<T>() + query * shape.back();
      if (length <= 0) {
        std::fill_n(out, count * shape.back(), T{});
        continue;
      }
      const Matrices<T> keys(Matrices<T>::swapped(rows_in(inputs[1], batch, first_key, length)),
                             true);
      const Matrices<T> values(rows_in(inputs[2], batch, first_key, length), true);
      scores.resize(count * length);
      gemm<T>(queries.at(batch, first, 0), keys.at(0, 0, 0), {scores.data(), length}, count, length,
              inputs[0].shape.back());
      for (T& score : scores) score *= static_cast<T>(settings.scale);
      for (int64_t i = 0; i < count; ++i) {
        T* row = &scores[i * length];
        if (bias) mask_scores(*bias, filled, (query + i) * all_keys + first_key, length, row);
        const int64_t visible =
            settings.causal ? std::clamp<int64_t>(first + i + 1 - first_key, 0, length) : length;
        std::fill(row + visible, row + length, T{});
        softmax_in_place(row, static_cast<int>(visible));
      }
      gemm<T>({scores.data(), length}, values.at(0, 0, 0), {out, shape.back()}, count, shape.back(),
              length);
    }
  });
  return result;
}

}  // namespace

Array run_attention(const prim::Attention& settings, Arrays inputs, const Extents& shape) {
  if (inputs[0].dtype == DType::Float64) return attention<double>(settings, inputs, shape);
  return dense(attention<float>(settings, inputs, shape), inputs[0].dtype);
}

}  // namespace pumice::cpu
