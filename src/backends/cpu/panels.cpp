// prim::Panels: products with half and low-bit weights, and lookups in them.
#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "base/fail.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

static_assert(Panel::kRows == prim::Panels::kRows);

// One matrix of a stack.
class PanelMatrix {
 public:
  PanelMatrix(const prim::Panels& how, Arrays planes, int64_t number, int64_t length)
      : loops(loops_for(how.format.code_bits, planes[0].dtype)),
        rows(how.rows),
        panels(planes[0].shape[1]),
        length(length),
        group_size(std::max(how.format.group_size, 1)),
        padded_length(round_up(length, group_size)),
        planes_(planes),
        number_(number) {}

  Panel panel(int64_t position) const {
    const auto in = [&](const Array& plane) {
      return plane.element(number_ * plane.strides[0] + position * plane.strides[1]);
    };
    return {in(planes_[0]), reinterpret_cast<const uint32_t*>(in(planes_[planes_.size() / 2])),
            reinterpret_cast<const float*>(in(planes_.back())), length, group_size};
  }

  const PanelLoops& loops;
  int64_t rows;
  int64_t panels;
  int64_t length;
  int64_t group_size;
  int64_t padded_length;

 private:
  static const PanelLoops& loops_for(int code_bits, DType dtype) {
    const WeightLoops& all = *simd().weights;
    switch (code_bits) {
      case 4: return all.codes4;
      case 5: return all.codes5;
      case 6: return all.codes6;
      case 8: return all.codes8;
      default: return dtype == DType::Float16 ? all.float16 : all.bfloat16;
    }
  }

  Arrays planes_;
  int64_t number_;
};

// Each row goes over the weights as they are stored, while a panel is in the cache.
void multiply_few(const float* x, int64_t count, const PanelMatrix& matrix, float* out) {
  constexpr int64_t kWeightsWorthAThread = 1 << 15;
  const int64_t groups = matrix.loops.prepare ? matrix.padded_length / matrix.group_size : 0;
  std::vector<float> rows(count * matrix.padded_length);
  std::vector<float> sums(count * groups);
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(x + i * matrix.length, matrix.length, &rows[i * matrix.padded_length]);
  if (matrix.loops.prepare)
    matrix.loops.prepare(rows.data(), std::ssize(sums), matrix.group_size, sums.data());
  const int64_t grain = ceil_div(kWeightsWorthAThread, matrix.length * Panel::kRows);
  parallel_for(matrix.panels, grain, [&](int64_t begin, int64_t end) {
    std::array<float, Panel::kRows> results{};
    for (int64_t position = begin; position < end; ++position) {
      const Panel panel = matrix.panel(position);
      const int64_t first = position * Panel::kRows;
      for (int64_t i = 0; i < count; ++i) {
        matrix.loops.multiply(panel, &rows[i * matrix.padded_length], sums.data() + i * groups,
                              results.data());
        std::copy_n(results.begin(), std::min<int64_t>(Panel::kRows, matrix.rows - first),
                    out + i * matrix.rows + first);
      }
    }
  });
}

// A few panels at a time become floats, for an ordinary product.
void multiply_many(const float* x, int64_t count, const PanelMatrix& matrix, float* out) {
  constexpr int64_t kMostPanels = 12;
  const int64_t least_tiles = ceil_div(matrix.panels, kMostPanels);
  const int64_t tile = ceil_div(matrix.panels, round_up(least_tiles, int64_t{thread_count()}));
  const int64_t width = tile * Panel::kRows;
  parallel_for(ceil_div(matrix.panels, tile), 1, [&](int64_t begin, int64_t end) {
    const Array floats = Array::allocate(DType::Float32, {matrix.padded_length, width});
    for (int64_t first = begin * tile; first < end * tile; first += tile) {
      for (int64_t i = 0; i < std::min(tile, matrix.panels - first); ++i)
        matrix.loops.expand(matrix.panel(first + i), floats.as<float>() + i * Panel::kRows, width);
      const int64_t column = first * Panel::kRows;
      multiply_floats({x, matrix.length}, {floats.as<float>(), width}, {out + column, matrix.rows},
                      count, std::min(width, matrix.rows - column), matrix.length);
    }
  });
}

Array multiply_panels(const prim::Panels& how, Arrays inputs, const Extents& shape) {
  constexpr int64_t kFewRows = 6;
  const Array x = dense(inputs[0], DType::Float32);
  const Array ends = dense(inputs[1], DType::Int64);
  const Array result = Array::allocate(DType::Float32, shape);
  for (int64_t group = 0, first = 0; first < shape[0]; ++group) {
    const int64_t end = group + 1 == ends.size() ? shape[0] : ends.as<int64_t>()[group];
    const int64_t count = std::min(end, shape[0]) - first;
    if (count <= 0) continue;
    const PanelMatrix matrix(how, inputs.subspan(2), group, x.shape[1]);
    (count <= kFewRows ? multiply_few : multiply_many)(
        x.as<float>() + first * x.shape[1], count, matrix, result.as<float>() + first * shape[1]);
    first += count;
  }
  return result;
}

Array look_up(const prim::Panels& how, Arrays inputs, const Extents& shape) {
  const Array numbers = dense(inputs[0], DType::Int64);
  const PanelMatrix matrix(how, inputs.subspan(1), 0, shape.back());
  const Array result = Array::allocate(DType::Float32, shape);
  parallel_for(
      numbers.size(), ceil_div(kWorthAThread, matrix.length), [&](int64_t begin, int64_t end) {
        std::vector<float> floats(matrix.padded_length * Panel::kRows);
        for (int64_t i = begin; i < end; ++i) {
          const int64_t given = numbers.as<int64_t>()[i];
          const int64_t row = given < 0 && how.wraps_negative ? given + how.rows : given;
          if (row < 0 || row >= how.rows)
            fail("index {} is out of range for a size of {}", given, how.rows);
          matrix.loops.expand(matrix.panel(row / Panel::kRows), floats.data(), Panel::kRows);
          for (int64_t k = 0; k < matrix.length; ++k)
            result.as<float>()[i * matrix.length + k] =
                floats[k * Panel::kRows + row % Panel::kRows];
        }
      });
  return result;
}

}  // namespace

Array run_panels(const prim::Panels& how, Arrays inputs, const Extents& shape, DType dtype) {
  const auto run = how.kind == prim::Panels::Kind::Product ? multiply_panels : look_up;
  return dense(run(how, inputs, shape), dtype);
}

}  // namespace pumice::cpu
