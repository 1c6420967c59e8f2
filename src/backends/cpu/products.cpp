// Matrix products and convolution.
#include <algorithm>

#include "backends/cpu/matrices.h"
#include "base/threads.h"
#include "ir/deep_products.h"

namespace pumice::cpu {
namespace {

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

Array run_byte_matmul(const Array& a, const Array& b, const Extents& shape) {
  const Array left = dense(a);
  const Array right = dense(Matrices<float>::swapped(b));
  const Array result = Array::allocate(DType::Int32, shape);
  const int64_t rows = shape.end()[-2];
  const int64_t columns = shape.back();
  const int64_t depth = a.shape.back();
  parallel_for(
      result.size() / rows, ceil_div(4 * kWorthAThread, rows * depth),
      [&](int64_t begin, int64_t end) {
        for (int64_t column = begin; column < end; ++column) {
          for (int64_t row = column / columns * rows; row < (column / columns + 1) * rows; ++row) {
            result.as<int32_t>()[row * columns + column % columns] = simd().dot_bytes(
                left.as<int8_t>() + row * depth, right.as<int8_t>() + column * depth, depth);
          }
        }
      });
  return result;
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

}  // namespace pumice::cpu
