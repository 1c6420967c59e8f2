// One function for each primitive. `shape` is the result's, and `sizes` gives the symbols.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "backends/cpu/blocks.h"
#include "backends/cpu/journal.h"
#include "backends/cpu/simd.h"
#include "ir/primitives.h"

namespace pumice::cpu {

using Arrays = std::span<const Array>;

/// A step of an elementwise expression: an array to read, or an operation on earlier steps.
struct MapStep {
  DType dtype;
  std::optional<BlockReader> leaf;
  MapOp op = MapOp::Cast;
  std::vector<int> operands;
};
/// Computes the last step, a block at a time.
Array run_maps(const std::vector<MapStep>& steps, const Extents& shape);
/// These compute in `dtype`, and `out` may be an operand.
template <typename T>
void apply_unary(MapOp op, DType dtype, const T* x, T* out, int count);
template <typename T>
void apply_binary(MapOp op, DType dtype, const T* a, const T* b, T* out, int count);

Array run_iota(const prim::Iota& iota, DType dtype, const Extents& shape, const Sizes& sizes);
Array run_view(const prim::View& view, const Array& input, const Extents& shape,
               const Sizes& sizes);
/// The same with no element read, if the view is a matter of strides.
std::optional<StoredArray> view_in_place(const prim::View& view, const StoredArray& input,
                                         const Extents& shape, const Sizes& sizes);
Array run_concat(const prim::Concat& concat, Arrays inputs, const Extents& shape);
/// The place along the first axis of `data` that the first element of `index` names.
int64_t picked_row(const prim::Gather& gather, const Array& data, const Array& index);
Array run_gather(const prim::Gather& gather, Arrays inputs, const Extents& shape,
                 const Sizes& sizes);
/// With `in_place`, the base is dense and nothing else has its memory. A journal is told first
/// what will be written.
Array run_scatter(const prim::Scatter& scatter, Arrays inputs, const Sizes& sizes, bool in_place,
                  Journal* journal);

Array run_reduce(const prim::Reduce& reduce, const Array& input, const Extents& shape);
Array run_scan(const prim::Scan& scan, const Array& input);
Array run_sort(const prim::Sort& sort, const Array& input, const Extents& shape);
Array run_search(const prim::Search& search, const Array& sequences, const Array& values);

/// out = a b, on this thread. A long sum is taken in runs, so that it keeps its digits.
void multiply_floats(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, int64_t rows,
                     int64_t columns, int64_t depth);
Array run_matmul(const Array& a, const Array& b, const Extents& shape);
Array run_byte_matmul(const Array& a, const Array& b, const Extents& shape);
Array run_grouped_matmul(Arrays inputs, const Extents& shape);
Array run_panels(const prim::Panels& how, Arrays inputs, const Extents& shape, DType dtype);
Array run_encode(const prim::Encode& how, std::span<const StoredArray> inputs);
Array run_convolution(const prim::Convolution& geometry, Arrays inputs, const Extents& shape);
Array run_attention(const prim::Attention& settings, Arrays inputs, const Extents& shape);
Array run_recurrence(const prim::Recurrence& recurrence, Arrays inputs, const Extents& shape);
Array run_linalg(const prim::Linalg& linalg, Arrays inputs, const Extents& shape);
Array run_regions(const prim::Regions& how, Arrays inputs, const Extents& shape);
Array run_suppress(const prim::Suppress& suppress, const Array& boxes);

inline void copy_element(const std::byte* from, std::byte* to, size_t width) {
  if (width == sizeof(float)) {
    std::memcpy(to, from, sizeof(float));
  } else {
    std::memcpy(to, from, width);
  }
}

/// `count` slices of `array` along its first axis, from `first`.
inline Array rows_of(Array array, int64_t first, int64_t count) {
  array.data = array.element(first * array.strides[0]);
  array.shape[0] = count;
  return array;
}
/// One of them, without that axis.
inline Array row_of(const Array& array, int64_t position) {
  return {array.dtype, part(array.shape, 1, array.rank()), part(array.strides, 1, array.rank()),
          array.element(position * array.strides[0]), array.owner};
}

}  // namespace pumice::cpu
