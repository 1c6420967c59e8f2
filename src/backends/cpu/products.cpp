// Matrix products, convolution and attention.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "base/threads.h"
#include "ir/deep_products.h"

namespace pumice::cpu {
namespace {

template <typename T>
void add_scaled(const T* x, int64_t stride, T scale, T* out, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    simd().add_scaled(x, stride, scale, out, count);
  } else {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<T>(Wrapping(out[i]) + Wrapping(scale) * Wrapping(x[i * stride]));
    }
  }
}

void gemm_in_runs(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, int64_t rows,
                  int64_t columns, int64_t depth) {
  std::vector<double> totals(rows * columns);
  const auto place_of = [&](int64_t i) {
    return &out.data[i / columns * out.stride + i % columns];
  };
  for (int64_t done = 0; done < depth; done += kProductRun) {
    simd().gemm(a, b, out, rows, columns, std::min(kProductRun, depth - done));
    for (int64_t i = 0; i < rows * columns; ++i) totals[i] += *place_of(i);
    if (done + kProductRun >= depth) break;
    a.data += kProductRun;
    b.data += kProductRun * (b.column_major ? 1 : b.stride);
  }
  for (int64_t i = 0; i < rows * columns; ++i) *place_of(i) = static_cast<float>(totals[i]);
}

template <typename T>
void gemm(Matrix<const T> a, Matrix<const T> b, Matrix<T> out, int64_t rows, int64_t columns,
          int64_t depth) {
  if constexpr (std::is_same_v<T, float>) {
    multiply_floats(a, b, out, rows, columns, depth);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      std::fill_n(out.data + row * out.stride, columns, T{});
      for (int64_t k = 0; k < depth; ++k) {
        add_scaled(b.data + k * (b.column_major ? 1 : b.stride), b.column_major ? b.stride : 1,
                   a.data[row * a.stride + k], out.data + row * out.stride, columns);
      }
    }
  }
}

// The matrices in the last two axes of an array, copied only if their layout demands it.
template <typename T>
class Matrices {
 public:
  Matrices(const Array& array, bool may_be_column_major) : array_(array) {
    const auto is_packed = [&](int inner, int outer) {
      return array.strides.end()[inner] == 1 &&
             array.strides.end()[outer] >= array.shape.end()[inner];
    };
    column_major_ = may_be_column_major && !is_packed(-1, -2) && is_packed(-2, -1);
    if (array.dtype == dtype_of<T>() && (column_major_ || is_packed(-1, -2))) return;
    array_ =
        column_major_ ? swapped(dense(swapped(array), dtype_of<T>())) : dense(array, dtype_of<T>());
  }

  static Array swapped(Array array) {
    std::swap(array.shape.end()[-1], array.shape.end()[-2]);
    std::swap(array.strides.end()[-1], array.strides.end()[-2]);
    return array;
  }

  Matrix<const T> at(int64_t batch, int64_t row, int64_t column) const {
    int64_t offset = row * array_.strides.end()[-2] + column * array_.strides.back();
    for (int axis = array_.rank() - 3; axis >= 0; batch /= array_.shape[axis--]) {
      offset += batch % array_.shape[axis] * array_.strides[axis];
    }
    return {array_.as<T>() + offset, array_.strides.end()[column_major_ ? -1 : -2], column_major_};
  }

 private:
  Array array_;
  bool column_major_;
};

// The length of each of the pieces that `extent` is cut into, so that every thread has work when
// there are `tasks` without the cut. Each piece repacks the other operand, so they are few.
int64_t piece_length(int64_t extent, int64_t tasks) {
  constexpr int64_t kShortest = 48;
  return std::min(extent, round_up(ceil_div(extent, ceil_div(thread_count(), tasks)), kShortest));
}

template <typename T>
Array matmul(const Array& a, const Array& b, const Extents& shape) {
  Array result = Array::allocate(dtype_of<T>(), shape);
  const Matrices<T> left(a, false);
  const Matrices<T> right(b, true);
  const int64_t rows = shape.end()[-2];
  const int64_t columns = shape.back();
  const int64_t batches = result.size() / (rows * columns);
  const int64_t height = rows > columns ? piece_length(rows, batches) : rows;
  const int64_t width = rows > columns ? columns : piece_length(columns, batches);
  const int64_t pieces = ceil_div(rows, height) * ceil_div(columns, width);
  parallel_for(batches * pieces, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / pieces;
      const int64_t row = height < rows ? task % pieces * height : 0;
      const int64_t column = width < columns ? task % pieces * width : 0;
      gemm<T>(left.at(batch, row, 0), right.at(batch, 0, column),
              {result.as<T>() + (batch * rows + row) * columns + column, columns},
              std::min(height, rows - row), std::min(width, columns - column), a.shape.back());
    }
  });
  return result;
}

// Neighbouring output pixels for which one position of the kernel falls inside the input.
struct Run {
  int64_t tap;
  int64_t pixel;  // counted from the first of the tile
  int64_t source;
  int64_t length;
};

std::vector<Run> find_runs(const prim::Convolution& geometry, const Extents& input,
                           const Extents& kernel, const Extents& output, int64_t first,
                           int64_t count) {
  const int last = static_cast<int>(input.size()) - 1;
  const Extents strides = row_major_strides(input);
  const int64_t step = geometry.stride[last];
  std::vector<Run> runs;
  for (int64_t tap = 0, taps = element_count(kernel); tap < taps; ++tap) {
    for (int64_t pixel = first; pixel < first + count;) {
      const int64_t length = std::min(first + count - pixel, output[last] - pixel % output[last]);
      Run run{tap, pixel - first, 0, length};
      for (int64_t axis = last, pixels = pixel, rest = tap; axis >= 0; --axis) {
        int64_t at = pixels % output[axis] * geometry.stride[axis] - geometry.padding[axis] +
                     rest % kernel[axis] * geometry.dilation[axis];
        if (axis == last) {
          const int64_t skipped = at < 0 ? ceil_div(-at, step) : 0;
          at += skipped * step;
          run.pixel += skipped;
          run.length = std::min(length - skipped, ceil_div(input[last] - at, step));
        }
        if (at < 0 || at >= input[axis]) run.length = 0;
        run.source += at * strides[axis];
        pixels /= output[axis];
        rest /= kernel[axis];
      }
      if (run.length > 0) runs.push_back(run);
      pixel += length;
    }
  }
  return runs;
}

template <typename T>
Array convolution(const prim::Convolution& geometry, Arrays inputs, const Extents& shape) {
  constexpr int64_t kTilePixels = 384;
  const Array x = dense(inputs[0], dtype_of<T>());
  const Array weights = dense(inputs[1], dtype_of<T>());
  Array result = Array::allocate(dtype_of<T>(), shape);
  const auto spatial = [](const Array& array) { return part(array.shape, 2, array.rank()); };
  const int64_t plane = element_count(spatial(x));
  const int64_t pixels = element_count(spatial(result));
  const int64_t taps = element_count(spatial(weights));
  const int64_t channels = weights.shape[1];
  const int64_t outputs = shape[1] / geometry.groups;
  const int64_t groups = shape[0] * geometry.groups;  // of all images
  const int64_t step = geometry.stride.back();
  const bool depthwise = channels == 1 && outputs < 8;
  const bool pointwise = taps == 1 && spatial(x) == spatial(result) &&
                         std::ranges::max(geometry.stride) == 1 &&
                         std::ranges::max(geometry.padding) == 0;

  const int64_t tile = depthwise ? pixels : ceil_div(pixels, ceil_div(pixels, kTilePixels));
  const int64_t tiles = ceil_div(pixels, tile);
  const int64_t height = piece_length(outputs, groups * tiles);
  const int64_t pieces = ceil_div(outputs, height);
  parallel_for(tiles * groups * pieces, 1, [&](int64_t begin, int64_t end) {
    std::vector<T> patches;
    std::vector<Run> runs;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / (groups * pieces) * tile;
      const int64_t count = std::min(tile, pixels - first);
      const int64_t group = task / pieces % groups;
      const int64_t output = task % pieces * height;
      const int64_t rows = std::min(height, outputs - output);
      const T* source = x.as<T>() + group * channels * plane;
      const T* filter =
          weights.as<T>() + (group % geometry.groups * outputs + output) * channels * taps;
      T* out = result.as<T>() + (group * outputs + output) * pixels + first;
      if (pointwise && !depthwise) {
        gemm<T>({filter, channels}, {source + first, plane}, {out, pixels}, rows, count, channels);
        continue;
      }
      if (task == begin || task % (groups * pieces) == 0) {
        runs = find_runs(geometry, spatial(x), spatial(weights), spatial(result), first, count);
      }
      if (depthwise) {
        std::fill_n(out, rows * pixels, T{});
        for (int64_t row = 0; row < rows; ++row) {
          for (const Run& run : runs) {
            add_scaled(source + run.source, step, filter[row * taps + run.tap],
                       out + row * pixels + run.pixel, run.length);
          }
        }
        continue;
      }
      patches.assign(channels * taps * count, T{});
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (const Run& run : runs) {
          add_scaled(source + channel * plane + run.source, step, T{1},
                     &patches[(channel * taps + run.tap) * count + run.pixel], run.length);
        }
      }
      gemm<T>({filter, channels * taps}, {patches.data(), count}, {out, pixels}, rows, count,
              channels * taps);
    }
  });
  return result;
}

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
  std::array<T, kBlock> scratch{};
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

template <typename T>
Array attention(const prim::Attention& settings, Arrays inputs, const Extents& shape) {
  constexpr int64_t kTileQueries = 128;
  Array result = Array::allocate(dtype_of<T>(), shape);
  const Matrices<T> queries(inputs[0], false);
  const Matrices<T> keys(Matrices<T>::swapped(inputs[1]), true);
  const Matrices<T> values(inputs[2], true);
  std::optional<BlockReader> bias;
  std::optional<BlockReader> filled;
  if (settings.has_bias) bias.emplace(inputs[3]);
  if (settings.has_fills) filled.emplace(inputs[4]);
  const int64_t rows = shape.end()[-2];
  const int64_t length = inputs[1].shape.end()[-2];
  const int64_t tiles = ceil_div(rows, kTileQueries);
  parallel_for(result.size() / (rows * shape.back()) * tiles, 1, [&](int64_t begin, int64_t end) {
    std::vector<T> scores(std::min(rows, kTileQueries) * length);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / tiles;
      const int64_t first = task % tiles * kTileQueries;
      const int64_t count = std::min(kTileQueries, rows - first);
      gemm<T>(queries.at(batch, first, 0), keys.at(batch, 0, 0), {scores.data(), length}, count,
              length, inputs[0].shape.back());
      for (T& score : scores) score *= static_cast<T>(settings.scale);
      if (bias)
        mask_scores(*bias, filled, (batch * rows + first) * length, count * length, scores.data());
      for (int64_t i = 0; i < count; ++i) {
        T* row = &scores[i * length];
        const int64_t visible = settings.causal ? std::min(length, first + i + 1) : length;
        std::fill(row + visible, row + length, T{});
        softmax_in_place(row, static_cast<int>(visible));
      }
      gemm<T>({scores.data(), length}, values.at(batch, 0, 0),
              {result.as<T>() + (batch * rows + first) * shape.back(), shape.back()}, count,
              shape.back(), length);
    }
  });
  return result;
}

}  // namespace

void multiply_floats(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, int64_t rows,
                     int64_t columns, int64_t depth) {
  (depth > kDeepestPlainProduct ? gemm_in_runs : simd().gemm)(a, b, out, rows, columns, depth);
}

Array run_matmul(const Array& a, const Array& b, const Extents& shape) {
  if (a.size() == 0) return filled(a.dtype, shape, {});
  return dense(with_compute_type(a.dtype, [&]<typename T>(T) { return matmul<T>(a, b, shape); }),
               a.dtype);
}

Array run_grouped_matmul(Arrays inputs, const Extents& shape) {
  const Array result = Array::allocate(inputs[0].dtype, shape);
  const Array ends = dense(inputs[2], DType::Int64);
  for (int64_t group = 0, first = 0; first < shape[0]; ++group) {
    const int64_t end = group + 1 == ends.size() ? shape[0] : ends.as<int64_t>()[group];
    const int64_t count = std::min(end, shape[0]) - first;
    if (count <= 0) continue;
    convert_into(
        run_matmul(rows_of(inputs[0], first, count), row_of(inputs[1], group), {count, shape[1]}),
        result.dtype, rows_of(result, first, count).data);
    first += count;
  }
  return result;
}

Array run_convolution(const prim::Convolution& geometry, Arrays inputs, const Extents& shape) {
  const DType dtype = inputs[0].dtype;
  return dense(with_compute_type(
                   dtype, [&]<typename T>(T) { return convolution<T>(geometry, inputs, shape); }),
               dtype);
}

Array run_attention(const prim::Attention& settings, Arrays inputs, const Extents& shape) {
  if (inputs[0].dtype == DType::Float64) return attention<double>(settings, inputs, shape);
  return dense(attention<float>(settings, inputs, shape), inputs[0].dtype);
}

}  // namespace pumice::cpu
